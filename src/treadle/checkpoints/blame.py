"""Decides whose change each edit is: by the observer's claims where there are any, and else by who could write."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain

from msgspec.structs import replace

from treadle.base.access import Claims
from treadle.checkpoints.changelog import OpenWindow
from treadle.checkpoints.scan import FoundEdit
from treadle.checkpoints.store import CheckpointStore
from treadle.checkpoints.versions import FOLDER, UNSEEN_FOLDER, Edit, Version, folders_above, folders_of, surely_before

KILLED = "a call was cut short, and this changed then or later"
UNCONFIRMED = "it changed during a call that has not said whose change it was"
MIXED = "something outside the sandbox may have changed it at the same time"
OVERLAP = "another thread was working here at the same time"
BACKGROUND = "it changed while only a background job ran"
UNDECLARED = "it changed during a call that does not name it, and no sandbox saw who wrote it"
UNEXPLAINED = "it gained text that the call was not given, and no sandbox saw who wrote it"
DATABASE = "it is a database that was open"
OLDER = "it is older than the call, which may only have moved it here"
_WORD = re.compile(rb"""\w+|[^\s"'(),;\\]""")
"""A word or a sign, other than those that formatters add."""
_SIDECARS = ("-wal", "-shm", "-journal")


def blamed(
    store: CheckpointStore, found: Sequence[FoundEdit], windows: Sequence[OpenWindow], claims: Claims, known: Claims
) -> Iterator[tuple[int | None, Edit]]:
    """Each edit with the window that made it, or with None if the user did. An edit in doubt may have several.

    This thread's unobserved calls are `known` to have changed some files and folders, besides those that they declare.
    """
    ours = next((each for each in windows if each.own and each.window.observed), None)
    moved = {item.edit.before.content for item in found if item.edit.before}
    claimed = {item.inode: item.edit for item in found if item.inode and item.edit.path in claims.paths}
    for item in found:
        edit, path = item.edit, item.edit.path
        if path not in claims.paths and (twin := claimed.get(item.inode)):  # a write shows under every hard link
            path, is_saved = twin.path, not edit.before or edit.before.copied
            edit = edit if is_saved else replace(edit, before=twin.before or edit.before)
        if ours and path in claims.paths:
            if edit.before and edit.after and edit.path in claims.new:  # the user had deleted it
                yield None, replace(edit, after=None)
                edit = replace(edit, before=None)
            elif (was := edit.before) and was.is_folder and was.content == UNSEEN_FOLDER:
                # Unless it is left out, all that was in it had to be saved before it could go.
                is_left_out = store.coverage.leaves_out(path) or store.coverage.was_rebuildable(path)
                edit = edit if is_left_out else replace(edit, before=Version(was.mode, FOLDER))
            yield ours.id, replace(edit, doubt=MIXED if path in claims.mixed else "")
            continue
        if not (suspects := _suspects(store, edit.path, windows, claims)):
            yield None, edit
        for suspect in suspects:
            doubt = _doubt(store, item, suspect, moved, known if suspect.own else Claims(), alone=len(suspects) == 1)
            if not doubt and any(map(os.path.lexists, database_files(f"{store.workspace}/{edit.path}")[1:])):
                doubt = DATABASE
            yield suspect.id, replace(edit, doubt=doubt)


def _suspects(store: CheckpointStore, path: str, windows: Sequence[OpenWindow], claims: Claims) -> list[OpenWindow]:
    """Each thread's latest of the windows that could have made a change which this thread's observer did not claim."""
    exact = [each for each in windows if each.window.exact]
    exact = [each for each in exact if path.casefold() in folders_of(f"{p.casefold()}/" for p in each.window.paths)]
    if any(each.own and each.window.observed for each in exact) and not store.coverage.left_out([f"{path}/"]):
        exact = [each for each in exact if not each.own]
    loose = [each for each in windows if not each.window.exact and (each.alive or not each.window.background)]
    unseen = [each for each in loose if not each.window.observed]
    commands = [each for each in unseen if not each.window.background]
    unasked = [each for each in loose if each.window.observed and not (each.own and claims.complete)]
    return list({each.window.thread: each for each in reversed(exact or (commands or unseen) + unasked)}.values())


def _doubt(
    store: CheckpointStore, item: FoundEdit, suspect: OpenWindow, moved: set[bytes], known: Claims, *, alone: bool
) -> str:
    window, edit = suspect.window, item.edit
    if not suspect.alive:
        return KILLED
    if window.observed and not (window.exact and suspect.own):
        return KILLED if suspect.own else UNCONFIRMED
    if not alone:
        return OVERLAP
    if window.background:
        return BACKGROUND
    if edit.path in known.mixed:
        return MIXED
    around = chain(("", edit.path), folders_above(edit.path))
    is_declared = any(path in known.paths or os.fsencode(path) in window.declared for path in around)
    if not (is_declared or (edit.only_folders and not edit.before)):  # A new folder goes only if it is empty.
        if os.fsencode(edit.path) not in window.mentioned:
            return UNDECLARED
        # Contents that a file had before are no new text, whether they moved or only its mode changed.
        if edit.before and edit.after and edit.after.content not in moved and _adds_words(store, edit, window.given):
            return UNEXPLAINED
    appeared = edit.after and not edit.before and edit.after.content not in moved
    return OLDER if appeared and not window.exact and surely_before(item.ctime_ns, window.began_ns) else ""


def _adds_words(store: CheckpointStore, edit: Edit, given: bytes) -> bool:
    """Whether a file gained anything but layout and the words that a call was `given`, as when the user types."""
    old, new = (store.contents.text(version) if version else b"" for version in (edit.before, edit.after))
    if old is None or new is None:
        return True
    had, has, allowed = (Counter(_WORD.findall(text.lower())) for text in (old, new, given))
    return not (has - had).keys() <= allowed.keys()


def database_files(path: str) -> list[str]:
    """The SQLite database that a path would belong to, and then the files that SQLite keeps beside one."""
    database = path.rpartition("-")[0] if path.endswith(_SIDECARS) else path
    return [database + suffix for suffix in ("", *_SIDECARS)]
