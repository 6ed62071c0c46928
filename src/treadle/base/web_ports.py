"""The addresses at which `treadle web` is served. Whoever reaches one could answer prompts, so no thread may.

Each is a file that the server keeps locked, so that one which is killed leaves no address closed.
"""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from treadle.base import hosts
from treadle.base.config.folders import Folders, private_folder


def web_folder(folders: Folders) -> Path:
    """The page's own files. They lie with the threads' sockets, which no grant or writable root opens."""
    return folders.data / "sockets" / "web"


@contextmanager
def reserved(folders: Folders, host: str, port: int) -> Iterator[None]:
    with (private_folder(web_folder(folders)) / _name(host, port)).open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        yield


def is_reserved(folders: Folders, host: str, port: int) -> bool:
    with suppress(OSError), (web_folder(folders) / _name(host, port)).open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _name(host: str, port: int) -> str:
    return hosts.join(hosts.canonical(host.removeprefix("::ffff:")), port)
