"""Reads and stamps the workspace's folders without following a link, since the agent may have planted one."""

import os
import stat
import struct
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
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


@contextmanager
def inside(root: Path, folder: str, *, create: bool = False) -> Iterator[int]:
    """The descriptor of a folder below `root`, opened one name at a time."""
    descriptor = os.open(root, _FOLDER)
    try:
        for name in filter(None, folder.split("/")):
            if create:
                with suppress(FileExistsError):
                    os.mkdir(name, dir_fd=descriptor)
            parent, descriptor = descriptor, os.open(name, _FOLDER, dir_fd=descriptor)
            os.close(parent)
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
    """The files, links and folders in one open folder, in order of name."""

    path: str
    descriptor: int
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
        return cls(path, descriptor, dict(zip(found, stamps(found.values()), strict=True)), folders)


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
