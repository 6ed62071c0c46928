"""Runs a batch: several tasks at a time, under one budget, without redoing those that have finished."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import msgspec

from treadle.api.agent import Agent, StrPath
from treadle.automation.batch.executor import Executor, ThisMachine
from treadle.automation.batch.results import Results
from treadle.automation.batch.tasks import Task
from treadle.automation.batch.work import TaskOutcome, TaskResult, TaskSpec
from treadle.base.descriptors import allow_open_files
from treadle.base.ledger import Claim, Ledger
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import Cancelled, ConfigError
from treadle.kernel.messages import Usage

MOST_JOBS = 500
FILES_A_JOB = 64


class Batch:
    """Making one checks every task's settings and model, and starts nothing.

    `options` are those of `Agent`. Their `max_cost` and `max_tokens` hold for the whole batch, across resumes, and
    `task_cost` and `task_tokens` for each task.
    """

    def __init__(
        self, tasks: Sequence[Task], *, task_cost: float | None = None, task_tokens: int | None = None, **options: Any
    ) -> None:
        self.tasks = tasks
        self.spent = Usage()
        """By every run so far."""
        with Agent(**options) as agent:
            self._caps = agent.settings.max_cost, agent.settings.max_tokens
        self._options = {key: value for key, value in options.items() if key != "cwd"}
        own_caps = {"max_cost": task_cost, "max_tokens": task_tokens}
        self._options |= {key: cap for key, cap in own_caps.items() if cap is not None}
        self._checked: dict[tuple[str, str], dict[str, Any]] = {}
        self._orders = [self._order(task) for task in tasks]

    def run(
        self,
        folder: StrPath,
        *,
        jobs: int = 4,
        retry: bool = False,
        site: Executor | None = None,
        cancel: CancelToken | None = None,
        show: Callable[[TaskOutcome, bool], None] = lambda outcome, earlier: None,
    ) -> list[TaskOutcome]:
        """Return an outcome for each task, in order. `retry` also redoes those that finished without success.

        `show` gets each outcome as it comes, and whether it is from an earlier run.
        """
        if not 1 <= jobs <= MOST_JOBS:
            raise ConfigError(f"--jobs must be from 1 to {MOST_JOBS}.")
        with closing(Results(Path(folder))) as results, (cancel or CancelToken()).child() as stop:
            self.spent = results.spent()
            outcomes, waiting = dict[str, TaskOutcome](), deque[TaskSpec]()
            for order in self._orders:
                earlier = results.outcome(order.task)
                if earlier and (earlier.succeeded or not (retry or earlier.status == "stopped")):
                    show(outcomes.setdefault(order.task.id, earlier), True)
                else:
                    waiting.append(order)
            total, lock, where = Ledger(*self._caps), threading.Lock(), site or ThisMachine()
            total.spent = Claim.of(self.spent, 0)

            def work(ledger: Ledger) -> None:
                while order := None if stop.cancelled else _next(waiting):
                    results.keep(product := _produce(where, order, ledger, results, stop))
                    with lock:
                        outcomes[order.task.id] = product.outcome
                        show(product.outcome, False)
                    if product.outcome.status == "stopped":  # its budget is spent
                        return

            if waiting:
                _in_parallel(work, where.ledgers(total, min(jobs, len(waiting))), stop)
            self.spent = results.spent()
        return [
            outcomes.get(task.id) or TaskOutcome(task, "stopped", error="It has not started.") for task in self.tasks
        ]

    def _order(self, task: Task) -> TaskSpec:
        """The settings are those of the task's own repository, read here, since a cluster's worker has none."""
        if (key := (task.repository, task.model)) not in self._checked:
            options: dict[str, Any] = self._options | ({"model": task.model} if task.model else {})
            try:
                with Agent(task.repository, **options) as agent:
                    model = agent.models.resolve(agent.settings.model).id
                    if agent.settings.max_cost and not agent.models.rates(model):
                        raise ConfigError(f"A cap on cost needs the price of {model}. Set it, or cap tokens.")
                    self._checked[key] = options | msgspec.to_builtins(agent.settings) | {"model": model}
            except ConfigError as error:
                raise ConfigError(f"Task {task.id}, line {task.line}: {error}") from None
        return TaskSpec(task, self._checked[key] | ({"until": task.check} if task.check else {}))


def _next(waiting: deque[TaskSpec]) -> TaskSpec | None:
    with suppress(IndexError):
        return waiting.popleft()
    return None


def _produce(site: Executor, order: TaskSpec, ledger: Ledger, results: Results, cancel: CancelToken) -> TaskResult:
    """Whatever goes wrong with one task becomes its outcome, and harms no other."""
    used = Usage()
    try:
        for item in site.perform(order, ledger, cancel):
            if isinstance(item, TaskResult):
                return item
            results.spend(item)
            used += item
    except Cancelled:
        pass
    except Exception as error:
        if not cancel.cancelled:
            return TaskResult(TaskOutcome(order.task, "error", error=str(error) or repr(error), usage=used))
    return TaskResult(TaskOutcome(order.task, "stopped", usage=used))


def _in_parallel(work: Callable[[Ledger], None], ledgers: list[Ledger], stop: CancelToken) -> None:
    allow_open_files(256 + FILES_A_JOB * len(ledgers))

    def guarded(ledger: Ledger) -> None:
        try:
            work(ledger)
        except BaseException:  # results cannot be kept, as on a full disk, so further work would be lost
            stop.cancel()
            raise

    with ThreadPoolExecutor(len(ledgers), "task") as pool:
        try:
            list(pool.map(guarded, ledgers))
        finally:
            stop.cancel()
