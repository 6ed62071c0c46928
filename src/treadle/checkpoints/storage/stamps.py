"""A stamp is what `lstat` says of a path, packed. While it stays the same, so does the content."""

import os
import stat
import struct
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import partial
from itertools import starmap
from operator import attrgetter
from typing import NamedTuple

from treadle.checkpoints.nofollow import DRAFT

_STAMP = struct.Struct("<qqQQI")
_fields = attrgetter("st_ctime_ns", "st_mtime_ns", "st_size", "st_ino", "st_mode")
STAMP_SIZE = _STAMP.size
_LATEST = (1 << 63) - 1
_KINDS = (stat.S_IFREG, stat.S_IFLNK, stat.S_IFDIR)


class Status(NamedTuple):
    ctime_ns: int
    mtime_ns: int
    size: int
    inode: int
    mode: int


class DirListing(NamedTuple):
    """The files, links and folders in one folder, in order of name."""

    stamps: dict[str, bytes]
    folders: list[str]


def stamps(statuses: Collection[os.stat_result]) -> list[bytes]:
    try:
        return list(starmap(_STAMP.pack, map(_fields, statuses)))
    except struct.error:  # a file can be dated centuries away, such as 1601 if it came from Windows
        fields = map(_fields, statuses)
        return [_STAMP.pack(ctime, max(-_LATEST, min(mtime, _LATEST)), *rest) for ctime, mtime, *rest in fields]


def status_in(stamp: bytes) -> Status:
    return Status(*_STAMP.unpack(stamp))


def sight_of(folder: int, names: Iterable[str]) -> DirListing:
    """This is the inner loop of every walk."""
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
    return DirListing(dict(zip(found, stamps(found.values()), strict=True)), folders)


def surely_before(ctime_ns: int, moment_ns: int) -> bool:
    """File times lag the clock by up to a tick, which is two seconds where they have no fraction."""
    return ctime_ns + (20_000_000 if ctime_ns % 1_000_000_000 else 2_000_000_000) < moment_ns
