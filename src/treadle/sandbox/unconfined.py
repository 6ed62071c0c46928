"""Starts the programs that the user configured, such as MCP servers and hooks, outside the sandbox."""

import os
import threading
from collections.abc import Mapping

from treadle.sandbox.process import CommandLine, Process
from treadle.sandbox.runner_client import Runner, RunnerLost


class Unconfined:
    """Starts programs in `cwd`, with no sandbox. They end when it closes or Treadle ends, even by `kill -9`."""

    def __init__(self, cwd: str | os.PathLike[str]) -> None:
        self._cwd = cwd
        self._runner: Runner | None = None
        self._closed = False
        self._lock = threading.Lock()

    def spawn(
        self,
        command: CommandLine,
        *,
        cwd: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        stdin: bool = False,
        stderr: bool = False,
    ) -> Process:
        """Start a program, or raise `OSError`. `env` is its whole environment, by default Treadle's own."""
        with self._lock:
            if self._closed:
                raise RunnerLost
            if not (self._runner and self._runner.alive):
                self._runner = Runner()
            runner = self._runner
        folder, env = os.path.join(self._cwd, cwd or ""), os.environ if env is None else env
        return Process(runner, runner.borrow()).start(command, folder, env, tty=False, stdin=stdin, stderr=stderr)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._runner:
                self._runner.close()
