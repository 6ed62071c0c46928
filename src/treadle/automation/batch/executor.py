"""Where a batch's tasks run."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from importlib.util import find_spec
from pathlib import Path
from typing import Protocol

from treadle.automation.batch.work import TaskResult, TaskSpec, perform
from treadle.base.ledger import Ledger
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import ConfigError
from treadle.kernel.messages import Usage
from treadle.models.cooldown import Cooldown


class Executor(Protocol):
    def ledgers(self, total: Ledger, count: int) -> list[Ledger]:
        """The budget of each of `count` places in which tasks run one after another."""

    def perform(self, order: TaskSpec, ledger: Ledger, cancel: CancelToken) -> Iterator[Usage | TaskResult]: ...


class ThisMachine:
    """Each task is a worker of this process, so all can draw on one budget."""

    def __init__(self) -> None:
        self._cooldown = Cooldown()

    def ledgers(self, total: Ledger, count: int) -> list[Ledger]:
        return [total] * count

    def perform(self, order: TaskSpec, ledger: Ledger, cancel: CancelToken) -> Iterator[Usage | TaskResult]:
        return perform(order, Path(order.task.repository), ledger, self._cooldown, cancel)


def ray_cluster(address: str) -> AbstractContextManager[Executor]:
    """Connect to a Ray cluster, to give to `Batch.run` as its `site`."""
    if not find_spec("ray"):
        raise ConfigError('--ray needs the `ray` extra. In a clone of Treadle, run: pip install ".[ray]"')
    from treadle.automation.batch.cluster import Cluster

    return Cluster(address)
