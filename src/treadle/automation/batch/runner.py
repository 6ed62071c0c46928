"""Runs a batch: several tasks at a time, under one budget, without redoing those that have finished."""

import fcntl
import os
import shutil
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import msgspec
from msgspec.structs import replace

from treadle.api.agent import Agent, StrPath
from treadle.automation.batch.commands import cloned, follow_up
from treadle.automation.batch.executor import Executor, TaskOutcome, TaskResult, TaskSpec
from treadle.automation.batch.tasks import Task
from treadle.automation.running import Show, run_together, warning_once
from treadle.base.config.folders import folder_key, private_folder, write_private
from treadle.base.descriptors import allow_open_files
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import Cancelled, ConfigError, ThreadBusy
from treadle.kernel.events import Warned
from treadle.kernel.messages import Usage
from treadle.kernel.state import UsageRecorded
from treadle.policy.trust import trust_warning
from treadle.runtime.budget import Claim, Ledger

MAX_JOBS = 500
FILES_PER_JOB = 64
NOT_STARTED = "It has not started."
UNPUBLISHED = "It could publish your uncommitted work. Look the branch over, and then run it yourself."
SPENT = ".spent.v1"
"""The log of requests, each written at once, so that the budget also counts the tasks that a kill cut short."""


class ResultsFolder:
    """A batch's folder, open in one process at a time. A task has finished once its folder has a `result.json`."""

    def __init__(self, folder: Path, logs: Path) -> None:
        self.folder, self._usage_log = folder, private_folder(logs) / f"{folder_key(folder.absolute())}.log"
        if folder.exists() and not (folder / SPENT).exists() and (folder.is_file() or any(folder.iterdir())):
            raise ConfigError(f"{folder} holds something other than a batch's results. Name another with --out.")
        self._log = open(private_folder(folder) / SPENT, "ab", 0, opener=partial(os.open, mode=0o600))  # noqa: SIM115
        try:
            fcntl.flock(self._log, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise ThreadBusy(f"Another batch is running in {folder}.") from None
        self._clones, self._cloning = folder.resolve() / ".clones", dict[str, threading.Lock]()
        # Inside a repository, the results must neither show as changes nor be copied for the next task.
        write_private(folder / ".gitignore", b"*\n")

    def outcome(self, task: Task) -> TaskOutcome | None:
        """How the task last ended, unless its row has changed since."""
        try:
            saved = msgspec.json.decode((self.folder / task.id / "result.json").read_bytes(), type=TaskOutcome)
        except (FileNotFoundError, msgspec.DecodeError):
            return None
        return replace(saved, task=task) if replace(saved.task, line=task.line) == task else None

    def keep(self, result: TaskResult) -> None:
        folder = self.folder / result.outcome.task.id
        (folder / "result.json").unlink(missing_ok=True)
        shutil.rmtree(folder, ignore_errors=True)
        for name, data in result.files.items():
            write_private(folder / name, data)
        self.save(result.outcome)

    def save(self, outcome: TaskOutcome) -> TaskOutcome:
        text = msgspec.json.format(msgspec.json.encode(outcome)) + b"\n"
        write_private(self.folder / outcome.task.id / "result.json", text)
        return outcome

    def place(self, task: Task, cancel: CancelToken) -> Path:
        """The task's folder on this machine. A URL is cloned when it is first needed."""
        with self._cloning.setdefault(task.repository, threading.Lock()):
            return cloned(task.repository, self._clones, cancel) if task.is_remote else Path(task.repository)

    def follow_up(self, outcome: TaskOutcome, command: str, cancel: CancelToken) -> TaskOutcome:
        """Run the user's command. Its start is saved first, so that no kill can make it run twice."""
        if outcome.uncommitted:
            return self.save(replace(outcome, then="withheld", then_output=UNPUBLISHED))
        place = self.place(outcome.task, cancel)
        self.save(replace(outcome, then="started", then_output=""))
        code, output = follow_up(command, outcome, place, self.folder / outcome.task.id, cancel)
        ending = "succeeded" if not code else "started" if cancel.cancelled else "failed"
        return self.save(replace(outcome, then=ending, then_output=output))

    def spent(self) -> Usage:
        total = Usage()
        for line in (self.folder / SPENT).read_bytes().split():
            with suppress(msgspec.DecodeError):  # a kill tore it
                total += msgspec.json.decode(line, type=Usage)
        return total

    def spend(self, model: str, usage: Usage) -> None:
        self._log.write(b"\n" + msgspec.json.encode(usage))
        with open(self._usage_log, "ab", 0) as log:
            log.write(b"\n" + msgspec.json.encode(UsageRecorded(model=model, purpose="batch", usage=usage, seconds=0)))

    def close(self) -> None:
        self._log.close()


class Batch:
    """Tasks to run together. Making one checks every task's settings and model, and starts nothing.

    `options` are those of `Agent`. Their `max_cost` and `max_tokens` hold for the whole batch, across resumes, and
    `task_cost` and `task_tokens` for each task. `branch` leaves each result on a new branch. `then` implies it, and is
    a shell command to run for each such task that succeeded.
    """

    def __init__(
        self,
        tasks: Sequence[Task],
        *,
        task_cost: float | None = None,
        task_tokens: int | None = None,
        branch: bool = False,
        then: str | None = None,
        **options: Any,
    ) -> None:
        self.tasks, self.branch, self._then = tasks, branch or bool(then), then
        self.refusal = ""  # what the provider said, if a bad key stopped the latest run
        self.spent = Usage()
        """What every run so far has used."""
        with Agent(options.pop("cwd", "."), **options) as agent:
            self._caps = agent.settings.max_cost, agent.settings.max_tokens
            self._logs = agent.folders.batch_logs
        own_caps = {"max_cost": task_cost, "max_tokens": task_tokens}
        self._options = options | {key: cap for key, cap in own_caps.items() if cap is not None}
        self._checked: dict[tuple[Path, str], TaskSpec] = {}
        for task in tasks:
            spec = self._spec(task, agent.cwd if task.is_remote else Path(task.repository))
            if self.branch and not task.is_remote and not Path(spec.workspace, ".git").exists():
                raise ConfigError(f"Task {task.id}, line {task.line}: --branch needs a git repository.")

    def run(
        self,
        folder: StrPath,
        *,
        jobs: int = 4,
        retry: bool = False,
        site: Executor | None = None,
        cancel: CancelToken | None = None,
        show: Callable[[TaskOutcome, bool], None] | None = None,
    ) -> list[TaskOutcome]:
        """Return an outcome for each task, in order. `retry` also redoes those that finished without success.

        `show` gets each outcome as it comes, and whether it is from an earlier run. Without it, each distinct
        warning goes to the logger once.
        """
        if not 1 <= jobs <= MAX_JOBS:
            raise ConfigError(f"--jobs must be from 1 to {MAX_JOBS}.")
        executor, show, lock = site or Executor(), show or partial(_log_warnings, warning_once(None)), threading.Lock()
        with closing(ResultsFolder(Path(folder), self._logs)) as results, (cancel or CancelToken()).child() as stop:
            self.spent, self.refusal = results.spent(), ""
            outcomes, waiting = dict[str, TaskOutcome](), SimpleQueue[Task]()

            def finish(outcome: TaskOutcome, earlier: bool) -> None:
                with lock:
                    due = not outcome.then or (retry and outcome.then == "failed")
                    if self._then and due and outcome.succeeded and outcome.branch and not stop.cancelled:
                        outcome = results.follow_up(outcome, self._then, stop)
                    show(outcomes.setdefault(outcome.task.id, outcome), earlier)

            for task in self.tasks:
                earlier = results.outcome(task)
                if earlier and (earlier.succeeded or not (retry or earlier.status == "stopped")):
                    finish(earlier, True)
                else:
                    waiting.put(task)
            total = Ledger(*self._caps)
            total.spent = Claim.of(self.spent, 0)

            def work(ledger: Ledger) -> None:
                with suppress(Empty):
                    while not stop.cancelled:
                        results.keep(result := self._perform(waiting.get_nowait(), executor, ledger, results, stop))
                        if result.key_refused:
                            self.refusal = result.outcome.error
                            stop.cancel()
                        finish(result.outcome, False)
                        if result.outcome.status == "stopped":  # its budget is spent
                            return

            if workers := min(jobs, waiting.qsize()):
                allow_open_files(256 + FILES_PER_JOB * workers)
                run_together([partial(work, ledger) for ledger in executor.ledgers(total, workers)], stop)
            self.spent = results.spent()
        return [outcomes.get(task.id) or TaskOutcome(task, "stopped", error=NOT_STARTED) for task in self.tasks]

    def _spec(self, task: Task, place: Path) -> TaskSpec:
        """The task with its own repository's settings. They are read here, since a cluster's worker has none."""
        if (key := (place, task.model)) not in self._checked:
            options: dict[str, Any] = self._options | ({"model": task.model} if task.model else {})
            try:
                with Agent(place, **options) as agent:
                    model = agent.models.resolve(agent.settings.model).id
                    if agent.settings.max_cost and not agent.models.rates(model):
                        raise ConfigError(f"A cap on cost needs the price of {model}. Set it, or cap tokens.")
                    options |= msgspec.to_builtins(agent.settings) | {"model": model, "cwd": place}
                    untrusted = trust_warning(agent.folders, agent.workspace)
                    self._checked[key] = TaskSpec(task, options, str(agent.workspace), untrusted, self.branch)
            except ConfigError as error:
                raise ConfigError(f"Task {task.id}, line {task.line}: {error}") from None
        spec = self._checked[key]
        return replace(spec, task=task, options=spec.options | ({"until": task.check} if task.check else {}))

    def _perform(
        self, task: Task, executor: Executor, ledger: Ledger, results: ResultsFolder, stop: CancelToken
    ) -> TaskResult:
        """Run one task. Whatever goes wrong becomes its outcome, and harms no other."""
        used = Usage()
        try:
            for item in executor.perform(spec := self._spec(task, results.place(task, stop)), ledger, stop):
                if isinstance(item, TaskResult):
                    return item
                results.spend(spec.options["model"], item)
                used += item
        except Cancelled:
            pass
        except Exception as error:
            if not stop.cancelled:
                return TaskResult(TaskOutcome(task, "error", error=str(error) or repr(error), usage=used))
        return TaskResult(TaskOutcome(task, "stopped", usage=used))


def ray_cluster(address: str) -> AbstractContextManager[Executor]:
    """Connect to a Ray cluster, to give to `Batch.run` as its `site`."""
    if not find_spec("ray"):
        raise ConfigError('--ray needs the `ray` extra. In a clone of Treadle, run: pip install ".[ray]"')
    from treadle.automation.batch.cluster import Cluster

    return closing(Cluster(address))


def _log_warnings(log: Show, outcome: TaskOutcome, earlier: bool) -> None:
    if not earlier:
        for warning in outcome.warnings:
            log(Warned(warning))
