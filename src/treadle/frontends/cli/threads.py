"""`treadle threads`: list, search, rename, fork or delete."""

import argparse
import sys
from pathlib import Path

from treadle.base.config.folders import Folders
from treadle.base.display import plain_text
from treadle.features import saved_threads
from treadle.frontends.cli import options as shared
from treadle.frontends.cli.listing import SHOWN, show


def parser() -> argparse.ArgumentParser:
    made = shared.parser("threads", "List, search, rename, fork or delete threads. The start of an id is enough.")
    made.usage = "%(prog)s [list | search WORDS | turns [ID] | rename ID TITLE | fork [ID] | delete ID...] [options]"
    add = made.add_argument
    add("action", nargs="?", default="list", choices=("list", "search", "turns", "rename", "fork", "delete"))
    add("words", nargs="*", metavar="ARGUMENT", help="words to search for, ids, or an id and a title")
    add("--all", "-a", action="store_true", help="list or search the threads of every folder")
    add("--limit", "-n", type=int, default=SHOWN, metavar="N", help=f"show N threads, not {SHOWN}; 0 shows all")
    add("--json", action="store_true", help="print each thread as a line of JSON")
    add("--turn", type=int, metavar="N", help="fork at the end of this turn; `turns` shows their numbers")
    return made


def main(argv: list[str]) -> int:
    usage = parser()
    options = usage.parse_intermixed_args(argv)
    if not (cwd := Path(options.cwd)).is_dir():
        usage.error(f"{cwd} is not a folder")
    if options.limit < 0:
        usage.error("--limit cannot be negative")
    threads = saved_threads(Folders.find(), cwd)
    limit = min(options.limit, sys.maxsize - 1) or None
    one_more = limit and limit + 1
    match options.action, options.words:
        case "list", []:
            show(threads.list(one_more, everywhere=options.all), limit, folders=options.all, as_json=options.json)
        case "search", words:
            found = threads.search(" ".join(words), one_more, everywhere=options.all)
            show(found, limit, folders=options.all, as_json=options.json)
        case "turns", ([] | [_]) as named:
            for number, prompt in threads.turns(*named).items():
                print(plain_text(f"{number:>4}  {prompt}"))
        case "rename", [thread_id, *title]:
            threads.rename(thread_id, " ".join(title))
        case "fork", ([] | [_]) as named:
            print(copy := threads.fork(next(iter(named), None), options.turn))
            print(f"Open it with: treadle --resume {copy}", file=sys.stderr)
        case "delete", [_, *_] as named:
            for thread in dict.fromkeys(map(threads.get, named)):
                threads.delete(thread.id)
                print(plain_text(f"Deleted {thread.id}  {thread.title}"))
        case _:
            usage.error(f"wrong arguments for `{options.action}`")
    return 0
