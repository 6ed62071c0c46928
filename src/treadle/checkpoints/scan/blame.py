"""Decides who made each change that a look found, and how sure that is."""

import os
from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from treadle.checkpoints.nofollow import folders_above
from treadle.checkpoints.scan.findings import Found
from treadle.checkpoints.storage.ledger import OpenAct, WriteWindow
from treadle.checkpoints.storage.stamps import surely_before
from treadle.checkpoints.storage.versions import Edit

LONG_NS = 10_000_000_000
"""This far into a command, the user has had time to turn to their editor."""
_SIDECARS = ("-wal", "-shm", "-journal")

KILLED = "a call was cut short, and this changed then or later"
OVERLAP = "another thread was working here at the same time"
BACKGROUND = "it changed while only a background job ran"
DATABASE = "it is a database that was open"
LATE = "it changed late in a long command that does not name it"
OLDER = "it is older than the call, which may only have moved it here"


def blamed(
    found: Sequence[Found], acts: Sequence[OpenAct], exists: Callable[[str], bool]
) -> Iterator[tuple[int | None, Edit]]:
    """Each edit with the act that made it, or with None if the user did. An edit in doubt may have several."""
    moved = {item.edit.before.content for item in found if item.edit.before}
    for item in found:
        edit = item.edit
        if not (suspects := suspects_of(edit.path, acts)):
            yield None, edit
        for suspect in suspects:
            doubt = OVERLAP if len(suspects) > 1 else _doubt(item, suspect, moved)
            if not doubt and _is_open_database(edit.path, exists):
                doubt = DATABASE
            yield suspect.id, replace(edit, doubt=doubt)


def suspects_of(path: str, acts: Sequence[OpenAct]) -> list[OpenAct]:
    """The likeliest kind of act that was running, and of that kind each thread's latest."""
    exact = [open for open in acts if open.act.exact and _names(open.act, path)]
    commands = [open for open in acts if not (open.act.exact or open.act.background)]
    jobs = [open for open in acts if open.act.background and open.alive]
    return list({open.act.thread: open for open in reversed(exact or commands or jobs)}.values())


def _names(act: WriteWindow, path: str) -> bool:
    return any(path.casefold() in (named, *folders_above(named)) for named in map(str.casefold, act.paths))


def _doubt(item: Found, suspect: OpenAct, moved: set[bytes]) -> str:
    act, edit = suspect.act, item.edit
    if not suspect.alive:
        return KILLED
    if act.background:
        return BACKGROUND
    if act.exact:
        return ""
    appeared = edit.after and not edit.before and edit.after.content not in moved
    if appeared and surely_before(item.ctime_ns, act.began_ns):
        return OLDER
    is_named = any(os.path.basename(path) in act.command for path in (edit.path, *folders_above(edit.path)))
    return LATE if item.ctime_ns - act.began_ns > LONG_NS and not is_named else ""


def _is_open_database(path: str, exists: Callable[[str], bool]) -> bool:
    """SQLite keeps these files beside a database for as long as it is open."""
    database = path.rpartition("-")[0] if path.endswith(_SIDECARS) else path
    return any(exists(database + suffix) for suffix in _SIDECARS)
