"""`treadle threads`: list, search, rename, fork, import or delete."""

import argparse
import json
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from treadle import Agent
from treadle.automation import import_conversation
from treadle.base.config.folders import Folders
from treadle.features import ThreadInfo, saved_threads
from treadle.frontends.cli import shared
from treadle.frontends.cli.options import flag, option, usage
from treadle.host import Background

SHOWN = 20


@usage("[list | search WORDS | turns [ID] | rename ID TITLE | fork [ID] | import [ID] | delete ID...]")
@option("action", nargs="?", default="list", choices=("list", "search", "turns", "rename", "fork", "import", "delete"))
@option("words", nargs="*", metavar="ARGUMENT", help="words to search for, ids, or an id and a title")
@flag("--all", "-a", help="list or search the threads of every folder")
@option("--limit", "-n", type=int, default=SHOWN, metavar="N", help=f"show N threads, not {SHOWN}; 0 shows all")
@flag("--json", help="print each thread as a line of JSON")
@option("--turn", type=int, metavar="N", help="fork at the end of this turn; `turns` shows their numbers")
def threads_command(options: argparse.Namespace) -> None:
    """List, search, rename, fork, import or delete threads. An id's start is enough."""
    if not (cwd := Path(options.cwd)).is_dir():
        options.parser.error(f"{cwd} is not a folder")
    if options.limit < 0:
        options.parser.error("--limit cannot be negative")
    threads = saved_threads(Folders.find(), cwd)
    limit = min(options.limit, sys.maxsize - 1) or None
    one_more = limit and limit + 1
    match options.action, options.words:
        case "list", []:
            _show(threads.list(one_more, everywhere=options.all), limit, options)
        case "search", words:
            _show(threads.search(" ".join(words), one_more, everywhere=options.all), limit, options)
        case "turns", ([] | [_]) as named:
            for number, prompt in threads.turns(*named).items():
                shared.say(f"{number:>4}  {prompt}")
        case "rename", [thread_id, *title]:
            threads.rename(thread_id, " ".join(title))
        case "fork", ([] | [_]) as named:
            print(copy := threads.fork(next(iter(named), None), options.turn))
            shared.note(f"Open it with: treadle --resume {copy}")
        case "import", ([] | [_]) as named:
            with Agent(cwd, personal=True, face="import") as agent:
                copy, source = import_conversation(agent, *named)
            print(copy)
            shared.note(f"Imported {source}, without reasoning or images. Go on with: treadle --resume {copy}")
        case "delete", [_, *_] as named:
            for thread in dict.fromkeys(map(threads.get, named)):
                threads.delete(thread.id)
                shared.say(f"Deleted {thread.id}  {thread.title}")
        case _:
            options.parser.error(f"wrong arguments for `{options.action}`")


def _show(found: Sequence[ThreadInfo], limit: int | None, options: argparse.Namespace) -> None:
    background = Background(options.cwd)
    for thread in found[:limit]:
        state = background.status(thread.id).state
        if options.json:
            print(json.dumps(thread._asdict() | {"state": state}))
        else:
            updated = time.strftime("%Y-%m-%d %H:%M", time.localtime(thread.updated))
            row = f"{thread.id}  {updated}  {state:11}  {thread.title}"
            shared.say("\n    ".join(filter(None, (row, thread.cwd if options.all else "", thread.excerpt))))
    if not found:
        shared.note("No threads found." + ("" if options.all else " --all looks in every folder."))
    elif limit and len(found) > limit:
        shared.note("There are more: --limit 0 shows all.")
