"""The sandbox as the rest of Treadle uses it."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from treadle.base import hosts
from treadle.base.access import NOTHING, Access, Blocked, SandboxUnavailable, grantable
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import TreadleError
from treadle.kernel.hooks import Proceed
from treadle.kernel.messages import ToolResult
from treadle.kernel.tool import Call
from treadle.kernel.turn import Turn
from treadle.runtime.thread import Feature, ThreadContext

if TYPE_CHECKING:
    from treadle.sandbox.files import SandboxFiles, StrPath
    from treadle.sandbox.network.command_network import CommandNetwork
    from treadle.sandbox.pool import PolicyInstance
    from treadle.sandbox.process import CommandLine, Finished, Process
    from treadle.sandbox.sandbox import Station

AskHost = Callable[[Call, str, int, CancelToken], bool]


class Use(Struct):
    """The policies that one call has run under, and its commands' network."""

    cells: set[PolicyInstance]
    visitors: list[CommandNetwork]


class Sandbox(Feature):
    """Runs a thread's commands and file operations under its policy.

    Whatever needs a backend raises `SandboxUnavailable` if none works, unless its `Access` is `unsandboxed`.
    """

    def __init__(self, scope: ThreadContext) -> None:
        super().__init__(scope)
        self.ask_host: AskHost = lambda call, host, port, cancel: False
        """Decides on a host that neither the settings nor the command's `Access` list, while its connection waits.

        It is called once for each command and host, on a worker of the proxy, perhaps after a background job's call
        has ended. The token flips when the command is closed. A port on the user's own machine comes as `localhost`.
        """
        self.denies_host: Callable[[str, int], bool] = lambda host, port: False
        """Asked before any list of allowed hosts."""
        self._lock = threading.Lock()
        self._opened: Station | None = None
        self._closed = False
        self._used = threading.local()
        """Its `use` is that of the call on this worker."""

    def grant(self, call: Call, access: Access) -> None:
        """Add to what `call` may do."""
        call.attached[Access] = self.access_for(call) | access

    def access_for(self, call: Call) -> Access:
        access: Access = call.attached.get(Access, NOTHING)
        return access

    @property
    def backend(self) -> str:
        """`bubblewrap`, `landlock` or `seatbelt`; `off` if the mode is; `none` if none works. It may start one."""
        try:
            self.require()
        except SandboxUnavailable:
            return "none"
        backend = self._station.confinement.backend
        return backend.name if backend and self.scope.sandbox_mode != "off" else "off"

    def require(self) -> None:
        """Raise `SandboxUnavailable`, which names the remedy, if the mode needs a backend and none works."""
        if self.scope.sandbox_mode != "off" and not self._station.confinement.backend:
            self._station.runner(NOTHING)

    @property
    def spool(self) -> Path:
        """A private folder that Treadle writes, and that commands and file tools read. It ends with the thread."""
        return Path(self._station.confinement.scratch.spool)

    def spawn(
        self,
        command: CommandLine,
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
        from treadle.sandbox.network.command_network import HostPolicy

        settings = self.scope.settings

        def denies(host: str, port: int) -> bool:
            return any(hosts.matches(name, host, port) for name in settings.deny_hosts) or self.denies_host(host, port)

        def ask(host: str, port: int, cancel: CancelToken) -> bool:
            return bool(call and self.ask_host(call, host, port, cancel))

        policy = HostPolicy((*settings.allow_hosts, *access.hosts), denies, ask)
        folder, streams = os.path.join(self.scope.cwd, cwd or ""), {"tty": tty, "stdin": stdin, "stderr": stderr}
        return self._station.spawn(command, folder, access, policy, env or {}, background=background, **streams)

    def run(
        self,
        command: CommandLine,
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

        # To make, move or remove a granted file takes its folder. A tool touches only the paths that `check` passed.
        folders = {grantable(path if os.path.isdir(path) else os.path.dirname(path)) for path in access.write}
        reach = _for_files(access) | Access(write=frozenset(folders))
        return SandboxFiles(
            lambda: self._station.runner(reach),
            self.scope.cwd,
            lambda path: bool(self.check(path, write=True, access=reach)),
        )

    def check(self, path: StrPath, *, write: bool, access: Access = NOTHING) -> Blocked | None:
        """What would stop a file tool from reading or writing `path`, if anything. The OS still has the last word."""
        return self._station.check(os.path.join(self.scope.cwd, path), _for_files(access), write=write)

    def explain(self, process: Process, output: str) -> Blocked | None:
        """Why the sandbox made a command fail, if it seems to have. `output` is what it printed, or the end of that."""
        return self._station.explain(process, output)

    @property
    def dotenv_files(self) -> tuple[str, ...]:
        """The untracked `.env` files of the workspace, for which commands see stand-ins."""
        return self._station.dotenv_files()

    def warm_up(self) -> None:
        with self._station.runner(NOTHING).worker():
            pass

    def before_turn(self, turn: Turn) -> None:
        if station := self._opened:
            station.confinement.mark_stale()
            threading.Thread(target=self._survey, name="survey", daemon=True).start()
        elif not self.scope.parent and (warning := windows_drive_warning(self.scope.workspace)):
            self.scope.warn(warning)

    def around_call(self, call: Call, proceed: Proceed) -> ToolResult:
        if call.tool.traits.read_only or self.scope.sandbox_mode == "off":
            return proceed(call)
        self._used.use = use = Use(set(), [])
        try:
            result = proceed(call)
        finally:  # A call that is cancelled may have changed a protected path too.
            del self._used.use
            if news := self._station.conclude(use) if use.cells else "":
                self.scope.warn(news)
        return replace(result, status="error", output=f"{result.output}\n[{news}]") if news else result

    def close(self) -> None:
        with self._lock:
            self._closed = True
            station = self._opened
        if station:
            station.close()
            if not self.scope.parent:
                station.confinement.close()

    def _survey(self) -> None:
        with suppress(TreadleError):
            self._station.dotenv_files()

    @property
    def _station(self) -> Station:
        if station := self._opened:
            return station
        # Imported before the lock is taken, so that `close` does not wait for it.
        from treadle.sandbox.pool import RunnerPool
        from treadle.sandbox.runner_client import RunnerLost
        from treadle.sandbox.sandbox import Station

        scope = self.scope
        shared = scope.root.feature(Sandbox)._station.confinement if scope.parent else None
        with self._lock:
            if self._closed:
                raise RunnerLost
            if not self._opened:
                backend, ephemeral = scope.settings.sandbox_backend, not scope.journal_path
                confinement = shared or RunnerPool(scope.folders, scope.workspace, backend, ephemeral)
                self._opened = Station(scope, confinement, self._used)
            return self._opened


def windows_drive_warning(workspace: Path) -> str:
    on_drive = workspace.parts[1:2] == ("mnt",) and len(workspace.parts) > 2 and len(workspace.parts[2]) == 1
    if on_drive and "microsoft" in os.uname().release.lower():
        return (
            f"{workspace} is on a Windows drive, where commands are slow and file names ignore case, which weakens "
            "the protection of .git and .env. Move the project to the Linux file system."
        )
    return ""


def _for_files(access: Access) -> Access:
    """File tools never see the real `.env`."""
    return replace(access, dotenv=False)
