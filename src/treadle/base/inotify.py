"""Bindings for Linux's inotify."""

import ctypes
import os
import struct
import sys
from contextlib import suppress

MODIFY, ATTRIB, CLOSE_WRITE, OPEN, MOVED, CREATE, DELETE = 0x2, 0x4, 0x8, 0x20, 0xC0, 0x100, 0x200
MOVE_SELF, OVERFLOW, IGNORED = 0x800, 0x4000, 0x8000
_EVENT = struct.Struct("iIII")


class Inotify:
    """A queue of file events. It has no `fd`, and so no events, off Linux or if the user has no instance left."""

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        fd = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC) if sys.platform == "linux" else -1
        self.fd: int | None = fd if fd >= 0 else None

    def add_watch(self, path: str, mask: int) -> int:
        """The number of the new watch, or -1 if it could not be added."""
        return -1 if self.fd is None else int(self._libc.inotify_add_watch(self.fd, os.fsencode(path), mask))

    def events(self) -> list[tuple[int, int, bytes]]:
        """Take the events that are waiting: the watch, mask and name of each."""
        events = []
        with suppress(BlockingIOError):
            while self.fd is not None and (data := os.read(self.fd, 1 << 16)):
                offset = 0
                while offset < len(data):
                    watch, mask, _, length = _EVENT.unpack_from(data, offset)
                    offset += _EVENT.size + length
                    events.append((watch, mask, data[offset - length : offset].rstrip(b"\0")))
        return events

    def close(self) -> None:
        fd, self.fd = self.fd, None
        if fd is not None:
            os.close(fd)
