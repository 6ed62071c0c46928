"""The states that one path can be in, in the compact forms in which they are stored."""

import os
import stat
from collections.abc import Collection, Iterable
from typing import Self

from msgspec import Struct

from treadle.checkpoints.nofollow import folders_above, stamps, status_in
from treadle.kernel.events import Change

# A content id is one of these tags, then 32 bytes.
COPY = b"c"
CHUNKED = b"m"
"""A copy in pieces. Its blob is the ids of the pieces."""
IN_GIT = b"g"
"""Not copied yet: a blob in the user's repository holds the same bytes. The id is that blob's, and the size."""
LINKED = b"l"
"""Too large to copy, and held by a reflink or a hard link."""
UNSAVED = b"x"
NOT_COPIED = (LINKED, UNSAVED)
MOVED = b"v"
"""A folder that is left out, such as a nested `.git`, and that moved with the one around it. The id is its inode."""
ID_SIZE = 33
FOLDER = bytes(ID_SIZE)
UNSEEN_FOLDER = UNSAVED.ljust(ID_SIZE, b"\0")

_CTIME = 8


class Version(Struct, frozen=True):
    """A file, link or folder. Where there is none, the version is None."""

    mode: int
    content: bytes

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)

    @property
    def moved(self) -> bool:
        return self.content.startswith(MOVED)

    @property
    def copied(self) -> bool:
        return self.content == FOLDER or self.content.startswith((COPY, CHUNKED))

    @property
    def why_lost(self) -> str:
        if self.content.startswith(LINKED):
            return "it was too large to copy, and was changed in place or is no longer held"
        return "checkpoints leave this folder out" if self.is_folder else "it could not be copied"


FORGOTTEN = Version(stat.S_IFREG, UNSAVED.ljust(ID_SIZE, b"\0"))


def packed(version: Version | None) -> bytes | None:
    return version.mode.to_bytes(4) + version.content if version else None


def unpacked(data: bytes | None) -> Version | None:
    return Version(int.from_bytes(data[:4]), data[4:]) if data else None


def is_folder(version: Version | None) -> bool:
    return version is not None and version.is_folder


class TreeEntry(Struct, frozen=True, gc=False):
    """A path as it was last scanned: its stamp, and the id of its content."""

    stamp: bytes
    content: bytes

    @property
    def version(self) -> Version:
        return Version(int.from_bytes(self.stamp[-4:], "little"), self.content)

    @property
    def inode(self) -> int:
        return status_in(self.stamp).inode

    @property
    def identity(self) -> bytes:
        """The stamp without its change time, which also moves with a rename, and when a link comes or goes."""
        return self.stamp[_CTIME:]

    @property
    def as_moved(self) -> Version:
        """The version that stands for a folder that is left out and has moved."""
        return Version(self.version.mode, MOVED + self.inode.to_bytes(ID_SIZE - 1))

    def unsure(self) -> Self:
        """This entry with a stamp that will not match, so that the next scan reads the file again."""
        return type(self)(bytes(_CTIME) + self.stamp[_CTIME:], self.content)

    def describes(self, status: os.stat_result) -> bool:
        return stamps([status])[0][_CTIME:] == self.identity


def pieces(data: bytes, size: int) -> list[bytes]:
    return [data[start : start + size] for start in range(0, len(data), size)]


class Edit(Struct, frozen=True):
    """One path going from one version to another."""

    path: str
    before: Version | None
    after: Version | None
    doubt: str = ""
    """Why the agent may not have made it."""
    id: int = 0

    @property
    def is_folder_move(self) -> bool:
        return any(version.moved for version in (self.before, self.after) if version)

    @property
    def only_folders(self) -> bool:
        return all(version.is_folder for version in (self.before, self.after) if version)

    @property
    def change(self) -> Change:
        path = shown(f"{self.path}/" if self.only_folders else self.path)
        if not self.before:
            return Change(path, "added")
        return Change(path, "modified" if self.after else "deleted")


def folder_moves(edits: Collection[Edit]) -> list[tuple[Edit, Edit]]:
    """Each edit in which a folder that is left out goes, with the one in which it arrives."""
    arrivals = {edit.after.content: edit for edit in edits if edit.after and edit.after.moved}
    return [(e, arrivals[e.before.content]) for e in edits if e.before and e.before.content in arrivals]


def runs_by_path(edits: Iterable[Edit]) -> dict[str, list[Edit]]:
    """Each path's edits in order. Those with nobody else's change between them become one."""
    runs: dict[str, list[Edit]] = {}
    for edit in edits:
        run = runs.setdefault(edit.path, [])
        if run and run[-1].after == edit.before:
            edit = Edit(edit.path, run.pop().before, edit.after)
        if edit.before != edit.after:
            run.append(edit)
    return dict(sorted(runs.items()))


def net_changes(edits: Iterable[Edit]) -> tuple[Change, ...]:
    """One change for each file. A folder is listed only if nothing in it is."""
    net = [Edit(path, run[0].before, run[-1].after) for path, run in runs_by_path(edits).items() if run]
    implied = {folder for edit in net for folder in folders_above(edit.path)}
    net = [edit for edit in net if not edit.is_folder_move]
    return tuple(e.change for e in net if (e.before or e.after) and not (e.only_folders and e.path in implied))


def shown(path: str) -> str:
    """A file's name need not be valid Unicode, but what is printed or journalled must be."""
    return os.fsencode(path).decode(errors="backslashreplace")
