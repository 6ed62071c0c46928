"""Learns from inotify which paths were touched, so that a step need not walk the workspace."""

import ctypes
import os
import struct
import sys
from contextlib import suppress
from typing import Self

from treadle.store.checkpoints.versions import joined

_EVENT = struct.Struct("iIII")
_MODIFY, _ATTRIB, _CLOSE_WRITE, _MOVED, _CREATE, _DELETE = 0x2, 0x4, 0x8, 0xC0, 0x100, 0x200
_OVERFLOW, _IGNORED = 0x4000, 0x8000
# A write through `mmap` raises no event, but the end of the mapping raises _CLOSE_WRITE.
_WANTED = _MODIFY | _ATTRIB | _CLOSE_WRITE | _MOVED | _CREATE | _DELETE


class Watcher:
    """The kernel queues an event before the call that caused it returns, so none is ever still on its way."""

    def __init__(self, libc: ctypes.CDLL, queue: int) -> None:
        self._add_watch = libc.inotify_add_watch
        self._queue = queue
        self._folders: dict[int, str] = {}
        self._complete = True

    @classmethod
    def start(cls) -> Self | None:
        """None where there is no inotify, or the user has no instance left."""
        if sys.platform != "linux":
            return None
        libc = ctypes.CDLL(None)
        queue = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        return cls(libc, queue) if queue >= 0 else None

    def watch(self, folder: str, descriptor: int) -> None:
        if (watch := self._add_watch(self._queue, b"/proc/self/fd/%d" % descriptor, _WANTED)) < 0:
            self._complete = False
        else:
            self._folders[watch] = folder

    def touched(self) -> set[str] | None:
        """The paths since the last time, or None if some may be missing."""
        paths, sound = set(), self._complete
        with suppress(BlockingIOError):
            while events := os.read(self._queue, 1 << 16):
                offset = 0
                while offset < len(events):
                    watch, mask, _, length = _EVENT.unpack_from(events, offset)
                    offset += _EVENT.size + length
                    if mask & _OVERFLOW:
                        sound = False
                    elif mask & _IGNORED:
                        self._folders.pop(watch, None)
                    elif length and watch in self._folders:
                        name = os.fsdecode(events[offset - length : offset].rstrip(b"\0"))
                        paths.add(joined(self._folders[watch], name))
        return paths if sound else None

    def close(self) -> None:
        os.close(self._queue)
