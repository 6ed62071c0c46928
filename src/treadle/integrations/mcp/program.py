"""The process of a local MCP server."""

from typing import Self

from treadle.base.config.settings import McpServer, Settings
from treadle.base.descriptors import StderrTail
from treadle.kernel.errors import TreadleError
from treadle.sandbox.environment import scrubbed
from treadle.sandbox.unconfined import Unconfined

MAX_STDERR_BYTES = 1 << 16


class ServerProcess:
    """A server's process. It gets no secret of Treadle's environment, but those that `env` or `pass_env` names."""

    def __init__(self, server: McpServer, settings: Settings, launcher: Unconfined, grace: float) -> None:
        argv, env = [server.command or "", *server.args], scrubbed(settings, confined=False) | server.env
        try:
            self._process = launcher.spawn(argv, cwd=server.cwd, env=env, stdin=True, stderr=True)
        except OSError as error:
            hint = " Put its arguments in `args`." if " " in argv[0] else ""
            raise TreadleError(f"`{argv[0]}` cannot be run in {server.cwd}: {error.strerror}.{hint}") from None
        assert self._process.stdin is not None and self._process.stderr is not None
        self.stdin, self.stdout = self._process.stdin, self._process.stdout
        self.stderr = StderrTail(self._process.stderr, MAX_STDERR_BYTES)
        self._grace = grace

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """End its input, which tells a server to tidy up and exit. Signals are for one that does not."""
        with self._process as process:
            process.close_input()
            process.wait(timeout=self._grace)
