"""Care of file descriptors: the limit on how many are open, durable writes, locks, and a pipe that must be drained."""

import fcntl
import os
import resource
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

OPEN_FILES = 10_240
"""The most that macOS allows, whose default of 256 is too few for a build."""


def sync(fd: int) -> None:
    """Put a file's or a folder's contents on the disk. On macOS `fsync` leaves them in the drive's cache."""
    if sys.platform == "darwin":
        try:
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
        except OSError:  # as on a network share
            os.fsync(fd)
    else:
        os.fdatasync(fd)


@contextmanager
def locked(path: Path, flags: int = 0) -> Iterator[None]:
    """Hold the lock of a file or a folder for the block, against other workers and processes. `flags` are `open`'s."""
    fd = os.open(path, os.O_RDONLY | flags, 0o600)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
        yield
    finally:
        fcntl.flock(fd, fcntl.LOCK_UN)  # a child that another worker is starting shares the open file
        os.close(fd)


def allow_open_files(wanted: int = OPEN_FILES) -> None:
    """Raise the limit as near to `wanted` as the system lets a process go."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))


class StderrTail:
    """The last `size` bytes of a program's standard error. All of it is read, so that the program never blocks."""

    def __init__(self, stderr: int, size: int) -> None:
        self._tail = b""
        self._listener = threading.Thread(target=self._listen, args=(os.dup(stderr), size), name="stderr", daemon=True)
        self._listener.start()

    def text(self) -> str:
        """The tail, for a program that has ended. It waits briefly for what is still in the pipe."""
        self._listener.join(1)
        return self._tail.decode(errors="replace").strip()

    def _listen(self, stderr: int, size: int) -> None:
        with open(stderr, "rb", buffering=0) as stream:
            while data := stream.read(1 << 16):
                self._tail = (self._tail + data)[-size:]
