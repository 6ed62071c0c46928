"""`treadle undo`, `redo` and `diff`."""

import argparse
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from treadle import Agent, Checkpoints, ConfigError, Undo, host
from treadle.base.display import plain_text
from treadle.errors import ThreadBusy
from treadle.frontends.cli import shared
from treadle.frontends.cli.options import flag, one_of, option, repeated, together
from treadle.frontends.phrases import shortened
from treadle.journal.copies import copy_of
from treadle.journal.status import require_no_prompt

WIDTH = 100
LOOK_BACK = 20
which_thread = option("--thread", metavar="ID", help="by default, this folder's latest")
rewind_options = together(
    which_thread,
    repeated("--keep", metavar="PATH", help="leave this file or folder as it is"),
    flag("--dry-run", "-n", help="say what would happen, and change nothing"),
)


@rewind_options
@option("point", nargs="?", metavar="TURN[.STEP]", help="such as 3 or 3.2; --list shows them")
@flag("--list", help="show the turns and steps, and change nothing")
@one_of(
    flag("--files", help="revert the files, and keep the conversation"),
    flag("--conversation", help="rewind the conversation, and keep the files"),
)
@flag("--uncertain", help="also revert changes that the agent may not have made, without asking")
def undo_command(options: argparse.Namespace) -> int:
    """Go back to just before the last turn, or before an earlier turn or step."""
    with _checkpoints(options, changing=not (options.list or options.dry_run)) as checkpoints:
        if options.list:
            for point in checkpoints.points():
                count = f"  ({len(point.changes)} changed)" if point.changes else ""
                shared.say(f"{'  ' if point.step else ''}{point.name}  {shortened(point.label, WIDTH)}{count}")
            return 0
        undo = partial(checkpoints.undo, options.point, files=not options.conversation, conversation=not options.files)
        keep = _kept(options, undo)
        can_ask = sys.stdin and sys.stdin.isatty() and not (options.uncertain or options.dry_run)
        uncertain = _asked(undo(keep=keep, preview=True)) if can_ask else options.uncertain
        result = undo(keep=keep, uncertain=uncertain, preview=options.dry_run)
    code = _report(result, "Would go back to before" if options.dry_run else "Went back to before")
    if result.uncertain and not (can_ask or options.dry_run):
        thread = f" --thread {options.thread}" if options.thread else ""
        print(f"To revert the uncertain changes too: treadle undo {result.point.name} --files --uncertain{thread}")
    return code


@contextmanager
def _checkpoints(options: argparse.Namespace, *, changing: bool) -> Iterator["Checkpoints | host.ThreadClient"]:
    """The chosen thread's checkpoints, or a client of its host, which stays for a job, a hook or a window."""
    with shared.open_agent(options, "exec") as agent:
        if copy := copy_of(journal := agent.threads.path(_chosen_thread(agent, options))):
            shared.note(f"Thread {journal.stem} works in a copy, so this is about {copy.root}")
        try:
            thread = agent.resume(journal.stem)
        except ThreadBusy:
            with host.Background(options.cwd).attach(journal.stem) as client:
                if not client.view().hosted:
                    raise
                yield client
        else:
            if changing:
                require_no_prompt(thread.id, thread.state)
            yield thread.feature(Checkpoints)


def _chosen_thread(agent: Agent, options: argparse.Namespace) -> str | None:
    """The id of the thread named, or else of the latest that has no copy, and is no review or idle launch."""
    if options.thread is not None:
        return str(options.thread)
    for thread in agent.threads.list(LOOK_BACK):
        if copy_of(agent.threads.path(thread.id)):
            continue
        if thread.face not in ("review", "terminal", "acp") or agent.threads.turns(thread.id):
            return thread.id
    return None


def _kept(options: argparse.Namespace, rewind: Callable[..., Undo]) -> list[str]:
    """The paths to keep, as the shell would find each. Failing that, also from the workspace, as undo prints it."""
    here, paths = Path(options.cwd), []
    for path in options.keep:
        names = [str(here / path)]
        if not os.path.lexists(here / path):
            names.append(path)
            if not rewind(keep=names, preview=True).kept:
                raise ConfigError(f"There is no {path} to keep, so nothing was changed. --dry-run shows the paths.")
        paths += names
    return paths


def _report(result: Undo, verb: str) -> int:
    where = f"{'step' if result.point.step else 'turn'} {result.point.name}"
    scope = "" if result.conversation else ", in the files only"
    shared.say(f"{verb} {where}{scope}: {shortened(result.point.label, WIDTH)}\n{result.describe()}")
    return 0 if result.complete else 1


def _asked(preview: Undo) -> list[str]:
    chosen: list[str] = []
    for index, caveat in enumerate(preview.uncertain):
        question = f"Revert {caveat.path}? The agent may not have changed it: {caveat.reason}. [y/N/all/none] "
        print(plain_text(question), end="", file=sys.stderr, flush=True)
        if (answer := sys.stdin.readline().strip().lower()) in ("a", "all", "none"):
            return chosen + [rest.path for rest in preview.uncertain[index:] if answer != "none"]
        if answer in ("y", "yes"):
            chosen.append(caveat.path)
    return chosen


@rewind_options
def redo_command(options: argparse.Namespace) -> int:
    """Reverse the last undo."""
    with _checkpoints(options, changing=not options.dry_run) as checkpoints:
        result = checkpoints.redo(keep=_kept(options, checkpoints.redo), preview=options.dry_run)
    return _report(result, "Would redo from" if options.dry_run else "Redid from")


@which_thread
@option("point", nargs="?", metavar="TURN[.STEP]", help="`treadle undo --list` shows them")
def diff_command(options: argparse.Namespace) -> None:
    """Show what the thread changed, or one of its turns or steps."""
    with shared.open_agent(options, "exec") as agent:
        diffs = Checkpoints.saved_diff(agent, _chosen_thread(agent, options), options.point)
    for diff in diffs:
        sys.stdout.write(plain_text(diff.unified) if sys.stdout.isatty() else diff.unified)
    if not diffs:
        shared.note("No file changes.")
