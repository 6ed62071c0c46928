"""Keeps a turn going until the command in `settings.until` passes."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from treadle.base.tokens import clipped
from treadle.kernel.errors import TurnStopped
from treadle.kernel.events import Change, ToolFinished, ToolStarted, TurnFinished
from treadle.kernel.messages import Status, new_id
from treadle.kernel.state import Slot
from treadle.kernel.step import Step
from treadle.kernel.turn import Turn
from treadle.runtime.feature import Feature
from treadle.runtime.sandbox import ThreadSandbox
from treadle.runtime.thread import ThreadContext
from treadle.runtime.undo.checkpoints import Checkpoints

if TYPE_CHECKING:
    from treadle.workspace.worktree import Worktree

TIMEOUT = 1800
MAX_NAMED_FILES = 10
# Python trusts bytecode whose source has the same size and second, and so could check code that is gone.
ENVIRONMENT = {"TERM": "dumb", "PAGER": "cat", "PYTHONDONTWRITEBYTECODE": "1"}
TESTS = (
    r"(?i:(^|/)(tests?|specs?|__tests__|__snapshots__|testdata|e2e)/|(^|/)tests?[_.-]|[_.-](test|spec)s?\.\w+$"
    r"|(^|/)(conftest\.py|pytest\.ini|tox\.ini|(jest|vitest)\.config\.\w+)$)|[a-z0-9](Test|Spec)s?\.\w+$"
)
OBJECTION = (
    "The task is not done until `{command}` passes, and it {failure} (round {round} of {rounds}). "
    "Fix the cause. Do not weaken the check or its tests.\n\n{output}"
)
REMEDY = "Apply the patch, then install or build again."

GOAL = Slot[tuple[str, int] | None]("goal", tuple[str, int] | None, None)
"""The check of the latest turn and its rounds, for when that goes on after an interruption."""
PASSED = Slot("passed", str, "")


class Until(Feature):
    """A turn's goal. Each run of the check appears to subscribers as a call of a tool named `until`."""

    def __init__(self, thread: ThreadContext, sandbox: ThreadSandbox, checkpoints: Checkpoints) -> None:
        super().__init__(thread)
        self._sandbox, self._checkpoints = sandbox, checkpoints
        self._inherited: tuple[str, int] | None = None
        self._failures = 0
        self.copy: Worktree | None = None
        """The copy that the thread works in, if any."""

    @property
    def goal(self) -> tuple[str | None, int]:
        """The command that must pass, and the most rounds: the settings', or else those of the interrupted turn."""
        settings = self.thread.settings
        return self._inherited if self._inherited and not settings.until else (settings.until, settings.until_rounds)

    @property
    def exhausted(self) -> bool:
        """Whether the last turn used all its rounds, and failed each."""
        return self._failures >= self.goal[1]

    def before_turn(self, turn: Turn) -> None:
        self._failures = 0
        self._inherited = self.thread.get(GOAL) if turn.continues else None
        if turn.kind == "chat":
            command, rounds = self.goal
            self.thread.set(GOAL, (command, rounds) if command else None)

    def before_stop(self, turn: Turn, step: Step) -> str | None:
        command, rounds = self.goal
        if not command or step.end.stop == "refusal":
            return None
        failure, output = self._check(turn, command)
        if not failure and self.copy and (warning := self.copy.left_behind_warning()):
            self.thread.warn(warning)
            self.copy.reset(self.copy.left_behind())
            if self._check(turn, command)[0]:
                self._failures = rounds
                raise TurnStopped(f"{warning} `{command}` passed with them, and fails without. {REMEDY}")
        if not failure:
            self.thread.set(PASSED, command)
            return None
        self._failures += 1
        if self.exhausted:
            tail = "\n".join(output.splitlines()[-5:])[-1000:]
            raise TurnStopped(f"`{command}` {failure} in round {rounds} of {rounds}.\n{tail}".strip())
        return OBJECTION.format(command=command, failure=failure, round=self._failures, rounds=rounds, output=output)

    def after_turn(self, turn: Turn, result: TurnFinished) -> TurnFinished:
        if warning := tests_warning(changed_tests(result.changes, self.goal[0])):
            self.thread.warn(warning)
        return result

    def _check(self, turn: Turn, command: str) -> tuple[str, str]:
        """How the command failed, if it did, and what it printed."""
        thread, id = self.thread, f"until_{new_id()}"
        status: Status = "cancelled"
        failure = output = ""
        turn.engine.show("running_tools")
        thread.emit(ToolStarted(id, "until", {"command": command}, "execute", command))
        try:
            with self.copy.checking() if self.copy else self._checkpoints.recording("The check", sandboxed=True):
                done = self._sandbox.open().run(command, turn.cancel, TIMEOUT, env=ENVIRONMENT)
            text = thread.redact(done.text).strip()  # before the cut, which could leave half a secret
            output = clipped(text, text, len(text), thread.output_limit)
            if done.code != 0:
                failure = f"timed out after {TIMEOUT} s" if done.code is None else f"failed with exit code {done.code}"
            status = "error" if failure else "success"
            return failure, output
        finally:
            thread.emit(ToolFinished(id, status, f"It {failure}.\n{output}".strip() if failure else output))


def changed_tests(changes: Iterable[Change], command: str | None) -> list[str]:
    """The changed files that look like tests, and the check's own script. Without a check, none matter."""
    if not command:
        return []
    scripts = re.findall(r"(?:^|[;&|]\s*)(?:(?:\w*sh|python[\d.]*|node|ruby|perl)\s+)?(?:\./)?([\w./-]+)", command)
    paths = (change.path for change in changes if "__pycache__" not in change.path)
    return [path for path in paths if re.search(TESTS, path) or any(f"/{path}".endswith(f"/{s}") for s in scripts)]


def tests_warning(tests: Sequence[str]) -> str:
    more = f" and {len(tests) - MAX_NAMED_FILES} more" if len(tests) > MAX_NAMED_FILES else ""
    return f"The agent changed tests, so review them: {', '.join(tests[:MAX_NAMED_FILES])}{more}" if tests else ""
