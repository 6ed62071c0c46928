"""Runs a batch's tasks on a Ray cluster. Repositories go out, and patches and journals come back, through Ray alone."""

import io
import os
import tarfile
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import ray
from msgspec.structs import replace
from ray.exceptions import (
    NodeDiedError,
    ObjectLostError,
    RayActorError,
    RayTaskError,
    TaskCancelledError,
    WorkerCrashedError,
)
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from treadle.automation.batch.work import TaskResult, TaskSpec, perform
from treadle.base.config.folders import Folders, workspace_of
from treadle.base.git import run_git
from treadle.base.ledger import Claim, Ledger
from treadle.base.scratch import Scratch
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import Cancelled, TreadleError
from treadle.kernel.messages import Usage
from treadle.models.cooldown import Cooldown
from treadle.workspace.worktree import Worktree

LARGEST_ARCHIVE = 2 << 30
TRIES = 3
CPUS_A_TASK = 0.25
"""A task mostly waits for its model."""


class Cluster:
    """A `Executor` for `Batch.run`. Each node needs Treadle, git, a working sandbox and the provider's key."""

    def __init__(self, address: str) -> None:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        try:
            ray.init(address, log_to_driver=False, logging_level="ERROR")
        except (ConnectionError, ValueError) as error:
            raise TreadleError(f"Cannot reach the Ray cluster at {address}: {error}") from None
        # Beside the driver, so that it outlives any worker.
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        self._cooldown = ray.remote(Cooldown).options(num_cpus=0, max_restarts=-1, scheduling_strategy=here).remote()
        self._task = ray.remote(_perform_remotely).options(
            num_cpus=CPUS_A_TASK, max_retries=0, scheduling_strategy="SPREAD"
        )
        self._archives: dict[Path, Any] = {}
        self._lock = threading.Lock()

    def ledgers(self, total: Ledger, count: int) -> list[Ledger]:
        """Equal shares of what is left, which hold the cap with no lock across machines."""
        cost = None if total.max_cost is None else max(0, total.max_cost - total.spent.cost) / count
        tokens = None if total.max_tokens is None else max(0, total.max_tokens - total.spent.tokens) // count
        return [Ledger(cost, tokens) for _ in range(count)]

    def perform(self, order: TaskSpec, ledger: Ledger, cancel: CancelToken) -> Iterator[Usage | TaskResult]:
        """Ray's own retry is off, because a second try must start from what the first left of the budget."""
        for _ in range(TRIES):
            try:
                yield from self._try(order, ledger, cancel)
                return
            except (WorkerCrashedError, NodeDiedError, ObjectLostError):
                cancel.check()
            except TaskCancelledError:
                raise Cancelled from None
            except RayTaskError as error:
                raise TreadleError(str(error.cause)) from None
        raise TreadleError(f"Its worker died {TRIES} times.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        ray.shutdown()

    def _try(self, order: TaskSpec, ledger: Ledger, cancel: CancelToken) -> Iterator[Usage | TaskResult]:
        workspace = workspace_of(folder := Path(order.task.repository))
        with self._lock:
            if workspace not in self._archives:
                self._archives[workspace] = ray.put(_packed(workspace, cancel))
        inside = Path(workspace.name, folder.relative_to(workspace))
        order = replace(order, options=order.options | {"personal": False, "home": None})
        items = self._task.remote(order, self._archives[workspace], inside, ledger, self._cooldown)
        # A gentler cancel does not wake a worker that waits. Its sandbox dies with it, and the next task sweeps up.
        with cancel.on_cancel(lambda: ray.cancel(items, force=True)):
            for item in map(ray.get, items):
                if isinstance(item, Usage):
                    ledger.spent += Claim.of(item, 0)
                yield item


class _SharedCooldown(Cooldown):
    """While the actor cannot be reached, a task backs off by itself."""

    def __init__(self, actor: Any) -> None:
        super().__init__()
        self._actor = actor

    def hold(self, model: str, seconds: float) -> None:
        super().hold(model, seconds)
        with suppress(RayActorError):
            ray.get(self._actor.hold.remote(model, seconds))

    def left(self, model: str) -> float:
        with suppress(RayActorError):
            super().hold(model, ray.get(self._actor.left.remote(model)))
        return super().left(model)


def _perform_remotely(
    order: TaskSpec, archive: bytes, inside: Path, ledger: Ledger, cooldown: Any
) -> Iterator[Usage | TaskResult]:
    with Scratch(Folders.find()) as scratch:
        with tarfile.open(fileobj=io.BytesIO(archive)) as packed:
            packed.extraction_filter = getattr(tarfile, "tar_filter", None)  # it came with Python 3.11.4
            packed.extractall(scratch.readable)
        (cwd := scratch.readable / inside).mkdir(parents=True, exist_ok=True)
        yield from perform(order, cwd, ledger, _SharedCooldown(cooldown), CancelToken())


def _packed(workspace: Path, cancel: CancelToken) -> bytes:
    """An isolated copy, with a history of its own: no ignored file, hook, remote or credential travels."""
    with Worktree(workspace, Folders.find(), cancel) as copy:
        if (borrowed := copy.root / ".git/objects/info/alternates").exists():
            run_git("--git-dir=.git", "repack", "-adnq", cwd=copy.root, writable=[workspace]).check_returncode()
            borrowed.unlink()
        if sum(path.lstat().st_size for path in copy.root.rglob("*")) > LARGEST_ARCHIVE:
            raise TreadleError(f"{workspace} takes over 2 GiB with its history: too much to send to a worker.")
        with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as packed:
            packed.add(copy.root, workspace.name, filter=_without_owner)
        return archive.getvalue()


def _without_owner(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    """A worker that runs as root would keep the owner, and git refuses another user's repository."""
    entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
    return entry
