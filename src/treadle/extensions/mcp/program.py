"""The process of a local MCP server."""

from __future__ import annotations

import os
import threading
from typing import TYPE_CHECKING, Self

from treadle.config.settings import McpServer
from treadle.kernel.errors import TreadleError
from treadle.sandbox.environment import scrubbed
from treadle.sandbox.unconfined import Unconfined

if TYPE_CHECKING:
    from treadle.agent import Agent

KEPT_BYTES = 1 << 16


class Program:
    """It gets no secret of Treadle's environment, except those that its own `env` or `pass_env` names."""

    def __init__(self, server: McpServer, agent: Agent) -> None:
        env = scrubbed(agent.settings, confined=False)
        argv = [server.command or "", *server.args]
        try:
            self._process = agent.service(Unconfined).spawn(
                argv, cwd=server.cwd, env=env | server.env, stdin=True, stderr=True
            )
        except OSError as error:
            hint = " Put its arguments in `args`." if " " in argv[0] else ""
            raise TreadleError(f"`{argv[0]}` cannot be run in {server.cwd}: {error.strerror}.{hint}") from None
        assert self._process.stdin is not None and self._process.stderr is not None
        self.stdin, self.stdout = self._process.stdin, self._process.stdout
        self._tail = b""
        self._listener = threading.Thread(target=self._listen, args=(os.dup(self._process.stderr),), daemon=True)
        self._listener.start()

    def last_words(self) -> str:
        """The end of its standard error, once it is closed."""
        self._listener.join(1)
        return self._tail.decode(errors="replace").strip()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.close()

    def _listen(self, stderr: int) -> None:
        with open(stderr, "rb", 0) as stream:
            while data := stream.read(1 << 16):
                self._tail = (self._tail + data)[-KEPT_BYTES:]
