"""How to find the process that has a thread open: its socket, its pid file, and the lock of those who start one.

A connection is the proof of life, since neither file is removed by a process that is killed.
"""

import _socket  # `socket` takes too long to load for something that comes before the first request
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from treadle.base.config.folders import private_folder
from treadle.base.descriptors import locked
from treadle.journal import copies

PID_SUFFIX = ".pid"
BACKLOG = 128


def listen(journal: Path) -> _socket.socket:
    """A socket that listens for the thread's clients. Only the journal's writer may call this."""
    private_folder(_socket_of(journal).parent)
    _socket_of(journal).unlink(missing_ok=True)
    with open(os.open(journal.with_suffix(PID_SUFFIX), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(b"%d\n" % os.getpid())
    listener = _socket.socket(_socket.AF_UNIX)
    try:
        with _address(journal) as address:
            listener.bind(address)
        _socket_of(journal).chmod(0o600)
        listener.listen(BACKLOG)
    except OSError:
        listener.close()
        raise
    return listener


def leave(journal: Path, *, needs_person: bool) -> None:
    """Remove the socket. The pid file stays for a thread that `needs_person` or has a copy: so `ps` finds it."""
    _socket_of(journal).unlink(missing_ok=True)
    if not (needs_person or journal.with_suffix(copies.SUFFIX).exists()):
        journal.with_suffix(PID_SUFFIX).unlink(missing_ok=True)


def connect(journal: Path, *, blocking: bool = True) -> int | None:
    """The descriptor of a connection to the thread's process, or None if it has none."""
    client = _socket.socket(_socket.AF_UNIX)
    try:
        client.setblocking(blocking)
        with _address(journal) as address, suppress(BlockingIOError):  # it is there, but has stopped accepting
            client.connect(address)
        return client.detach()
    except (FileNotFoundError, ConnectionError):
        return None
    finally:
        client.close()


def pid_of(journal: Path) -> int | None:
    """The process that has the thread open."""
    if (connection := connect(journal, blocking=False)) is not None:
        os.close(connection)
        with suppress(FileNotFoundError, ValueError):
            return int(journal.with_suffix(PID_SUFFIX).read_bytes())
    return None


def handover(journal: Path) -> AbstractContextManager[None]:
    """Held to find or start the thread's host, and by a host as it leaves, so that no client meets one halfway."""
    return locked(journal.with_suffix(".lock"), os.O_CREAT)


def _socket_of(journal: Path) -> Path:
    return journal.parents[2] / "sockets" / journal.stem


@contextmanager
def _address(journal: Path) -> Iterator[str]:
    """The socket's address, which may have about 100 bytes. On Linux it is short wherever the data folder is."""
    folder = os.open(_socket_of(journal).parent, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{folder}/{journal.stem}" if sys.platform == "linux" else str(_socket_of(journal))
    finally:
        os.close(folder)
