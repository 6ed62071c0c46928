"""Runs a batch's tasks on a Ray cluster. Repositories go out, and patches and journals come back, through Ray alone."""

import io
import os
import tarfile
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
from msgspec.structs import replace
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from treadle.automation.batch.executor import Executor, TaskResult, TaskSpec
from treadle.base.config.folders import Folders
from treadle.base.git import run_git
from treadle.base.scratch import Scratch
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import Cancelled, TreadleError
from treadle.kernel.messages import Usage
from treadle.models.registry import Cooldown
from treadle.runtime.budget import Claim, Ledger
from treadle.workspace.worktree import Worktree

MAX_ARCHIVE_BYTES = 2 << 30
TRIES = 3
CPUS_PER_TASK = 0.25
"""The share of a Ray CPU that a task takes. It mostly waits for its model."""


class Cluster(Executor):
    """Runs tasks on a Ray cluster. Each node needs Treadle, git, a working sandbox and the provider's key."""

    def __init__(self, address: str) -> None:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        try:
            ray.init(address, log_to_driver=False, logging_level="ERROR")
        except (ConnectionError, ValueError) as error:
            raise TreadleError(f"Cannot reach the Ray cluster at {address}: {error}") from None
        # Beside the driver, so that it outlives any worker.
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        self._actor = ray.remote(Cooldown).options(num_cpus=0, max_restarts=-1, scheduling_strategy=here).remote()
        self._task = ray.remote(num_cpus=CPUS_PER_TASK, max_retries=0, scheduling_strategy="SPREAD")(_perform_remotely)
        self._archives: dict[Path, Any] = {}
        self._lock = threading.Lock()

    def ledgers(self, total: Ledger, count: int) -> list[Ledger]:
        """Equal shares of what is left, which hold the cap with no lock across machines."""
        cost = None if total.max_cost is None else max(0, total.max_cost - total.spent.cost) / count
        tokens = None if total.max_tokens is None else max(0, total.max_tokens - total.spent.tokens) // count
        return [Ledger(cost, tokens) for _ in range(count)]

    def perform(self, spec: TaskSpec, ledger: Ledger, cancel: CancelToken) -> Iterator[Usage | TaskResult]:
        """Run a task, and again if its worker dies. Ray's own retry would forget what the first try spent."""
        for _ in range(TRIES):
            try:
                yield from self._try(spec, ledger, cancel)
                return
            except (ray.exceptions.WorkerCrashedError, ray.exceptions.NodeDiedError, ray.exceptions.ObjectLostError):
                cancel.check()
            except ray.exceptions.TaskCancelledError:
                raise Cancelled from None
            except ray.exceptions.RayTaskError as error:
                raise TreadleError(str(error.cause)) from None
        raise TreadleError(f"Its worker died {TRIES} times.")

    def close(self) -> None:
        ray.shutdown()

    def _try(self, spec: TaskSpec, ledger: Ledger, cancel: CancelToken) -> Iterator[Usage | TaskResult]:
        workspace = Path(spec.workspace)
        with self._lock:
            if workspace not in self._archives:
                self._archives[workspace] = ray.put(_packed(workspace, cancel))
        items = self._task.remote(spec, self._archives[workspace], ledger, self._actor)
        # A gentler cancel does not wake a worker that waits. Its sandbox dies with it, and the next task sweeps up.
        with cancel.on_cancel(lambda: ray.cancel(items, force=True)):
            for item in map(ray.get, items):
                if isinstance(item, Usage):
                    ledger.spent += Claim.of(item, 0)
                elif branch := item.outcome.branch:
                    _git(workspace, "unpack-objects", "-q", input=item.files.pop("branch.pack"))
                    _git(workspace, "branch", branch, item.files.pop("branch.id").decode().strip())
                yield item


class _SharedCooldown(Cooldown):
    """A cooldown kept by an actor. While that cannot be reached, a task backs off by itself."""

    def __init__(self, actor: Any) -> None:
        super().__init__()
        self._actor = actor

    def hold(self, model: str, seconds: float) -> None:
        super().hold(model, seconds)
        with suppress(ray.exceptions.RayActorError):
            ray.get(self._actor.hold.remote(model, seconds))

    def left(self, model: str) -> float:
        with suppress(ray.exceptions.RayActorError):
            super().hold(model, ray.get(self._actor.left.remote(model)))
        return super().left(model)


def _perform_remotely(spec: TaskSpec, archive: bytes, ledger: Ledger, cooldown: Any) -> Iterator[Usage | TaskResult]:
    with Scratch(Folders.find()) as scratch:
        with tarfile.open(fileobj=io.BytesIO(archive)) as packed:
            packed.extraction_filter = getattr(tarfile, "tar_filter", None)  # it came with Python 3.11.4
            packed.extractall(scratch.readable)
        cwd = scratch.readable / spec.options["cwd"].relative_to(Path(spec.workspace).parent)
        cwd.mkdir(parents=True, exist_ok=True)
        spec = replace(spec, options=spec.options | {"cwd": cwd, "personal": False, "home": None})
        for item in Executor(_SharedCooldown(cooldown)).perform(spec, ledger, CancelToken()):
            if isinstance(item, TaskResult) and (branch := item.outcome.branch):  # it was made in the worker's copy
                base = _git(cwd, "rev-list", "--ignore-missing", "-1", "HEAD", "--")
                tip = item.files["branch.id"] = _git(cwd, "rev-parse", branch)
                wanted = tip + (base and b"^" + base)
                item.files["branch.pack"] = _git(cwd, "pack-objects", "--revs", "--stdout", input=wanted)
            yield item


def _git(repository: Path, *words: str, input: bytes = b"") -> bytes:
    if (done := run_git(*words, cwd=repository, writable=[repository], input=input)).returncode:
        raise TreadleError(f"git: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout


def _packed(workspace: Path, cancel: CancelToken) -> bytes:
    """An archive of a copy with a history of its own: no ignored file, hook, remote or credential travels."""
    with Worktree(workspace, Folders.find(), cancel) as copy:
        if (borrowed := copy.root / ".git/objects/info/alternates").exists():
            run_git("--git-dir=.git", "repack", "-adnq", cwd=copy.root, writable=[workspace]).check_returncode()
            borrowed.unlink()
            # The user's key stays here, so a node signs only if its own config says so.
            run_git("--git-dir=.git", "config", "--unset", "commit.gpgsign", cwd=copy.root, writable=[workspace])
        if sum(path.lstat().st_size for path in copy.root.rglob("*")) > MAX_ARCHIVE_BYTES:
            raise TreadleError(f"{workspace} takes over 2 GiB with its history: too much to send to a worker.")
        with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as packed:
            packed.add(copy.root, workspace.name, filter=_without_owner)
        return archive.getvalue()


def _without_owner(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    """The entry as root's. A worker that is root would keep the owner, and git refuses another user's repository."""
    entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
    return entry
