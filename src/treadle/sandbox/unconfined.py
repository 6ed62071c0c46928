"""Starts the programs that the user configured, such as MCP servers and hooks, outside the sandbox."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING

from treadle.sandbox.process import Command, Process
from treadle.sandbox.runner_client import Runner, RunnerLost

if TYPE_CHECKING:
    from treadle.api.agent import Agent


class Unconfined:
    """`agent.service(Unconfined)`. Its processes end with the agent, even on `kill -9`."""

    def __init__(self, agent: Agent | None = None) -> None:
        self._cwd = agent.cwd if agent else os.getcwd()
        self._runner: Runner | None = None
        self._closed = False
        self._lock = threading.Lock()

    def spawn(
        self,
        command: Command,
        *,
        cwd: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        stdin: bool = False,
        stderr: bool = False,
    ) -> Process:
        """`env` is the whole environment, by default Treadle's own. `stdin` and `stderr` each ask for a pipe.

        Raises `OSError` if it cannot start. To run it to its end, call `finish` on the result.
        """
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
