"""The states that one path can be in: read without following a link, and stored in compact forms."""

import os
import stat
import struct
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import starmap
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple, Self

from msgspec import Struct

from treadle.kernel.events import Change

DRAFT = ".treadle-undo-draft"
"""The name under which a file is written before it takes its place."""
MAX_OPEN_FOLDERS = 16
_OPEN_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW

_STAMP = struct.Struct("<qqQQI")
_fields = attrgetter("st_ctime_ns", "st_mtime_ns", "st_size", "st_ino", "st_mode")
STAMP_SIZE, _CTIME = _STAMP.size, 8
_LATEST = (1 << 63) - 1
_KINDS = (stat.S_IFREG, stat.S_IFLNK, stat.S_IFDIR)

# A content id is one of these tags, then 32 bytes.
COPY = b"c"
CHUNKED = b"m"
"""A copy in pieces. Its blob is the ids of the pieces."""
IN_GIT = b"g"
"""Not copied yet: a blob in the user's repository holds the same bytes. The id is that blob's, and the size."""
LINKED = b"l"
"""Not copied. Release 0.1 held such a file by a link."""
UNSAVED = b"x"
"""Not copied. The id is a hash of its inode, size and time."""
NOT_COPIED = (LINKED, UNSAVED)
MOVED = b"v"
"""A folder that is left out, such as a nested `.git`, and that moved with the one around it. The id is its inode."""
ID_SIZE = 33
FOLDER = bytes(ID_SIZE)
UNSEEN_FOLDER = UNSAVED.ljust(ID_SIZE, b"\0")


class OpenFolders:
    """Descriptors of the folders below `root`, of which it keeps the latest open. It must be closed."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._open: dict[str, int] = {}

    def enter(self, path: str, *, create: bool = False) -> int:
        """A folder's descriptor. It is opened a name at a time from the nearest that is open, whatever its depth."""
        missing = []
        while path not in self._open and path:
            missing.append(path)
            path = path.rpartition("/")[0]
        self._open[path] = at = self._open.pop(path, None) or os.open(self._root, _OPEN_FOLDER)
        for path in reversed(missing):
            if create:
                with suppress(FileExistsError):
                    os.mkdir(os.path.basename(path), dir_fd=at)
            self._open[path] = at = os.open(path.rpartition("/")[2], _OPEN_FOLDER, dir_fd=at)
            if len(self._open) > MAX_OPEN_FOLDERS:
                os.close(self._open.pop(next(iter(self._open))))
        return at

    def close(self) -> None:
        while self._open:
            os.close(self._open.popitem()[1])


def folders_above(path: str) -> Iterator[str]:
    """The folders that hold a path, nearest first, without the workspace itself."""
    while path := path.rpartition("/")[0]:
        yield path


def folders_of(paths: Iterable[str]) -> set[str]:
    """The folders that hold any of the paths, in time that does not grow with their depth."""
    folders: set[str] = set()
    for path in paths:
        while (path := path.rpartition("/")[0]) and path not in folders:
            folders.add(path)
    return folders


def joined(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


class FileStatus(NamedTuple):
    ctime_ns: int
    mtime_ns: int
    size: int
    inode: int
    mode: int


class DirListing(NamedTuple):
    """The files, links and folders in one open folder, in order of name."""

    path: str
    descriptor: int
    statuses: dict[str, os.stat_result]
    stamps: dict[str, bytes]
    folders: list[str]

    @classmethod
    def read(cls, path: str, descriptor: int, names: Iterable[str]) -> Self:
        """The listing of those of these names that exist. This is the inner loop of every walk."""
        found = {}
        for name in sorted(names):
            try:
                status = os.lstat(name, dir_fd=descriptor)
            except (FileNotFoundError, PermissionError):
                os.lstat(".", dir_fd=descriptor)  # raises for a folder that cannot be entered, which is not empty
                continue
            if stat.S_IFMT(status.st_mode) in _KINDS and name != DRAFT:
                found[name] = status
        folders = [name for name, status in found.items() if stat.S_ISDIR(status.st_mode)]
        return cls(path, descriptor, found, dict(zip(found, stamps(found.values()), strict=True)), folders)


def stamps(statuses: Collection[os.stat_result]) -> list[bytes]:
    """The stamp of each: its status, packed. While a stamp stays the same, so does the content."""
    try:
        return list(starmap(_STAMP.pack, map(_fields, statuses)))
    except struct.error:  # a file can be dated centuries away, such as 1601 if it came from Windows
        fields = map(_fields, statuses)
        return [_STAMP.pack(ctime, max(-_LATEST, min(mtime, _LATEST)), *rest) for ctime, mtime, *rest in fields]


def surely_before(ctime_ns: int, moment_ns: int) -> bool:
    """Whether a change came before a moment. File times lag by up to a tick: two seconds if they have no fraction."""
    return ctime_ns + (20_000_000 if ctime_ns % 1_000_000_000 else 2_000_000_000) < moment_ns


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
    def status(self) -> FileStatus:
        return FileStatus(*_STAMP.unpack(self.stamp))

    @property
    def identity(self) -> bytes:
        """The stamp without its change time, which also moves with a rename, and when a link comes or goes."""
        return self.stamp[_CTIME:]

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
    def makes_repository(self) -> bool:
        is_new_folder = is_folder(self.after) and not (self.before or self.is_folder_move)
        return is_new_folder and os.path.basename(self.path) == ".git"

    @property
    def only_folders(self) -> bool:
        return all(version.is_folder for version in (self.before, self.after) if version)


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
            edit = Edit(edit.path, run.pop().before, edit.after, id=edit.id)
        if edit.before != edit.after:
            run.append(edit)
    return dict(sorted(runs.items()))


def net_changes(edits: Iterable[Edit]) -> tuple[Change, ...]:
    """One change for each file. A folder is listed only if nothing in it is."""
    net = [Edit(path, run[0].before, run[-1].after) for path, run in runs_by_path(edits).items() if run]
    implied = folders_of(edit.path for edit in net)
    net = [e for e in net if (e.before or e.after) and not (e.is_folder_move or (e.only_folders and e.path in implied))]
    paths = ((shown(f"{edit.path}/" if edit.only_folders else edit.path), edit) for edit in net)
    return tuple(Change(path, ("modified" if e.after else "deleted") if e.before else "added") for path, e in paths)


def shown(path: str) -> str:
    """A file's name need not be valid Unicode, but what is printed or journalled must be."""
    return os.fsencode(path).decode(errors="backslashreplace")
