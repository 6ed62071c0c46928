"""Notices a model that goes round in circles: the same calls, with the same results."""

import re
import time
from collections import deque

from treadle.kernel.errors import TurnStopped
from treadle.kernel.messages import Message, ToolResult
from treadle.kernel.step import Step
from treadle.kernel.turn import Turn
from treadle.runtime.feature import Feature
from treadle.runtime.thread import ThreadContext
from treadle.runtime.tool import Call

REMEMBERED_STEPS = 8
NUDGE_AFTER, STOP_AFTER = 3, 7
"""Steps in a row that only repeated an earlier one."""
PATIENT_WAIT = 10
"""Seconds. Waiting that long for a job is no loop, however often it finds nothing new."""
DURATION = r"\d{1,9}(\.\d{1,9})? ?m?s\b"
NUDGE = (
    "You are repeating the same tool calls and getting the same results. Do something different, or stop and say "
    "what blocks you. If this goes on, the turn will be stopped."
)


class LoopGuard(Feature):
    def __init__(self, thread: ThreadContext) -> None:
        super().__init__(thread)
        self._recent: deque[tuple[list[tuple[str, str]], list[ToolResult]]] = deque(maxlen=REMEMBERED_STEPS)
        self._repeats = 0
        self._step_began = 0.0

    def before_turn(self, turn: Turn) -> None:
        self._recent.clear()

    def on_input(self, turn: Turn, message: Message) -> Message:
        if message.kind == "steer":
            self._recent.clear()
        return message

    def before_step(self, turn: Turn) -> None:
        self._step_began = time.monotonic()

    def after_step(self, turn: Turn, step: Step) -> None:
        watched = any(isinstance(call, Call) and call.effects.held is not None for call in step.calls)
        waited = watched and time.monotonic() - self._step_began >= PATIENT_WAIT
        if waited or not (calls := [(call.name, call.arguments) for call in step.reply.calls]):
            return
        seen = any(calls == made and _gist(got) == _gist(step.results) for made, got in reversed(self._recent))
        self._repeats = self._repeats + 1 if seen else 0
        self._recent.append((calls, step.results))
        if self._repeats == NUDGE_AFTER:
            turn.note(NUDGE)
        elif self._repeats >= STOP_AFTER:
            raise TurnStopped(f"Stopped a loop: the model kept repeating `{calls[0][0]}` with the same result.")


def _gist(results: list[ToolResult]) -> list[object]:
    """The results without their durations. A test run that differs only in those has brought no news."""
    return [(result.status, re.sub(DURATION, "", result.output), result.images) for result in results]
