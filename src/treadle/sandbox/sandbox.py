"""One thread's use of the confinement that it shares with its parent and its sub-agents."""

import os
import socket
import threading
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, partial

from msgspec.structs import replace

from treadle.base import hosts
from treadle.base.access import NOTHING, Access, Blocked, SandboxUnavailable
from treadle.kernel.events import SandboxChanged
from treadle.runtime.confinement import Use
from treadle.runtime.thread import ThreadContext
from treadle.sandbox import denial, environment
from treadle.sandbox.backends.bubblewrap import shown_from_tmp
from treadle.sandbox.file_policy import PolicySpec
from treadle.sandbox.network.command_network import CommandNetwork, HostPolicy
from treadle.sandbox.network.proxy import serve_proxy
from treadle.sandbox.network.router import PROXY
from treadle.sandbox.pool import PolicyInstance, RunnerPool
from treadle.sandbox.process import CommandLine, Process, shell
from treadle.sandbox.runner.rules import SHARED, Rules, within
from treadle.sandbox.runner_client import Runner

_GIT_IN_THE_FOREGROUND = {"gc.autoDetach": "false", "maintenance.autoDetach": "false"}


class Station:
    """The work behind `Sandbox`, which is loaded only once something has to run."""

    def __init__(self, scope: ThreadContext, confinement: RunnerPool, used: threading.local) -> None:
        self.scope = scope
        self.confinement = confinement
        self._used = used
        self._cwd = os.path.realpath(scope.cwd)
        self._workspace = os.path.realpath(scope.workspace)
        self._root = cache(lambda root: os.path.realpath(os.path.join(self._workspace, os.path.expanduser(root))))
        """Resolved once, so that a command cannot widen a root by making it a link."""
        self._processes: set[Process] = set()
        self._announced: tuple[str, str] | None = None

    @property
    def _use(self) -> Use | None:
        return getattr(self._used, "use", None)

    def confines(self, access: Access) -> bool:
        return self.scope.sandbox_mode != "off" and not access.unsandboxed

    def plan(self, access: Access) -> PolicySpec:
        roots = (self._workspace, *map(self._root, self.scope.settings.writable_roots))
        read_only, originals = self.scope.sandbox_mode == "read-only", tuple(map(str, self.scope.originals))
        return PolicySpec(self._workspace, roots, read_only, replace(access, hosts=frozenset()), originals)

    def runner(self, access: Access) -> Runner:
        return self._running(access)[1]

    def spawn(
        self,
        command: CommandLine,
        cwd: str,
        access: Access,
        policy: HostPolicy,
        env: Mapping[str, str],
        *,
        background: bool,
        **streams: bool,
    ) -> Process:
        cell, runner = self._running(access)
        backend = self.confinement.backend if cell else None
        whole = self._environment(cell, access, {"PWD": os.path.normpath(cwd), **env})
        process = Process(runner, runner.borrow())
        process.access = access
        self._processes.add(process)
        process.at_close.callback(self._processes.discard, process)
        if backend:
            visitor = self._visitor(process, policy, background)
            if backend.brokered:
                self._connect(visitor, process, (runner, process.worker_pid))
            else:
                whole |= environment.through_proxy(hosts.join(*_listen(visitor)))
            self.confinement.dotenv_opens.take()
        return process.start(command, cwd, whole, **streams)

    def _visitor(self, process: Process, policy: HostPolicy, background: bool) -> CommandNetwork:
        visitor = CommandNetwork(policy, process.blocked, process.ports)
        if background:
            visitor.go_to_background()
        if use := self._use:
            use.visitors.append(visitor)
        process.at_close.callback(visitor.ended.cancel)
        return visitor

    def _environment(self, cell: PolicyInstance | None, access: Access, added: Mapping[str, str]) -> dict[str, str]:
        whole = environment.scrubbed(self.scope.settings, confined=bool(cell))
        for original in self.scope.originals:
            whole |= environment.moved(whole, str(original), self._workspace)
        if self.scope.sandbox_mode != "off":
            whole["TMPDIR"] = self.confinement.scratch.tmp
        if cell and (backend := self.confinement.backend):
            whole |= backend.variables | environment.through_proxy(hosts.join(*PROXY))
            if os.geteuid() == 0:
                whole.setdefault("TAR_OPTIONS", "--no-same-owner")  # Root has given up the right to `chown`.
        whole.setdefault("SHELL", shell())  # or bash looks the user up, which costs two brokered connections
        whole |= added
        if cell and (config := cell.git_config | (_GIT_IN_THE_FOREGROUND if access.git else {})):
            whole = environment.with_git_config(whole, config)
        return whole

    def check(self, path: str, access: Access, *, write: bool) -> Blocked | None:
        if not self.confines(access):
            return None
        real = os.path.realpath(path)
        if self._in_own_tmp(real, access, write):
            unseen = not write and os.path.exists(real) and not os.path.lexists(self.confinement.scratch.root + real)
            cause = f"The sandbox has a /tmp of its own, so it does not show the user's {real}."
            return Blocked(cause, Access(read=frozenset({real}))) if unseen else None
        if within(real, "/dev") or within(real, "/proc"):
            return None
        return denial.judge(real, lambda more: self._cell(access | more).rules, write=write)

    def explain(self, process: Process, output: str) -> Blocked | None:
        if not self.confines(process.access):
            return None

        def judge(path: str, write: bool) -> Blocked | None:
            return self.check(path, process.access, write=write)

        read_stand_in = self.confinement.dotenv_opens.take() and not process.access.dotenv
        return (
            next((blocked for blocked in process.blocked if not blocked.access.write), None)
            or denial.from_output(output, process.cwd, judge)
            or next(iter(process.blocked), None)
            or denial.from_symptoms(str(process.command), output, read_stand_in)
        )

    def conclude(self, use: Use) -> str:
        """A call has ended. Undo what it did to protected paths where the backend could not stop it, and say what."""
        for visitor in use.visitors:
            if not visitor.ended.cancelled:
                visitor.go_to_background()
        backend = self.confinement.backend
        cells = use.cells if backend and backend.isolated else ()
        return " ".join(line for cell in cells for line in cell.restore_protected_paths())

    def dotenv_files(self) -> tuple[str, ...]:
        surveys = self.confinement.scans(self.plan(NOTHING), self._cwd)
        return tuple(file for survey in surveys for file in survey.dotenvs)

    def close(self) -> None:
        for process in self._processes.copy():
            process.abandon()
        if self.scope.parent and self.scope.workspace != self.scope.parent.workspace:
            self.confinement.leave(self._workspace)

    def _cell(self, access: Access) -> PolicyInstance:
        return self.confinement.instance(self.plan(access), self._cwd)

    def _running(self, access: Access) -> tuple[PolicyInstance | None, Runner]:
        if not self.confines(access):
            if not access.unsandboxed:
                self._announce("off")
            return None, self.confinement.unconfined()
        try:
            cell, runner = self.confinement.running(self.plan(access), self._cwd)
        except SandboxUnavailable:
            self._announce("none")
            raise
        self._announce(self.confinement.backend.name if self.confinement.backend else "none")
        if use := self._use:
            use.cells.add(cell)
        return cell, runner

    def _announce(self, backend: str) -> None:
        if (now := (self.scope.sandbox_mode, backend)) != self._announced:
            self._announced = now
            self.scope.emit(SandboxChanged(*now))

    def _connect(self, visitor: CommandNetwork, process: Process, keeper: tuple[Runner, int]) -> None:
        visitors = self.confinement.router.networks
        visitors[keeper] = visitor
        process.at_close.callback(visitors.pop, keeper)

    def _in_own_tmp(self, path: str, access: Access, write: bool) -> bool:
        """Whether commands mean by `path` something in a `/tmp` that is theirs."""
        if not path.startswith("/tmp/") or (rules := self._cell(access).rules).governing(path) != "/":
            return False
        with suppress(SandboxUnavailable):
            self._running(access)
        backend = self.confinement.backend
        if not backend or not backend.brokered:
            return False
        top = "/".join(path.split("/")[:3])
        if backend.isolated:
            return top not in shown_from_tmp(rules)
        shared = Rules(rules.scratch, {"/tmp": SHARED})
        return write and shared.writable(top)


def _listen(visitor: CommandNetwork) -> tuple[str, int]:
    """With no broker to divert connections, each command has a real port of the proxy to itself."""
    listener = socket.create_server(("127.0.0.1", 0))
    address: tuple[str, int] = listener.getsockname()
    visitor.serve(listener, partial(serve_proxy, network=visitor))
    return address
