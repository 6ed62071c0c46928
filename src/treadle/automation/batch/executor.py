"""Performs one task, from a fresh copy to its patch. The same code runs here and on a cluster's workers."""

import re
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
from treadle.kernel.errors import TreadleError
from treadle.kernel.events import Change, Denial, TurnFinished, UsageUpdated, Warned, unwrapped
from treadle.kernel.hooks import Failure
from treadle.kernel.messages import Usage
from treadle.limits.until import ENVIRONMENT, TIMEOUT, Until, changed_tests, tests_warning
from treadle.models.registry import Cooldown
from treadle.policy.trust import trust_warning
from treadle.runtime.budget import Ledger
from treadle.runtime.feature import Feature
from treadle.runtime.sandbox import ThreadSandbox

Status = Literal["passed", "done", "unchanged", "failed", "denied", "limit", "error", "stopped"]
"""How a task ended. `done` had no check. `stopped` is unfinished: by a cancel, a bad key or the budget."""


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
    branch: str = ""
    then: Literal["", "started", "succeeded", "failed", "withheld"] = ""
    """How far the user's command for this task has come."""
    then_output: str = ""
    uncommitted: str = ""
    """A list of the files in which the branch has the user's uncommitted work."""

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
    key_refused: bool = False


class TaskSpec(Struct, frozen=True):
    """A task, with the options of the `Agent` that does it."""

    task: Task
    options: dict[str, Any]
    workspace: str
    trust_warning: str
    """What to say of the repository's untrusted settings. A cluster's worker cannot know what the user trusts."""
    branch: bool = False


class KeyWatch(Feature):
    """Notes that the provider refused the key, which is no fault of the task."""

    refused = False

    def recover(self, failure: Failure) -> bool:
        if failure.request.purpose != "title":
            self.refused = failure.error.fault == "auth"
        return False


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
        options = {"face": "batch", "cooldown": self._cooldown, **spec.options}
        options["features"] = [*options.get("features", ()), KeyWatch]
        with (
            Scratch(Folders.find(spec.options.get("home"))) as scratch,
            # The journal goes to the batch's folder, and not among the user's own threads.
            Agent(threads_home=scratch.private, **options) as agent,
            closing(Attempt(agent, cancel, ledger)) as attempt,
        ):
            trust_here = trust_warning(agent.folders, agent.workspace)
            prepared = _set_up(attempt, spec.task.setup, agent, cancel) if spec.task.setup else b""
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
            refused = event.stop == "error" and attempt.thread.feature(KeyWatch).refused
            changed = bool(commits) or files["changes.patch"] != prepared
            status = "stopped" if refused else _status(event, attempt, ledger, changed=changed)
            outcome = TaskOutcome(spec.task, status, event.text, event.error, event.usage, changes=event.changes)
            outcome = replace(outcome, denied=event.denied, warnings=tuple(warnings), commits=commits)
            if spec.branch and changed and status != "stopped":
                outcome = _on_branch(outcome, attempt)
        tests = tuple(changed_tests(event.changes, agent.settings.until))
        said = tuple(dict.fromkeys(filter(None, outcome.warnings)))
        outcome = replace(outcome, seconds=round(time.monotonic() - began, 3), changed_tests=tests, warnings=said)
        yield TaskResult(outcome, files, refused)


def _on_branch(outcome: TaskOutcome, attempt: Attempt) -> TaskOutcome:
    # With the thread's id, it is new here and on any remote, even if the task is done again.
    branch = "-".join(["treadle", *re.findall(r"\w+", outcome.task.id[:40]), attempt.thread.id])
    try:
        lacking, mixed = attempt.copy.commit(branch, outcome.task.title), attempt.copy.mixed_files(branch)
    except TreadleError as error:  # the patch is still worth keeping
        return replace(outcome, status="error", error=f"It has no branch. {error}")
    warnings = *outcome.warnings, lacking, mixed and f"The branch also has your uncommitted work in {mixed}."
    return replace(outcome, branch=branch, uncommitted=mixed, warnings=warnings)


def _set_up(attempt: Attempt, command: str, agent: Agent, cancel: CancelToken) -> bytes:
    """Run a set-up command as a check is run. Returns the patch of what it did to the project's own files."""
    with attempt.copy.checking():
        done = attempt.thread.feature(ThreadSandbox).open().run(command, cancel, TIMEOUT, env=ENVIRONMENT)
    cancel.check()
    if done.code != 0:
        ending = "timed out" if done.code is None else f"failed with exit code {done.code}"
        raise TreadleError(f"The set-up command {ending}.\n{agent.redact(done.text).strip()[-2000:]}")
    return attempt.copy.patch()


def _status(result: TurnFinished, attempt: Attempt, ledger: Ledger, *, changed: bool) -> Status:
    checked = bool(attempt.thread.settings.until)
    if result.stop == "end_turn":
        if checked:
            return "passed" if changed else "unchanged"
        return "denied" if result.denied else "done"
    if result.stop == "error":
        return "error"
    if checked and attempt.thread.feature(Until).exhausted:
        return "failed"
    return "stopped" if result.stop == "cancelled" or (result.stop == "limit" and ledger.stopped) else "limit"
