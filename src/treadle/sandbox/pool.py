"""The runners of a thread and of its sub-agents: one for each policy in use, renewed when its paths change."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from stat import S_ISDIR

from treadle.base.access import SandboxUnavailable
from treadle.base.config.folders import Folders, folder_key, private_folder
from treadle.base.inotify import OPEN, Inotify
from treadle.sandbox.backends import Backend, candidates
from treadle.sandbox.backends.bubblewrap import Bubblewrap
from treadle.sandbox.backends.landlock import Landlock
from treadle.sandbox.backends.seatbelt import Seatbelt
from treadle.sandbox.file_policy import PolicySpec, lay_out, self_starting
from treadle.sandbox.network.router import ConnectionRouter
from treadle.sandbox.process import Unconfined
from treadle.sandbox.protected_paths import HiddenDotenvs, ProtectedPathScan, keep_out_of_git, write_stand_in
from treadle.sandbox.runner.rules import HIDE, READ, STAND_IN, WRITE, Rules, within
from treadle.sandbox.runner_client import Runner, RunnerLost, in_background
from treadle.sandbox.scratch import Caches, SandboxScratch

MAX_RUNNERS, MAX_POLICIES = 6, 64
_BACKENDS: dict[str, type[Backend]] = {"bubblewrap": Bubblewrap, "landlock": Landlock, "seatbelt": Seatbelt}
FileIdentity = tuple[int, int] | None


class PolicyInstance:
    """One policy as it stood on the disk at one moment, and the runner that enforces it once one is needed."""

    def __init__(self, rules: Rules, found: object, watched: dict[str, bool]) -> None:
        self.rules = rules
        self.found = found
        self._watched = watched
        """Each path whose change ends this instance, and whether it is a busy folder, whose time means nothing."""
        self.identities = self._identify()
        self.links = {path: os.readlink(path) for path in rules.modes if os.path.islink(path)}
        in_writable_folders = {path for path in rules.having(READ, HIDE) if rules.mode(os.path.dirname(path)) == WRITE}
        self.exposed = sorted(in_writable_folders.difference(self_starting(rules)))
        """The protected paths that a command under bubblewrap could create or swap, since no mount covers them."""
        self.git_config: dict[str, str] = {}
        self.runner: Runner | None = None

    def is_current(self, found: object) -> bool:
        """Whether the disk is as it was. A mount vanishes when its file is replaced, and none covers a new one."""
        return found == self.found and self._identify() == self.identities

    def restore_protected_paths(self) -> Iterator[str]:
        """Undo what commands did to the `exposed` paths, and yield a sentence on each change.

        What would run by itself, such as a git hook, cannot wait for this check, and is left to the broker.
        """
        for path in filter(self._is_new, self.exposed):
            with suppress(FileNotFoundError):  # It is not deleted, in case it was the user who made it.
                os.rename(path, aside := f"{path}.refused-{os.urandom(2).hex()}")
                yield f"The sandbox protects {path}, so that is now {aside}."
            if path in self.links:
                with suppress(FileNotFoundError, FileExistsError):
                    os.symlink(self.links[path], path)
                    yield f"The sandbox protects the link {path}, so it is back as it was."

    def _is_new(self, path: str) -> bool:
        if path in self.links:
            return not os.path.islink(path) or os.readlink(path) != self.links[path]
        before, now = self.identities.get(path), identity(path)
        return now is not None and (before is None or (path.endswith("/.git") and now[0] != before[0]))

    def _identify(self) -> dict[str, FileIdentity]:
        return {path: identity(path, busy) for path, busy in self._watched.items()}


class RunnerPool:
    """The runners that a thread and its sub-agents share. It is thread-safe."""

    def __init__(
        self,
        folders: Folders,
        workspace: Path,
        wanted: str,
        ephemeral: bool,
        observe: Callable[[Runner], None],
        scratch: str,
    ) -> None:
        """`observe` is given each runner that has an observer, before it runs anything."""
        self._observe = observe
        self.dotenv_opens = Inotify()
        """Each opening of a stand-in, which is the only sign of it when an app fails for want of real values."""
        self.scratch = SandboxScratch(self.dotenv_opens.fd, scratch)
        self.backend: Backend | None = None
        self.router = ConnectionRouter(isolated=False)
        self.passed_over: dict[str, str] = {}
        """Each backend that was tried and failed, with the reason."""
        self._wanted, self._ephemeral = wanted, ephemeral
        self._private = sorted({os.path.realpath(path) for path in (folders.config, folders.data, folders.cache)})
        # An overlay's upper layer must not lie inside `~/.cache`, which is its lower one. Many builds fail on a space
        # in a cache's path, and the data folder of macOS has one.
        lasting = folders.cache if sys.platform == "darwin" else folders.data
        store = Path(self.scratch.root if ephemeral else os.path.realpath(lasting))
        self._store = store / "package-caches" / folder_key(workspace).replace(" ", "-")
        self._hidden = HiddenDotenvs(folders.data / "hidden-dotenvs")
        self._indexes: dict[ProtectedPathScan, FileIdentity] = {}
        """In an ephemeral thread, each root's git index as it was when its `.env` files were first hidden."""
        self._scans: dict[str, ProtectedPathScan] = {}
        self._instances: dict[PolicySpec, PolicyInstance] = {}
        self.unconfined = Unconfined(workspace)
        self._runners: list[Runner] = []
        self._closed = False
        self._lock = threading.RLock()
        self._closing = threading.Lock()

    def instance(self, spec: PolicySpec, cwd: str) -> PolicyInstance:
        """The rules for `spec` as the disk is now."""
        with self._lock:
            scans = self.scans(spec, cwd)
            found = [(scan.repositories, scan.dotenvs) for scan in scans]
            if not (instance := self._instances.pop(spec, None)) or not instance.is_current(found):
                self._drop(instance)
                instance = self._lay_out(spec, scans, found)
            self._instances[spec], kept = instance, self._instances.values()
            while len(kept) > MAX_POLICIES or sum(bool(each.runner) for each in kept) > MAX_RUNNERS:
                self._drop(self._instances.pop(next(iter(self._instances))))
            return instance

    def running(self, spec: PolicySpec, cwd: str) -> tuple[PolicyInstance, Runner]:
        with self._lock:
            instance = self.instance(spec, cwd)
            if not (instance.runner and instance.runner.alive):
                self._drop(instance)
                if self._closed:
                    raise RunnerLost
                self._hide_dotenvs(instance, self.scans(spec, cwd))
                instance.runner = self._adopt(self._start(instance.rules))
                if self.backend and self.backend.brokered:
                    self.router.serve_broker(instance.runner)
                    self._observe(instance.runner)
            return instance, instance.runner

    def scans(self, spec: PolicySpec, cwd: str) -> list[ProtectedPathScan]:
        with self._lock:
            granted = [path for path in map(os.path.realpath, spec.access.write) if os.path.isdir(path)]
            outside = (path for path in sorted(granted) if not within(path, spec.workspace))
            roots = [*spec.roots, *spec.originals, *outside]
            for root in roots:
                if root not in self._scans:
                    self._scans[root] = ProtectedPathScan(root, [*self._private, self.scratch.root], self._hidden)
                self._scans[root].refresh(cwd)
            return [self._scans[root] for root in roots]

    def mark_stale(self) -> None:
        for scan in list(self._scans.values()):
            scan.stale = True

    def leave(self, workspace: str) -> None:
        """Let go of a sub-agent's own workspace."""
        with self._lock:
            self._scans.pop(workspace, None)
            for spec in [spec for spec in self._instances if spec.workspace == workspace]:
                self._drop(self._instances.pop(spec))

    def close(self) -> None:
        """Close every runner. One that is starting is not waited for, but closed as soon as it has started."""
        with self._closing:
            if self._closed:
                return
            self._closed = True
        self.unconfined.close()
        for runner in self._runners:
            runner.close()
        if self._lock.acquire(blocking=False):
            self._release()
            self._lock.release()
        else:  # a start may be writing in the scratch folder
            in_background(self._release)

    def _release(self) -> None:
        with self._lock:
            if self.backend:
                self.backend.close()
            self.dotenv_opens.close()
            self.scratch.close(wait=self._ephemeral)
            for scan, index in self._indexes.items():
                if identity(scan.index_file()) != index:
                    with suppress(OSError):
                        self._hidden.add(scan.dotenvs)

    def _lay_out(self, spec: PolicySpec, scans: list[ProtectedPathScan], found: object) -> PolicyInstance:
        for folder in self._private:
            # What does not exist cannot be hidden, and a command could then be the one to make it.
            if any(within(folder, scan.root) for scan in scans):
                private_folder(Path(folder))
        rules = lay_out(spec, scans, self._private, self.scratch.root)
        configs = [f"{repository}/config" for scan in scans for repository in scan.repositories]
        quiet = {*rules.having(HIDE), *(path for path in rules.modes if path.endswith("/.treadle"))} - {*self._private}
        return PolicyInstance(rules, found, {path: path not in quiet for path in (*rules.modes, *configs)})

    def _hide_dotenvs(self, instance: PolicyInstance, scans: list[ProtectedPathScan]) -> None:
        for file in instance.rules.having(STAND_IN):
            write_stand_in(file, instance.rules.stand_in(file))
            self.dotenv_opens.add_watch(instance.rules.stand_in(file), OPEN)
        for scan in scans:
            if self._ephemeral:
                self._indexes.setdefault(scan, identity(scan.index_file()))
            else:
                self._hidden.add(scan.dotenvs)
        if files := [file for scan in scans for file in scan.dotenvs]:
            instance.git_config = keep_out_of_git(files, f"{self.scratch.root}/git-{os.urandom(4).hex()}")

    def _start(self, rules: Rules) -> Runner:
        """A runner from the backend in use, or else from the first that works."""
        if self.backend:
            try:
                return self.backend.start(rules)
            except SandboxUnavailable as failure:
                raise SandboxUnavailable(f"The sandbox ({self.backend.name}) could not start: {failure}") from None
        for name in [name for name in candidates(self._wanted) if name not in self.passed_over]:
            try:
                runner = (backend := _BACKENDS[name](Caches(self._store))).start(rules)
            except SandboxUnavailable as failure:
                self.passed_over[name] = str(failure)
            else:
                self.backend, self.router = backend, ConnectionRouter(backend.isolated)
                return runner
        raise SandboxUnavailable(_remedy(self.passed_over))

    def _adopt(self, runner: Runner) -> Runner:
        with self._closing:
            if self._closed:
                runner.close()
                raise RunnerLost
            self._runners = [*(other for other in self._runners if not other.closed), runner]
        return runner

    def _drop(self, instance: PolicyInstance | None) -> None:
        if instance and instance.runner:
            instance.runner.retire()


def identity(path: str, busy: bool = True) -> FileIdentity:
    """The inode and change time of `path`, since a number may be used again at once. A `busy` folder's time is 0."""
    try:
        found = os.lstat(path)
    except OSError:
        return None
    return found.st_ino, 0 if busy and S_ISDIR(found.st_mode) else found.st_ctime_ns


def _remedy(failures: dict[str, str]) -> str:
    reasons = "; ".join(f"{name}: {' '.join(reason.split())}" for name, reason in failures.items())
    install = "" if sys.platform == "darwin" else "Install bubblewrap, or use Linux 5.13 or later with Landlock. "
    return (
        f"No sandbox works here ({reasons}). {install}"
        "If this machine is itself disposable, run without one: --sandbox off."
    )
