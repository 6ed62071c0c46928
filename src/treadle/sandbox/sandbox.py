"""The sandbox of one working folder: it runs commands and file operations under a policy, and explains a denial."""

import os
import re
import socket
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, cached_property, lru_cache, partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from treadle.base import hosts
from treadle.base.access import NOTHING, Access, Blocked, CallResources, SandboxUnavailable, grantable
from treadle.base.secret_files import Secret
from treadle.kernel.cancel import CancelToken
from treadle.sandbox import audit, denial
from treadle.sandbox.backends.bubblewrap import shown_from_tmp
from treadle.sandbox.file_policy import PolicySpec, SandboxTerms
from treadle.sandbox.git.commands import SandboxGit
from treadle.sandbox.network.command_network import AskHost, CommandNetwork, OnPort
from treadle.sandbox.network.router import PROXY, serve_proxy
from treadle.sandbox.observation import Observers, is_observed
from treadle.sandbox.pool import PolicyInstance, RunnerPool
from treadle.sandbox.process import CommandLine, Env, Finished, Process, scrubbed, shell
from treadle.sandbox.protected_paths import metadata_of
from treadle.sandbox.runner.rules import HIDE, SHARED, STAND_IN, Rules, within
from treadle.sandbox.runner_client import Runner, SandboxFiles, StrPath
from treadle.sandbox.scratch import project_caches
from treadle.sandbox.search_paths import in_copy

_LOGIN_SHELL = r"\b(ba|da)?sh( -\S+){0,4} (-[a-z]*l[a-z]*|--login)\b"
_PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "npm_config_proxy", "npm_config_https_proxy")


class Sandbox:
    """One working folder's sandbox.

    Whatever needs a backend raises `SandboxUnavailable` if none works, unless its `Access` is `unsandboxed`.
    """

    def __init__(
        self,
        terms: SandboxTerms,
        parent: "Sandbox | None",
        denies_host: Callable[[str, int], bool],
        observers: Callable[[], Observers],
        announce: Callable[[str, str], object],
        clock: Callable[[], float],
        *,
        ephemeral: bool,
        scratch: str = "",
        earlier: "Sandbox | None" = None,
    ) -> None:
        """It shares the runners of its `parent`. `announce` is told the mode and the backend when they change."""
        self._terms, self._parent, self._denies_host, self._clock = terms, parent, denies_host, clock
        self.pool: RunnerPool = parent.pool if parent else RunnerPool(terms, observers, ephemeral, scratch)
        self._cwd, self._workspace = os.path.realpath(terms.cwd), os.path.realpath(terms.workspace)
        resolve = cache(lambda root: os.path.realpath(os.path.join(self._workspace, os.path.expanduser(root))))
        self._root: Callable[[str], str] = earlier._root if earlier else resolve
        """Resolved once for a thread, so that a command cannot widen a root by making it a link."""
        self._processes: set[Process] = set()
        self._instances = WeakKeyDictionary[Process, PolicyInstance]()
        self._announce = lru_cache(maxsize=1)(announce)
        self.git = SandboxGit(self.pool.scratch.root, self._workspace, terms.folders.data / "unvouched-commits")

    @property
    def spool(self) -> Path:
        """A private folder that Treadle writes, and that commands and file tools read. It ends with the sandbox."""
        return Path(self.pool.scratch.spool)

    def secrets(self, access: Access = NOTHING) -> dict[str, list[Secret]]:
        """The secrets of each file for which commands see a stand-in."""
        found = self.pool.survey(self._spec(access), self._cwd, thorough=True)
        return {path: file.secrets for path, file in (*found.secrets.items(), *found.settings.items())}

    def require(self) -> str:
        """The name of the backend, or `off`. Raises `SandboxUnavailable` if the mode needs one and none works."""
        if self._confines(NOTHING) and not self.pool.backend:
            self._running(NOTHING)
        return self.pool.backend.name if self.pool.backend and self._confines(NOTHING) else "off"

    def warm_up(self) -> None:
        with self._running(NOTHING)[1].worker():
            pass

    def spawn(
        self,
        command: CommandLine,
        *,
        cwd: StrPath | None = None,
        access: Access = NOTHING,
        ask_host: AskHost = lambda *_: False,
        on_port: OnPort = lambda *_: None,
        resources: CallResources | None = None,
        env: Env | None = None,
        background: bool = False,
        **streams: bool,
    ) -> Process:
        """Start a command, or raise `OSError`.

        `env` adds to the scrubbed environment. `tty`, `stdin` and `stderr` each ask for that stream. A `background`
        command's ports open to the user, as do those of one that outlives the call whose `resources` it uses.
        """
        folder, resources = os.path.join(self._terms.cwd, cwd or ""), resources or CallResources()
        login = bool(re.search(_LOGIN_SHELL, str(command))) and self._confines(access) and self.require() == "landlock"
        instance, runner = self._acting(access, resources, login)
        whole = self._environment(instance, command, {"PWD": os.path.normpath(folder), **(env or {})})
        process = Process(runner, self._clock)
        process.access = access
        for owned in (self._processes, resources.processes):
            owned.add(process)
            process.at_close.callback(owned.discard, process)
        if instance and (backend := self.pool.backend):
            self._instances[process] = instance
            allowed = (*self._terms.settings.allow_hosts, *access.hosts)
            network = CommandNetwork(allowed, self._denies_host, ask_host, process.blocked, process.ports, on_port)
            process.at_close.callback(network.ended.cancel)
            resources.checks[network] = network.go_to_background
            whole |= self.git.serve(process, network, instance, resources, whole)
            if background:
                network.go_to_background()
            if backend.brokered:
                whole |= _through_proxy(whole, *PROXY)
                self.pool.router.networks[key := (runner, process.worker_pid)] = network
                process.at_close.callback(self.pool.router.networks.pop, key)
            else:  # nothing diverts its connections, so the proxy needs a real port
                listener = socket.create_server(("127.0.0.1", 0))
                whole |= _through_proxy(whole, *listener.getsockname())
                network.serve(listener, partial(serve_proxy, network=network))
        process.removed, process.began = os.environ.keys() - whole.keys(), self.pool.catch_up()
        return process.start(command, folder, whole, **streams)

    def run(
        self, command: CommandLine, cancel: CancelToken | None = None, timeout: float | None = None, **options: Any
    ) -> Finished:
        """Run a command to its end, and stop whatever it leaves behind. The `options` are those of `spawn`."""
        return self.spawn(command, **options).finish(cancel, timeout)

    def files(self, access: Access = NOTHING, resources: CallResources | None = None) -> SandboxFiles:
        """The file system as a file tool sees it, which is never with the real `.env`."""
        # To make, move or remove a granted file takes its folder. A tool touches only the paths that `check` passed.
        folders = {grantable(path if os.path.isdir(path) else os.path.dirname(path)) for path in access.write}
        reach = replace(access, dotenv=False) | Access(write=frozenset(folders))
        return SandboxFiles(lambda: self._acting(reach, resources)[1], self._terms.cwd, self.pool.scratch.root)

    def check(self, path: StrPath, *, write: bool, access: Access = NOTHING) -> Blocked | None:
        """What would stop a file tool from reading or writing `path`, if anything. The OS still has the last word."""
        return self._judge(os.path.join(self._terms.cwd, path), write, replace(access, dotenv=False))

    def explain(self, process: Process, output: str) -> denial.Explanation:
        """What the sandbox refused or withheld from a command that has ended. `output` is its end, or all of it."""
        if not ((instance := self._instances.get(process)) and (backend := self.pool.backend)):
            return denial.Explanation(None, denial.removed_variables(process, output))
        self.pool.catch_up()
        times, rules = self.pool.watcher.opened, instance.rules
        moved = [path for path in instance.dispensable if rules.mode(path) == HIDE]
        opened = [path for path in (*rules.having(STAND_IN), *moved) if times.get(path, 0) > process.began]
        opened += (path for path in moved if path in output and path not in opened)
        refused = self.pool.observers().refused(process.began) if backend.brokered else None
        seen = denial.Seen(instance.rules, instance.found, backend.caches.overlaid, opened, refused)
        return denial.explain(process, output, seen, partial(self._judge, access=process.access))

    def hide_new_secrets(self) -> Iterator[str]:
        """Hide from each running command line the secret files that came after it, or else stop it, and say which."""
        for process in self._processes.copy():
            if not ((old := self._instances.get(process)) and isinstance(process.command, str) and process.alive):
                continue
            new = self._instances[process] = self._instance(process.access)
            if covered := self.pool.cover(process.runner, old, new):
                news = f"`{process.command[:100]}` was running when {', '.join(covered)} appeared or was replaced"
                if all(covered.values()):
                    yield f"{news}, and could read the secrets there. From now on it gets a stand-in."
                else:
                    process.stop()
                    yield f"{news}, and could read the secrets there. It was stopped: start it again if it is needed."

    def temporary(self, text: str) -> list[str]:
        """The files that `text` names which the sandbox has made in `/tmp`, and which will go when it does."""
        scratch, shared = self.pool.scratch.root, Rules(self.pool.scratch.root, {"/tmp": SHARED})
        named = (path for path in denial.named_paths(text, self._cwd) if os.path.normpath(path).startswith("/tmp/"))
        own = (path for path in named if self._confines(NOTHING) and self._in_own_tmp(path, NOTHING, write=True))
        return [path for path in own if os.path.exists(scratch + path) or os.path.exists(shared.claim(path))]

    def close(self) -> None:
        for process in self._processes.copy():
            process.abandon()
        if not self._parent:
            self.pool.close()
        elif self._workspace != self._parent._workspace:
            self.pool.leave(self._workspace)

    def _confines(self, access: Access) -> bool:
        return self._terms.sandbox_mode != "off" and not access.unsandboxed

    @cached_property
    def _originals(self) -> tuple[str, ...]:
        """The workspaces of which this one is a copy, and the checkout to which it belongs as a linked worktree."""
        common = metadata_of(f"{self._workspace}/.git", self._workspace)[1:]
        return *map(str, self._terms.originals), *(os.path.dirname(each) for each in common if each.endswith("/.git"))

    def _spec(self, access: Access, login: bool = False) -> PolicySpec:
        roots = (self._workspace, *map(self._root, self._terms.settings.writable_roots))
        read_only, access = self._terms.sandbox_mode == "read-only", replace(access, hosts=frozenset(), push=False)
        return PolicySpec(self._workspace, roots, read_only, access, self._originals, login)

    def _instance(self, access: Access) -> PolicyInstance:
        return self.pool.instance(self._spec(access), self._cwd)

    def _acting(
        self, access: Access, resources: CallResources | None, login: bool = False
    ) -> tuple[PolicyInstance | None, Runner]:
        """`_running`, for a command or a file operation."""
        instance, runner = self._running(access, login)
        if instance and resources:
            resources.confined = True
        if not is_observed(self._terms, access):
            audit.note_unobserved()
        return instance, runner

    def _running(self, access: Access, login: bool = False) -> tuple[PolicyInstance | None, Runner]:
        mode = self._terms.sandbox_mode
        if not self._confines(access):
            if not access.unsandboxed:
                self._announce(mode, "off")
            return None, self.pool.unconfined.runner()
        try:
            instance, runner = self.pool.running(self._spec(access, login), self._cwd)
        except SandboxUnavailable:
            self._announce(mode, "none")
            raise
        self._announce(mode, backend.name if (backend := self.pool.backend) else "none")
        return instance, runner

    def _environment(self, instance: PolicyInstance | None, command: CommandLine, added: Env) -> dict[str, str]:
        whole = scrubbed(self._terms.settings, confined=bool(instance))
        for original in self._terms.originals:
            whole |= in_copy(whole, str(original), self._workspace)
        if self._terms.sandbox_mode != "off":
            whole["TMPDIR"] = self.pool.scratch.tmp
        if instance and (backend := self.pool.backend):
            whole |= backend.variables | backend.caches.variables(str(command), self._workspace)
            whole["PATH"] = os.pathsep.join([*os.get_exec_path(whole), *backend.caches.programs()])
            for path, variable in instance.dispensable.items():
                if variable and instance.rules.mode(path) == HIDE:
                    whole[variable] = instance.rules.stand_in(path)
            if self._terms.sandbox_mode == "read-only":
                whole |= project_caches(self.pool.scratch.tmp)
            if backend.caches.overlaid:
                whole.setdefault("UV_LINK_MODE", "copy")  # No link leads out of an overlay, and uv would warn of that.
            if os.geteuid() == 0:
                whole.setdefault("TAR_OPTIONS", "--no-same-owner")  # Root has given up the right to `chown`.
        whole.setdefault("SHELL", shell())  # or bash looks the user up, which costs two brokered connections
        return whole | dict(added)

    def _judge(self, path: str, write: bool, access: Access) -> Blocked | None:
        if not self._confines(access):
            return None
        real = os.path.realpath(path)
        if self._in_own_tmp(real, access, write):
            unseen = not write and os.path.exists(real) and not os.path.lexists(self.pool.scratch.root + real)
            cause = f"The sandbox has a /tmp of its own, so it does not show the user's {real}."
            return Blocked(cause, Access(read=frozenset({real}))) if unseen else None
        if within(real, "/dev", "/proc") or (self.pool.backend and within(real, self.pool.backend.caches.substitute)):
            return None
        return denial.judge(real, lambda more: self._instance(access | more).rules, write=write)

    def _in_own_tmp(self, path: str, access: Access, write: bool) -> bool:
        """Whether commands mean by `path` something in a `/tmp` that is theirs."""
        if not within(path, "/tmp") or (rules := self._instance(access).rules).governing(path) != "/":
            return False
        with suppress(SandboxUnavailable):
            self._running(access)
        backend = self.pool.backend
        if not backend or not backend.brokered:
            return False
        top = "/".join(path.split("/")[:3])
        if backend.isolated:
            return top not in shown_from_tmp(rules)
        return write and (top == "/tmp" or Rules(rules.scratch, {"/tmp": SHARED}).writable(top))


def _through_proxy(env: Env, host: str, port: int) -> dict[str, str]:
    """The variables that name the proxy. The JVM takes only properties, and `JAVA_TOOL_OPTIONS` would print them."""
    java = " ".join(f"-D{scheme}.proxyHost={host} -D{scheme}.proxyPort={port}" for scheme in ("http", "https"))
    java += " -Daether.connector.http.useSystemProperties=true"  # for Maven 3.9
    address = hosts.join(host, port)
    chosen = dict.fromkeys(_PROXY_VARIABLES, f"http://{address}") | {"NO_PROXY": "localhost,127.0.0.1,::1,0.0.0.0"}
    chosen |= {name.lower(): value for name, value in chosen.items()} | {"TREADLE_PROXY": address}
    return chosen | {name: f"{env.get(name, '')} {java}".strip() for name in ("MAVEN_OPTS", "GRADLE_OPTS", "SBT_OPTS")}
