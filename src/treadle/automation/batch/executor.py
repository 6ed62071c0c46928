"""Performs one task, from a fresh copy to its patch. The same code runs here and on a cluster's workers."""

import time
from collections.abc import Iterator
from contextlib import closing
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from treadle.api.agent import Agent
from treadle.automation.attempts import Attempt
from treadle.automation.batch.tasks import Task
from treadle.base.config.folders import Folders
from treadle.base.scratch import Scratch
from treadle.kernel.cancel import CancelToken
from treadle.kernel.events import Change, Denial, TurnFinished, UsageUpdated, Warned, unwrapped
from treadle.kernel.messages import Usage
from treadle.limits.until import Until, changed_tests, tests_warning
from treadle.models.registry import Cooldown
from treadle.policy.trust import trust_warning
from treadle.runtime.budget import Ledger

Status = Literal["passed", "done", "failed", "denied", "limit", "error", "stopped"]
"""How a task ended. `done` had no check. `stopped` is unfinished: by a cancel, or for lack of budget."""


class TaskOutcome(Struct, frozen=True):
    """How a task ended, as its `result.json` holds it."""

    task: Task
    status: Status
    answer: str = ""
    error: str = ""
    usage: Usage = Usage()
    seconds: float = 0
    changes: tuple[Change, ...] = ()
    changed_tests: tuple[str, ...] = ()
    denied: tuple[Denial, ...] = ()
    warnings: tuple[str, ...] = ()
    commits: tuple[str, ...] = ()
    """Their messages."""
    version: int = 1

    @property
    def succeeded(self) -> bool:
        return self.status in ("passed", "done")

    @property
    def tests_warning(self) -> str:
        return tests_warning(self.changed_tests)


class TaskResult(Struct, frozen=True):
    """A task's outcome, with its patch and journals by their paths in the task's folder."""

    outcome: TaskOutcome
    files: dict[str, bytes] = {}


class TaskSpec(Struct, frozen=True):
    """A task, with the options of the `Agent` that does it."""

    task: Task
    options: dict[str, Any]
    workspace: str
    trust_warning: str
    """What to say of the repository's untrusted settings. A cluster's worker cannot know what the user trusts."""


class Executor:
    """Runs tasks on workers of this process. `Cluster` runs them elsewhere."""

    def __init__(self, cooldown: Cooldown | None = None) -> None:
        self._cooldown = cooldown or Cooldown()

    def ledgers(self, total: Ledger, count: int) -> list[Ledger]:
        """The budget of each of `count` workers. Here, all draw on the same one."""
        return [total] * count

    def perform(self, spec: TaskSpec, ledger: Ledger, cancel: CancelToken) -> Iterator[Usage | TaskResult]:
        """Yield what each request used, and last the result."""
        began, warnings = time.monotonic(), [spec.trust_warning]
        options = {"cwd": spec.task.repository, "face": "batch", "cooldown": self._cooldown, **spec.options}
        with (
            Scratch(Folders.find(spec.options.get("home"))) as scratch,
            # The journal goes to the batch's folder, and not among the user's own threads.
            Agent(threads_home=scratch.private, **options) as agent,
            closing(Attempt(agent, cancel, ledger)) as attempt,
        ):
            trust_here = trust_warning(agent.folders, agent.workspace)
            for event in map(unwrapped, attempt.stream(lambda thread: thread.send(spec.task.prompt))):
                if isinstance(event, UsageUpdated):
                    yield event.usage
                elif isinstance(event, Warned) and event.message != trust_here:
                    # The copy is soon gone, and its path would make the same warning differ for every task.
                    warnings.append(event.message.replace(str(attempt.copy.root), spec.workspace))
            assert isinstance(event, TurnFinished)
            journal = agent.threads.new_path(attempt.thread.id)
            files = {f"agents/{path.name}": path.read_bytes() for path in journal.parent.glob("agents/*.jsonl")}
            files |= {"changes.patch": attempt.copy.patch(), "journal.jsonl": journal.read_bytes()}
            if commits := tuple(attempt.copy.commits()):
                files["commits.bundle"] = attempt.copy.bundle()
            status = _status(event, attempt, ledger)
        tests = tuple(changed_tests(event.changes, agent.settings.until))
        seconds, said = round(time.monotonic() - began, 3), tuple(dict.fromkeys(filter(None, warnings)))
        outcome = TaskOutcome(spec.task, status, event.text, event.error, event.usage, seconds, event.changes, tests)
        yield TaskResult(replace(outcome, denied=event.denied, warnings=said, commits=commits), files)


def _status(result: TurnFinished, attempt: Attempt, ledger: Ledger) -> Status:
    checked = bool(attempt.thread.settings.until)
    if result.stop == "end_turn":
        return "passed" if checked else "denied" if result.denied else "done"
    if result.stop == "error":
        return "error"
    if checked and attempt.thread.feature(Until).exhausted:
        return "failed"
    return "stopped" if result.stop == "cancelled" or (result.stop == "limit" and ledger.stopped) else "limit"
