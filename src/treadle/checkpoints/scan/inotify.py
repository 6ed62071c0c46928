"""Learns from inotify which paths were touched, so that a step need not walk the workspace."""

import ctypes
import os
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Self

from treadle.checkpoints.nofollow import joined

_EVENT = struct.Struct("iIII")
_MODIFY, _ATTRIB, _CLOSE_WRITE, _MOVED, _CREATE, _DELETE = 0x2, 0x4, 0x8, 0xC0, 0x100, 0x200
_MOVE_SELF, _OVERFLOW, _IGNORED = 0x800, 0x4000, 0x8000
# A write through `mmap` raises no event, but the end of the mapping raises _CLOSE_WRITE.
_WANTED = _MODIFY | _ATTRIB | _CLOSE_WRITE | _MOVED | _CREATE | _DELETE | _MOVE_SELF
_REMOTE = (0x6969, 0xFF534D42, 0xFE534D42, 0x01021997, 0x65735546, 0x00C36400)
"""How `statfs` names NFS, two kinds of SMB, 9P (Windows' drives in WSL), FUSE and Ceph."""


class Watcher:
    """The kernel queues an event before the call that caused it returns, so none is ever still on its way."""

    def __init__(self, queue: int, *, remote: bool = False) -> None:
        self.queue = queue
        self.remote = remote
        """Whether another machine can change the files, which raises no event."""
        self.ran_out = False
        """Whether a folder went unwatched, since the user may have only so many watches."""
        self._libc = ctypes.CDLL(None)
        self._folders: dict[int, str] = {}

    @classmethod
    def start(cls, workspace: Path) -> Self | None:
        """None where there is no inotify, or the user has no instance left."""
        if sys.platform != "linux":
            return None
        queue = ctypes.CDLL(None).inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        return cls(queue, remote=_is_remote(workspace)) if queue >= 0 else None

    def add(self, descriptor: int) -> int:
        """Any process that shares the queue can add a watch. Its events count once it is adopted."""
        return int(self._libc.inotify_add_watch(self.queue, b"/proc/self/fd/%d" % descriptor, _WANTED))

    def adopt(self, folder: str, watch: int) -> None:
        if watch < 0:
            self.ran_out = True
        else:
            self._folders[watch] = folder

    def remove_unadopted(self) -> None:
        with suppress(OSError), open(f"/proc/self/fdinfo/{self.queue}", "rb") as listing:
            for watch in {int(entry.partition(b" ")[0], 16) for entry in listing.read().split(b"inotify wd:")[1:]}:
                if watch not in self._folders:
                    self._libc.inotify_rm_watch(self.queue, watch)

    def touched(self) -> set[str] | None:
        """The paths since the last time, or None if some may be missing."""
        paths, sound = set(), not self.ran_out
        for watch, mask, name in self._events():
            folder = self._folders.get(watch)
            # Once the workspace itself has moved, the watches are on other folders than the ones at its path.
            if mask & _OVERFLOW or (mask & _MOVE_SELF and folder == ""):
                sound = False
            elif mask & _IGNORED:
                self._folders.pop(watch, None)
            elif name and folder is not None:
                paths.add(joined(folder, os.fsdecode(name)))
        return paths if sound else None

    def close(self) -> None:
        os.close(self.queue)

    def _events(self) -> Iterator[tuple[int, int, bytes]]:
        with suppress(BlockingIOError):
            while events := os.read(self.queue, 1 << 16):
                offset = 0
                while offset < len(events):
                    watch, mask, _, length = _EVENT.unpack_from(events, offset)
                    offset += _EVENT.size + length
                    yield watch, mask, events[offset - length : offset].rstrip(b"\0")


def _is_remote(folder: Path) -> bool:
    status = (ctypes.c_ulong * 32)()  # larger than a `struct statfs`, whose first word is the kind
    ctypes.CDLL(None).statfs(os.fsencode(folder), status)
    return status[0] in _REMOTE
