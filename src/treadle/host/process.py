"""Starts a host. It loads the agent by itself, and then waits to be told its thread."""

import os
import socket
import sys
from contextlib import suppress
from typing import Any

from treadle.api.serving.protocol import Connection
from treadle.base.config.layers import FROM_ENVIRONMENT


class HostProcess(Connection):
    """The launcher's connection to a new host, which stays for as long as this is open."""

    def __init__(self, *, fork: bool = False) -> None:
        near, far = socket.socketpair()
        super().__init__(near)
        # Settings from variables travel with the thread, so that whoever answers it cannot change them unawares.
        settings = {f"TREADLE_{key.upper()}" for key in FROM_ENVIRONMENT}
        environment = {name: value for name, value in os.environ.items() if name not in settings}
        with far:
            self._child = (_fork_host if fork else _spawn_host)(far.fileno(), environment)

    def open(self, **thread: Any) -> str:
        """Have it open a thread, and return that thread's id."""
        self.request("open", **thread)
        with suppress(ChildProcessError):  # the program ignores its children
            os.waitpid(self._child, 0)
        return str(self.result())


def _spawn_host(connection: int, environment: dict[str, str]) -> int:
    # Without -P, a module in the workspace could stand in for one of Treadle's, outside the sandbox.
    command, actions = [sys.executable, "-P", "-m", "treadle.host"], [(os.POSIX_SPAWN_DUP2, connection, 0)]
    return os.posix_spawn(sys.executable, command, environment, file_actions=actions)


def _fork_host(connection: int, environment: dict[str, str]) -> int:
    if child := os.fork():
        return child
    try:
        os.dup2(connection, 0)
        for name in os.environ.keys() - environment:
            del os.environ[name]
        from treadle.host.__main__ import main

        main()
    finally:
        os._exit(1)
