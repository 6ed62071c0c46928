"""The runners of a thread and of its sub-agents: one for each policy in use, renewed when its paths change."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from stat import S_ISDIR

from treadle.base.access import SandboxUnavailable
from treadle.base.config.folders import folder_key, private_folder
from treadle.base.secrets import CREDENTIALS
from treadle.sandbox.backends import Backend, candidates
from treadle.sandbox.backends.bubblewrap import Bubblewrap
from treadle.sandbox.backends.landlock import Landlock
from treadle.sandbox.backends.seatbelt import Seatbelt
from treadle.sandbox.file_policy import Found, PolicySpec, SandboxTerms, lay_out
from treadle.sandbox.home import HomeFolder
from treadle.sandbox.network.router import ConnectionRouter
from treadle.sandbox.observation import Observers
from treadle.sandbox.process import Unconfined
from treadle.sandbox.protected_paths import controls_of, metadata_of
from treadle.sandbox.runner.rules import HIDE, READ, STAND_IN, Rules, ancestors, within
from treadle.sandbox.runner_client import Runner, RunnerLost, in_background
from treadle.sandbox.scan import MAX_FOLDERS, MAX_FOLLOWED_FOLDERS, ProtectedPathScan, Watcher
from treadle.sandbox.scratch import Caches, SandboxScratch
from treadle.sandbox.stand_ins import SecretFiles, dispensable, keep_out_of_git

MAX_RUNNERS, MAX_POLICIES = 6, 64
_BACKENDS: dict[str, type[Backend]] = {"bubblewrap": Bubblewrap, "landlock": Landlock, "seatbelt": Seatbelt}
FileIdentity = tuple[int, int] | None


class PolicyInstance:
    """One policy as it stood on the disk at one moment, and the runner that enforces it once one is needed."""

    def __init__(self, rules: Rules, found: Found, watched: dict[str, bool]) -> None:
        self.rules = rules
        self.found = found
        self._watched = watched
        """Each path whose change ends this instance, and whether it is a busy folder, whose time means nothing."""
        self.identities = self._identify()
        self.repositories = {dot_git: metadata_of(dot_git, root) for dot_git, root in found.repositories}
        """Each `.git`, with its metadata folders."""
        self.dispensable = dispensable(rules, found.manifests)
        self.git_config: dict[str, str] = {}
        self.runner: Runner | None = None

    def is_current(self, found: Found) -> bool:
        """Whether the disk is as it was. A mount vanishes when its file is replaced, and none covers a new one."""
        return found == self.found and self._identify() == self.identities

    def _identify(self) -> dict[str, FileIdentity]:
        return {path: identity(path, busy) for path, busy in self._watched.items()}


class RunnerPool:
    """The runners that a thread and its sub-agents share. It is thread-safe."""

    def __init__(self, terms: SandboxTerms, observers: Callable[[], Observers], ephemeral: bool, scratch: str) -> None:
        """Each runner that has an observer joins the `observers` before it runs anything."""
        self.observers, folders, workspace = observers, terms.folders, terms.workspace
        self.watcher = Watcher()
        self.scratch = SandboxScratch(self.watcher.queue.fd, scratch)
        self.backend: Backend | None = None
        self.router = ConnectionRouter(isolated=False, folders=folders)
        self.passed_over: dict[str, str] = {}
        """Each backend that was tried and failed, with the reason."""
        self._wanted, self._ephemeral, self._folders = terms.settings.sandbox_backend, ephemeral, folders
        self._private = sorted({os.path.realpath(path) for path in (folders.config, folders.data, folders.cache)})
        # An overlay's upper layer must not lie inside `~/.cache`, which is its lower one. Many builds fail on a space
        # in a cache's path, and the data folder of macOS has one.
        lasting = folders.cache if sys.platform == "darwin" else folders.data
        store = Path(self.scratch.root if ephemeral else os.path.realpath(lasting))
        self._store = store / "package-caches" / folder_key(workspace).replace(" ", "-")
        self._home = HomeFolder(os.path.realpath(workspace), terms.skill_folders)
        self._secret_files = SecretFiles(terms.secrets.public)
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
            found = self.survey(spec, cwd)
            if not (instance := self._instances.pop(spec, None)) or not instance.is_current(found):
                self._drop(instance)
                instance = self._lay_out(spec, found)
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
                self._write_stand_ins(instance)
                instance.runner = self._adopt(self._start(spec, instance.rules, instance.dispensable))
                if self.backend and self.backend.brokered:
                    self.router.serve_broker(instance.runner)
                    self.observers().attach(instance.runner)
            return instance, instance.runner

    def cover(self, runner: Runner, old: PolicyInstance, new: PolicyInstance) -> dict[str, bool]:
        """The secret files that an `old` runner has come to show, each with whether it could be covered there.

        A command keeps what it has made itself, such as a server's own key.
        """
        files = {**new.found.settings, **new.found.secrets}
        hidden = files.keys() & new.rules.having(STAND_IN, HIDE)
        changed = {path for path in hidden if new.identities[path] != old.identities.get(path)}
        changed -= self.observers().made(changed) if changed else set()
        shown = [path for path in sorted(changed) if _shows(runner, path, files[path].data)]
        for path in shown:
            if self.backend and new.rules.mode(path) == STAND_IN:
                files[path].write_stand_in(stand_in := new.rules.stand_in(path))
                self.backend.cover(runner, path, stand_in)
        return {path: not _shows(runner, path, files[path].data) for path in shown}

    def survey(self, spec: PolicySpec, cwd: str, *, thorough: bool = False) -> Found:
        """What is on the disk now. Only if `thorough` does it look at what no watch covers."""
        with self._lock:
            self.catch_up()
            # To name a folder of credentials is to ask for them.
            read = {*spec.access.read} - {f"{self._home.path}/{name}" for name in CREDENTIALS}
            granted = ([*filter(os.path.isdir, map(os.path.realpath, paths))] for paths in (spec.access.write, read))
            writable, readable = (sorted(it for it in folders if not within(it, spec.workspace)) for folders in granted)
            home, projects = self._home.open_paths(thorough), (*spec.roots, *spec.originals)
            scans = [
                self._scan(root, MAX_FOLDERS if root in projects else MAX_FOLLOWED_FOLDERS, cwd, thorough)
                for root in (*projects, *writable, *readable, *home.projects)
            ]
            repositories = [(dot_git, scan.root) for scan in scans for dot_git in scan.repositories]
            tops = {dot_git for dot_git, _ in repositories}
            configs = [file for each in repositories for file in _configs_of(*each, identity(f"{each[0]}/config"))]
            secrets = self._secret_files.among((file for scan in scans for file in scan.files), tops)
            settings = self._secret_files.among((*home.settings, *configs))
            guarded = [each for each in repositories if each[1] in (*projects, *writable)]
            manifests = frozenset(name for scan in scans if scan.root in projects for name in scan.manifests)
            return Found((*projects, *writable), guarded, home, secrets, settings, manifests)

    def _scan(self, root: str, limit: int, cwd: str, thorough: bool) -> ProtectedPathScan:
        if not (scan := self._scans.get(root)):
            scan = self._scans[root] = ProtectedPathScan(root, [*self._private, self.scratch.root], self.watcher, limit)
        scan.refresh(cwd, thorough)
        return scan

    def catch_up(self) -> float:
        """Take in the watcher's events, and return a time that is later than theirs."""
        with self._lock:
            self.watcher.tell(self._scans.values())
            return time.monotonic()

    def unfinished(self) -> list[str]:
        """The folders that are too large to be searched to their end."""
        return [scan.root for scan in [*self._scans.values()] if not scan.complete]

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
            self.watcher.queue.close()
            self.scratch.close(wait=self._ephemeral)

    def _lay_out(self, spec: PolicySpec, found: Found) -> PolicyInstance:
        for folder in self._private:
            # What does not exist cannot be hidden, and a command could then be the one to make it.
            if any(within(folder, root) for root in found.roots):
                private_folder(Path(folder))
        rules = lay_out(spec, found, self._private, self.scratch.root)
        configs = [f"{dot_git}/config" for dot_git, _ in found.repositories]
        # Landlock opens a read-only folder that holds a hidden file entry by entry, so a new entry takes a new runner.
        hidden = (*rules.having(HIDE), *found.home.settings.intersection(found.settings))
        mixed = {folder for path in hidden if os.path.lexists(path) for folder in ancestors(path)}
        quiet = {folder for folder in mixed if rules.modes.get(rules.governing(folder)) == READ}
        quiet |= {*rules.having(HIDE), *(path for path in rules.modes if path.endswith("/.treadle"))}
        quiet -= {*self._private, self._home.path}
        return PolicyInstance(rules, found, {path: path not in quiet for path in (*rules.modes, *configs, *quiet)})

    def _write_stand_ins(self, instance: PolicyInstance) -> None:
        found, rules = instance.found, instance.rules
        for path in rules.having(STAND_IN):
            (found.secrets.get(path) or found.settings[path]).write_stand_in(rules.stand_in(path))
            self.watcher.watch(path, rules.stand_in(path))
        if files := [name for file in found.secrets.values() for name in file.names]:
            instance.git_config = keep_out_of_git(files, f"{self.scratch.root}/git-{os.urandom(4).hex()}")

    def _start(self, spec: PolicySpec, rules: Rules, spare: Iterable[str]) -> Runner:
        """A runner from the backend in use, or else from the first that works."""
        if self.backend:
            try:
                return self.backend.start(rules, spare)
            except SandboxUnavailable as failure:
                raise SandboxUnavailable(f"The sandbox ({self.backend.name}) could not start: {failure}") from None
        for name in [name for name in candidates(self._wanted) if name not in self.passed_over]:
            backend = _BACKENDS[name](Caches(self._store), (*spec.roots, *spec.originals))
            try:
                runner = backend.start(rules, spare)
            except SandboxUnavailable as failure:
                self.passed_over[name] = str(failure)
            else:
                self.backend, self.router = backend, ConnectionRouter(backend.isolated, self._folders)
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


def _shows(runner: Runner, path: str, data: bytes) -> bool:
    with suppress(OSError, RunnerLost), runner.open(path) as file:
        return file.read(len(data)) == data
    return False


@lru_cache(maxsize=1024)
def _configs_of(dot_git: str, root: str, _version: FileIdentity) -> list[str]:
    """A repository's config files, with those of submodules that are no longer checked out."""
    return [path for folder in metadata_of(dot_git, root) for path in controls_of(folder) if path.endswith("/config")]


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
    otherwise = "If this machine is itself disposable, run without one: --sandbox off."
    return f"No sandbox works here ({reasons}). {install}{otherwise}"
