"""The runners of a thread and of its sub-agents: one for each policy in use, renewed when its paths change."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from stat import S_ISDIR

from treadle.base.access import SandboxUnavailable
from treadle.base.config.folders import Folders, folder_key, private_folder
from treadle.sandbox import dotenv
from treadle.sandbox.backends import Backend, candidates
from treadle.sandbox.caches import Caches
from treadle.sandbox.file_policy import PolicySpec, lay_out, self_starting
from treadle.sandbox.network.router import ConnectionRouter
from treadle.sandbox.protected_paths import ProtectedPathScan
from treadle.sandbox.repositories import metadata_of
from treadle.sandbox.runner.rules import HIDE, READ, STAND_IN, WRITE, Rules, within
from treadle.sandbox.runner_client import Runner, RunnerLost
from treadle.sandbox.scratch import Scratch

MAX_POLICIES = 6
Identity = tuple[int, int] | None


class PolicyInstance:
    """One policy as it stood on the disk at one moment, and the runner that enforces it once one is needed."""

    def __init__(self, rules: Rules, found: object, watched: dict[str, bool]) -> None:
        """`watched` says of each path whether it is a busy folder, whose time means nothing."""
        self.rules = rules
        self.found = found
        self._watched = watched
        self.identities = self._look()
        self.links = {path: os.readlink(path) for path in rules.modes if os.path.islink(path)}
        in_writable_folders = {path for path in rules.having(READ, HIDE) if rules.mode(os.path.dirname(path)) == WRITE}
        self.exposed = sorted(in_writable_folders.difference(self_starting(rules)))
        """The protected paths that a command under bubblewrap could create or swap."""
        self.git_config: dict[str, str] = {}
        self.runner: Runner | None = None

    def holds(self, found: object) -> bool:
        """A mount over a file vanishes when an editor replaces that file, and none covers a file that is new."""
        return found == self.found and self._look() == self.identities

    def _look(self) -> dict[str, Identity]:
        return {path: identity(path, busy) for path, busy in self._watched.items()}


class RunnerPool:
    """Shared by a thread and its sub-agents. Any worker may use it."""

    def __init__(self, folders: Folders, workspace: Path, wanted: str, ephemeral: bool) -> None:
        self.readings = dotenv.DotenvOpenWatcher()
        self.scratch = Scratch(self.readings.fd)
        self.backend: Backend | None = None
        self.switchboard = ConnectionRouter(isolated=False)
        self.passed_over: dict[str, str] = {}
        """Each backend that was tried and failed, with the reason."""
        self._wanted, self._ephemeral = wanted, ephemeral
        self._private = sorted({os.path.realpath(path) for path in (folders.config, folders.data, folders.cache)})
        # An overlay's upper layer must not lie inside `~/.cache`, which is its lower one.
        store = Path(self.scratch.root) if ephemeral else Path(os.path.realpath(folders.data))
        self._store = store / "package-caches" / folder_key(workspace)
        self._hidden = dotenv.Hidden(folders.data / "hidden-dotenvs")
        self._indexes: dict[ProtectedPathScan, Identity] = {}
        """In an ephemeral thread, each root's git index as it was when its `.env` files were first hidden."""
        self._surveys: dict[str, ProtectedPathScan] = {}
        self._cells: dict[PolicySpec, PolicyInstance] = {}
        self._unconfined: Runner | None = None
        self._everyone: list[Runner] = []
        self._closed = self._starting = False
        self._lock = threading.RLock()
        self._closing = threading.Lock()

    def unconfined(self) -> Runner:
        with self._lock:
            if not (self._unconfined and self._unconfined.alive):
                self._unconfined = self._adopt(Runner())
            return self._unconfined

    def cell(self, plan: PolicySpec, cwd: str) -> PolicyInstance:
        """The rules for `plan` as the disk is now."""
        with self._lock:
            surveys = self.surveys(plan, cwd)
            found = [(survey.repositories, survey.dotenvs) for survey in surveys]
            if not (cell := self._cells.pop(plan, None)) or not cell.holds(found):
                self._drop(cell)
                cell = self._lay_out(plan, surveys, found)
            self._cells[plan] = cell
            while sum(bool(each.runner) for each in self._cells.values()) > MAX_POLICIES or len(self._cells) > 64:
                self._drop(self._cells.pop(next(iter(self._cells))))
            return cell

    def running(self, plan: PolicySpec, cwd: str) -> tuple[PolicyInstance, Runner]:
        with self._lock:
            cell = self.cell(plan, cwd)
            if not (cell.runner and cell.runner.alive):
                self._drop(cell)
                with self._holding_scratch():
                    self._hide_dotenvs(cell, self.surveys(plan, cwd))
                    cell.runner = self._adopt(self._start(cell.rules))
                if self.backend and self.backend.brokered:
                    self.switchboard.attend(cell.runner)
            return cell, cell.runner

    def surveys(self, plan: PolicySpec, cwd: str) -> list[ProtectedPathScan]:
        with self._lock:
            granted = [path for path in map(os.path.realpath, plan.access.write) if os.path.isdir(path)]
            outside = (path for path in sorted(granted) if not within(path, plan.workspace))
            roots = [*plan.roots, *plan.originals, *outside]
            for root in roots:
                if root not in self._surveys:
                    self._surveys[root] = ProtectedPathScan(root, [*self._private, self.scratch.root], self._hidden)
                self._surveys[root].refresh(cwd)
            return [self._surveys[root] for root in roots]

    def look_again(self) -> None:
        for survey in list(self._surveys.values()):
            survey.stale = True

    def leave(self, workspace: str) -> None:
        """Let go of a sub-agent's own workspace."""
        with self._lock:
            self._surveys.pop(workspace, None)
            for plan in [plan for plan in self._cells if plan.workspace == workspace]:
                self._drop(self._cells.pop(plan))

    def close(self) -> None:
        """It does not wait for a runner that is starting, which is closed as soon as it has."""
        with self._closing:
            if self._closed:
                return
            self._closed = True
            for runner in self._everyone:
                runner.close()
            if not self._starting:
                self._release()

    @contextmanager
    def _holding_scratch(self) -> Iterator[None]:
        """A start writes in the scratch folder, so if `close` comes meanwhile, the rest of it is done afterwards."""
        with self._closing:
            if self._closed:
                raise RunnerLost
            self._starting = True
        try:
            yield
        finally:
            with self._closing:
                self._starting = False
                if self._closed:
                    self._release()

    def _release(self) -> None:
        if self.backend:
            self.backend.close()
        self.readings.close()
        self.scratch.close(wait=self._ephemeral)
        for survey, index in self._indexes.items():
            if _index(survey) != index:
                with suppress(OSError):
                    self._hidden.add(survey.dotenvs)

    def _lay_out(self, plan: PolicySpec, surveys: list[ProtectedPathScan], found: object) -> PolicyInstance:
        for folder in self._private:
            # What does not exist cannot be hidden, and a command could then be the one to make it.
            if any(within(folder, survey.root) for survey in surveys):
                private_folder(Path(folder))
        rules = lay_out(plan, surveys, self._private, self.scratch.root)
        configs = [f"{repository}/config" for survey in surveys for repository in survey.repositories]
        quiet = {*rules.having(HIDE), *(path for path in rules.modes if path.endswith("/.treadle"))} - {*self._private}
        return PolicyInstance(rules, found, {path: path not in quiet for path in (*rules.modes, *configs)})

    def _hide_dotenvs(self, cell: PolicyInstance, surveys: list[ProtectedPathScan]) -> None:
        for file in cell.rules.having(STAND_IN):
            dotenv.write_stand_in(file, cell.rules.stand_in(file))
            self.readings.watch(cell.rules.stand_in(file))
        for survey in surveys:
            if self._ephemeral:
                self._indexes.setdefault(survey, _index(survey))
            else:
                self._hidden.add(survey.dotenvs)
        if files := [file for survey in surveys for file in survey.dotenvs]:
            cell.git_config = dotenv.keep_out_of_git(files, f"{self.scratch.root}/git-{os.urandom(4).hex()}")

    def _start(self, rules: Rules) -> Runner:
        for backend in [self.backend] if self.backend else self._candidates():
            whole = Rules(rules.scratch, dict(rules.modes))
            backend.complete(whole)
            try:
                runner = backend.start(whole)
            except SandboxUnavailable as failure:
                if self.backend:
                    raise SandboxUnavailable(f"The sandbox ({backend.name}) could not start: {failure}") from None
                self.passed_over[backend.name] = str(failure)
            else:
                if not self.backend:
                    self.backend, self.switchboard = backend, ConnectionRouter(backend.isolated)
                return runner
        raise SandboxUnavailable(_remedy(self.passed_over), self.passed_over)

    def _candidates(self) -> Iterator[Backend]:
        for name in candidates(self._wanted):
            if name not in self.passed_over:
                module = import_module(f"treadle.sandbox.backends.{name}")
                yield getattr(module, name.title())(Caches(self._store))

    def _adopt(self, runner: Runner) -> Runner:
        with self._closing:
            if self._closed:
                runner.close()
                raise RunnerLost
            self._everyone = [*(other for other in self._everyone if not other.closed), runner]
        return runner

    def _drop(self, cell: PolicyInstance | None) -> None:
        if cell and cell.runner:
            cell.runner.retire()


def identity(path: str, busy: bool = True) -> Identity:
    """An inode's number may be used again at once, so its time counts too, unless it is a `busy` folder."""
    if not os.access(path, os.F_OK, follow_symlinks=False):  # much cheaper than a failed `stat`
        return None
    try:
        found = os.lstat(path)
    except OSError:
        return None
    return found.st_ino, 0 if busy and S_ISDIR(found.st_mode) else found.st_ctime_ns


def _index(survey: ProtectedPathScan) -> Identity:
    own = metadata_of(f"{survey.root}/.git", survey.root)[:1]
    return identity(f"{own[0]}/index") if own else None


def _remedy(failures: dict[str, str]) -> str:
    reasons = "; ".join(f"{name}: {' '.join(reason.split())}" for name, reason in failures.items())
    install = "" if sys.platform == "darwin" else "Install bubblewrap, or use Linux 5.13 or later with Landlock. "
    return (
        f"No sandbox works here ({reasons}). {install}"
        "If this machine is itself disposable, run without one: --sandbox off."
    )
