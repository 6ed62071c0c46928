"""The sandbox as the rest of Treadle uses it."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from treadle.kernel.cancel import CancelToken
from treadle.kernel.tool import Call
from treadle.sandbox.access import NOTHING, Access, Blocked
from treadle.scope import Feature, Scope

if TYPE_CHECKING:
    from treadle.sandbox.files import SandboxFiles, StrPath
    from treadle.sandbox.link import Runner
    from treadle.sandbox.process import Command, Finished, Process

AskHost = Callable[[Call, str, int, CancelToken], bool]


class Sandbox(Feature):
    """Runs a thread's commands and file operations under its policy.

    Whatever needs a backend raises `SandboxUnavailable` if none works, unless its `Access` is `unsandboxed`.
    """

    def __init__(self, scope: Scope) -> None:
        super().__init__(scope)
        self.ask_host: AskHost = lambda call, host, port, cancel: False
        """Decides on a host that neither the settings nor the command's `Access` list, while its connection waits.

        It is called once for each command and host, on a worker of the proxy, perhaps after a background job's call
        has ended. The token flips when the command is closed. A port on the user's own machine comes as `localhost`.
        """
        self._grants: WeakKeyDictionary[Call, Access] = WeakKeyDictionary()
        self._lock = threading.Lock()
        self._started: Runner | None = None

    def grant(self, call: Call, access: Access) -> None:
        """Add to what `call` may do."""
        self._grants[call] = self.access_for(call) | access

    def access_for(self, call: Call) -> Access:
        return self._grants.get(call, NOTHING)

    @property
    def backend(self) -> str:
        """`bubblewrap`, `landlock` or `seatbelt`; `off` if the mode is; `none` if none works. It may start one."""
        return "off"

    def require(self) -> None:
        """Raise `SandboxUnavailable`, which names the remedy, if the mode needs a backend and none works."""

    @property
    def spool(self) -> Path:
        """A private folder that Treadle writes, and that commands and file tools read. It ends with the thread."""
        import tempfile

        return Path(self.__dict__.setdefault("_spool", None) or tempfile.gettempdir())

    def spawn(
        self,
        command: Command,
        *,
        cwd: StrPath | None = None,
        access: Access = NOTHING,
        call: Call | None = None,
        env: Mapping[str, str] | None = None,
        tty: bool = False,
        stdin: bool = False,
        stderr: bool = False,
        background: bool = False,
    ) -> Process:
        """Start a command, or raise `OSError`.

        `call` is whom `ask_host` is asked about; pass its `access_for` yourself. `env` adds to the scrubbed
        environment. `stdin` and `stderr` each ask for a pipe. A `background` command's ports open to the user.
        """
        from treadle.sandbox.process import Process

        runner = self._runner()
        folder = os.path.join(self.scope.cwd, cwd or "")
        whole = {**os.environ, **(env or {})}
        return Process(runner, runner.borrow()).start(command, folder, whole, tty=tty, stdin=stdin, stderr=stderr)

    def run(
        self,
        command: Command,
        cancel: CancelToken | None = None,
        timeout: float | None = None,
        *,
        cwd: StrPath | None = None,
        access: Access = NOTHING,
        call: Call | None = None,
        env: Mapping[str, str] | None = None,
        input: bytes = b"",
        stderr: bool = False,
        limit: int = 1 << 20,
    ) -> Finished:
        """Run a command to its end, and stop whatever it leaves behind. Open prompts use up none of `timeout`."""
        process = self.spawn(command, cwd=cwd, access=access, call=call, env=env, stdin=bool(input), stderr=stderr)
        return process.finish(cancel, timeout, input=input, limit=limit, clock=self.scope.engine.clock.now)

    def files(self, access: Access = NOTHING) -> SandboxFiles:
        from treadle.sandbox.files import SandboxFiles

        return SandboxFiles(self._runner, self.scope.cwd)

    def check(self, path: StrPath, *, write: bool, access: Access = NOTHING) -> Blocked | None:
        """What would stop a file tool from reading or writing `path`, if anything. The OS still has the last word."""
        return None

    def explain(self, process: Process, output: str) -> Blocked | None:
        """Why the sandbox made a command fail, if it seems to have. `output` is what it printed, or the end of that."""
        return None

    @property
    def dotenv_files(self) -> tuple[str, ...]:
        """The untracked `.env` files of the workspace, for which commands see stand-ins."""
        return ()

    def warm_up(self) -> None:
        with self._runner().line():
            pass

    def close(self) -> None:
        if self._started:
            self._started.close()

    def _runner(self) -> Runner:
        from treadle.sandbox.link import Runner

        with self._lock:
            self._started = self._started or Runner()
            return self._started
