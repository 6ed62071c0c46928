"""Keeps a turn going until the command in `settings.until` passes."""

import re
from collections.abc import Iterable, Sequence

from treadle.kernel.errors import TurnStopped
from treadle.kernel.events import Change, ToolFinished, ToolStarted, TurnFinished
from treadle.kernel.messages import Status, new_id
from treadle.kernel.step import Step
from treadle.kernel.turn import Turn
from treadle.runtime.confinement import Sandbox
from treadle.runtime.thread import Feature, ThreadContext
from treadle.runtime.undo.checkpoints import Checkpoints

TIMEOUT = 1800
MOST_NAMED = 10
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


class Until(Feature):
    """Each run of the check appears to subscribers as a call of a tool named `until`."""

    def __init__(self, scope: ThreadContext) -> None:
        super().__init__(scope)
        self._failures = 0

    @property
    def exhausted(self) -> bool:
        """Whether the last turn used all its rounds, and failed each."""
        return self._failures >= self.scope.settings.until_rounds

    def before_turn(self, turn: Turn) -> None:
        self._failures = 0

    def before_stop(self, turn: Turn, step: Step) -> str | None:
        command, rounds = self.scope.settings.until, self.scope.settings.until_rounds
        if not command or step.end.stop == "refusal":
            return None
        failure, output = self._check(turn, command)
        if not failure:
            turn.engine.remember("passed", self.scope.redact(command))
            return None
        self._failures += 1
        if self.exhausted:
            last_words = "\n".join(output.splitlines()[-5:])[-1000:]
            raise TurnStopped(f"`{command}` {failure} in round {rounds} of {rounds}.\n{last_words}".strip())
        return OBJECTION.format(command=command, failure=failure, round=self._failures, rounds=rounds, output=output)

    def after_turn(self, turn: Turn, result: TurnFinished) -> TurnFinished:
        if warning := tests_warning(changed_tests(result.changes, self.scope.settings.until)):
            self.scope.warn(warning)
        return result

    def _check(self, turn: Turn, command: str) -> tuple[str, str]:
        """How the command failed, if it did, and what it printed."""
        scope, id, shown = self.scope, f"until_{new_id()}", self.scope.redact(command)
        status: Status = "cancelled"
        failure = output = ""
        turn.engine.show("running_tools")
        scope.emit(ToolStarted(id, "until", {"command": shown}, "execute", shown))
        try:
            with scope.feature(Checkpoints).recording("The check"):
                done = scope.feature(Sandbox).run(command, turn.cancel, TIMEOUT, env=ENVIRONMENT)
            output = _clipped(scope.redact(done.text).strip(), scope.output_limit)
            if done.code != 0:
                failure = f"timed out after {TIMEOUT} s" if done.code is None else f"failed with exit code {done.code}"
            status = "error" if failure else "success"
            return failure, output
        finally:
            scope.emit(ToolFinished(id, status, f"It {failure}.\n{output}".strip() if failure else output))


def changed_tests(changes: Iterable[Change], command: str | None) -> list[str]:
    """The changed files that look like tests, and the check's own script. Without a check, none matter."""
    if not command:
        return []
    scripts = re.findall(r"(?:^|[;&|]\s*)(?:(?:\w*sh|python[\d.]*|node|ruby|perl)\s+)?(?:\./)?([\w./-]+)", command)
    paths = (change.path for change in changes if "__pycache__" not in change.path)
    return [path for path in paths if re.search(TESTS, path) or any(f"/{path}".endswith(f"/{s}") for s in scripts)]


def tests_warning(tests: Sequence[str]) -> str:
    more = f" and {len(tests) - MOST_NAMED} more" if len(tests) > MOST_NAMED else ""
    return f"The agent changed tests, so review them: {', '.join(tests[:MOST_NAMED])}{more}" if tests else ""


def _clipped(text: str, limit: int) -> str:
    """Mostly the end, where test runners put their summary."""
    head, tail = limit // 4, limit * 3 // 4
    return text if len(text) <= limit else f"{text[:head]}\n[{len(text) - limit:,} characters left out]\n{text[-tail:]}"
