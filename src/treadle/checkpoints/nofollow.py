"""Reads and stamps the workspace's folders without following a link, since the agent may have planted one."""

import os
import stat
import struct
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import starmap
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple, Self

DRAFT = ".treadle-undo-draft"
"""The name under which a file is written before it takes its place."""
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW

_STAMP = struct.Struct("<qqQQI")
_fields = attrgetter("st_ctime_ns", "st_mtime_ns", "st_size", "st_ino", "st_mode")
STAMP_SIZE = _STAMP.size
_LATEST = (1 << 63) - 1
_KINDS = (stat.S_IFREG, stat.S_IFLNK, stat.S_IFDIR)


class LazyFolder:
    """One folder of the workspace, opened only once something in it has to be read."""

    def __init__(self, root: Path, path: str) -> None:
        self.path = path
        self._root = root
        self._descriptor: int | None = None

    def open(self) -> int:
        """The descriptor of the folder, which stays open until `close`."""
        if self._descriptor is None:
            self._descriptor = _open_folder(self._root, self.path)
        return self._descriptor

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)


def _open_folder(root: Path, folder: str, *, create: bool = False) -> int:
    descriptor = os.open(root, _FOLDER)
    for name in filter(None, folder.split("/")):
        parent = descriptor
        try:
            if create:
                with suppress(FileExistsError):
                    os.mkdir(name, dir_fd=parent)
            descriptor = os.open(name, _FOLDER, dir_fd=parent)
        finally:
            os.close(parent)
    return descriptor


@contextmanager
def inside(root: Path, folder: str, *, create: bool = False) -> Iterator[int]:
    descriptor = _open_folder(root, folder, create=create)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def folders_above(path: str) -> Iterator[str]:
    """The folders that hold a path, nearest first, without the workspace itself."""
    while path := path.rpartition("/")[0]:
        yield path


def joined(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


class FileStatus(NamedTuple):
    ctime_ns: int
    mtime_ns: int
    size: int
    inode: int
    mode: int


class DirListing(NamedTuple):
    """The files, links and folders in one folder, in order of name."""

    stamps: dict[str, bytes]
    folders: list[str]

    @classmethod
    def read(cls, folder: int, names: Iterable[str]) -> Self:
        """The listing of these names in an open folder. This is the inner loop of every walk."""
        status_of, names = partial(os.lstat, dir_fd=folder), sorted(names)
        try:
            found = dict(zip(names, map(status_of, names), strict=True))
        except OSError:
            status_of(".")  # raises if the folder can be listed but not entered, which must not pass for empty
            found = {}
            for name in names:
                with suppress(FileNotFoundError, PermissionError):
                    found[name] = status_of(name)
        found.pop(DRAFT, None)
        others = {name: kind for name, status in found.items() if (kind := status.st_mode & 0o170000) != stat.S_IFREG}
        for name, kind in others.items():
            if kind not in _KINDS:
                del found[name]
        folders = [name for name, kind in others.items() if kind == stat.S_IFDIR]
        return cls(dict(zip(found, stamps(found.values()), strict=True)), folders)


def stamps(statuses: Collection[os.stat_result]) -> list[bytes]:
    """The stamp of each: its status, packed. While a stamp stays the same, so does the content."""
    try:
        return list(starmap(_STAMP.pack, map(_fields, statuses)))
    except struct.error:  # a file can be dated centuries away, such as 1601 if it came from Windows
        fields = map(_fields, statuses)
        return [_STAMP.pack(ctime, max(-_LATEST, min(mtime, _LATEST)), *rest) for ctime, mtime, *rest in fields]


def status_in(stamp: bytes) -> FileStatus:
    return FileStatus(*_STAMP.unpack(stamp))


def surely_before(ctime_ns: int, moment_ns: int) -> bool:
    """Whether a change came before a moment. File times lag by up to a tick: two seconds if they have no fraction."""
    return ctime_ns + (20_000_000 if ctime_ns % 1_000_000_000 else 2_000_000_000) < moment_ns
