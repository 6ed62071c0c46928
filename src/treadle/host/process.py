"""A new host. It loads the agent by itself, and then waits to be told its thread."""

import os
import socket
from contextlib import suppress
from typing import Any

from treadle.api.serving.protocol import Connection


class HostProcess(Connection):
    """The launcher's connection to a new host, which stays for as long as this is open."""

    def __init__(self, connection: int, child: int) -> None:
        super().__init__(socket.socket(fileno=connection))
        self._child = child

    def open(self, **thread: Any) -> str:
        """Have it open a thread, and return that thread's id."""
        self.request("open", **thread)
        with suppress(ChildProcessError):  # the program ignores its children
            os.waitpid(self._child, 0)
        return str(self.result())


def fork_host() -> tuple[int, int]:
    """`spawn_host`, with a copy of this process."""
    near, far = socket.socketpair()
    if child := os.fork():
        far.close()
        return near.detach(), child
    try:
        os.dup2(far.fileno(), 0)
        from treadle.host.__main__ import main

        main()
    finally:
        os._exit(1)
