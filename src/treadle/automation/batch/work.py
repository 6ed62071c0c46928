"""One task, from a fresh copy to its patch. The same code runs here and on a cluster's workers."""

import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from treadle.api.agent import Agent
from treadle.automation.attempts import Attempt, Goal
from treadle.automation.batch.tasks import Task
from treadle.base.config.folders import Folders
from treadle.base.ledger import Ledger
from treadle.base.scratch import Scratch
from treadle.kernel.cancel import CancelToken
from treadle.kernel.events import Change, Denial, Event, SubAgentEvent, TurnFinished, UsageUpdated
from treadle.kernel.messages import Usage
from treadle.limits.until import Until, changed_tests, tests_warning
from treadle.models.cooldown import Cooldown
from treadle.runtime.budget import Budget

Status = Literal["passed", "done", "failed", "denied", "limit", "error", "stopped"]
"""`done` had no check. `stopped` is unfinished: the batch was cancelled, or its budget ran out."""


class TaskOutcome(Struct, frozen=True):
    task: Task
    status: Status
    answer: str = ""
    error: str = ""
    usage: Usage = Usage()
    seconds: float = 0
    changes: tuple[Change, ...] = ()
    changed_tests: tuple[str, ...] = ()
    denied: tuple[Denial, ...] = ()
    version: int = 1

    @property
    def succeeded(self) -> bool:
        return self.status in ("passed", "done")

    @property
    def warning(self) -> str:
        """What a reviewer should know, if anything."""
        return tests_warning(self.changed_tests)


class TaskResult(Struct, frozen=True):
    outcome: TaskOutcome
    files: dict[str, bytes] = {}
    """The patch and the journals, by their paths in the task's folder."""


class TaskSpec(Struct, frozen=True):
    """A task, with the options of the `Agent` that does it."""

    task: Task
    options: dict[str, Any]


def perform(
    order: TaskSpec, cwd: Path, ledger: Ledger, cooldown: Cooldown, cancel: CancelToken
) -> Iterator[Usage | TaskResult]:
    """Yield what each request used, and last the product. `cwd` is where this machine has the task's repository."""
    began, task = time.monotonic(), order.task
    with (
        Scratch(Folders.find(order.options.get("home"))) as scratch,
        # The journal goes to the batch's folder, and not among the user's own threads.
        Agent(cwd, face="batch", threads_home=scratch.private, cooldown=cooldown, **order.options) as agent,
    ):
        with closing(Attempt(agent, cancel)) as attempt:
            attempt.thread.feature(Budget).join(ledger)
            for event in attempt.stream(Goal(task.prompt, cancel=cancel)):
                if usage := _usage(event):
                    yield usage
            assert isinstance(event, TurnFinished)
            files = {"changes.patch": attempt.copy.patch() if event.changes else b""}
            status = _status(event, attempt, ledger)
        journal = agent.threads.new_path(attempt.thread.id)
        files["journal.jsonl"] = journal.read_bytes()
        files |= {f"agents/{path.name}": path.read_bytes() for path in journal.parent.glob("agents/*.jsonl")}
    tests = tuple(changed_tests(event.changes, agent.settings.until))
    seconds = round(time.monotonic() - began, 3)
    outcome = TaskOutcome(
        task, status, event.text, event.error, event.usage, seconds, event.changes, tests, event.denied
    )
    yield TaskResult(outcome, files)


def _usage(event: Event) -> Usage | None:
    if isinstance(event, SubAgentEvent):
        return _usage(event.event)
    return event.usage if isinstance(event, UsageUpdated) else None


def _status(result: TurnFinished, attempt: Attempt, ledger: Ledger) -> Status:
    checked = bool(attempt.thread.settings.until)
    if result.stop == "end_turn":
        return "passed" if checked else "denied" if result.denied else "done"
    if result.stop == "error":
        return "error"
    if checked and attempt.thread.feature(Until).exhausted:
        return "failed"
    return "stopped" if result.stop == "cancelled" or (result.stop == "limit" and ledger.stopped) else "limit"
