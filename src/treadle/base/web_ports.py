"""The addresses at which `treadle web` is served. Whoever reaches one could answer prompts, so no thread may.

Each has a file that the server keeps locked, so that one which is killed leaves no address closed.
"""

import fcntl
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from treadle.base import hosts
from treadle.base.config.folders import Folders, private_folder


def web_folder(folders: Folders) -> Path:
    """The page's own files. They lie with the threads' sockets, which no grant or writable root opens."""
    return folders.data / "sockets" / "web"


@contextmanager
def reserved(folders: Folders, addresses: Iterable[tuple[str, int]], own_port: int) -> Iterator[None]:
    """Close the addresses to threads. Several servers can have one public address, so each has a file of its own."""
    with ExitStack() as held:
        for folder in {_folder(folders, *address) for address in addresses}:
            fcntl.flock(held.enter_context((private_folder(folder) / str(own_port)).open("ab")), fcntl.LOCK_EX)
        yield


def is_reserved(folders: Folders, host: str, port: int) -> bool:
    with suppress(OSError):
        for path in _folder(folders, host, port).iterdir():
            with path.open("rb") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    return True
    return False


def has_served(folders: Folders, port: int) -> bool:
    """Whether the page was ever on this port. A tab that is still open would send its cookie to whoever takes it."""
    return _folder(folders, hosts.LOCALHOST, port).exists()


def _folder(folders: Folders, host: str, port: int) -> Path:
    return web_folder(folders) / hosts.join(hosts.canonical(host.removeprefix("::ffff:")), port)
