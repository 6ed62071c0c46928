"""Holds a turn's answer to the type or JSON Schema that was asked for."""

from __future__ import annotations

from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import TurnStopped
from treadle.kernel.events import TurnFinished
from treadle.kernel.hooks import Failure
from treadle.kernel.messages import note
from treadle.kernel.provider import Request
from treadle.kernel.step import Step
from treadle.kernel.turn import Turn
from treadle.runtime.thread import Feature, ThreadContext

if TYPE_CHECKING:
    from treadle.limits.shape import Shape

MOST_RETRIES = 3


class StructuredOutput(Feature):
    """The schema is first given in words, because many servers that enforce one then allow no tool calls."""

    def __init__(self, scope: ThreadContext) -> None:
        super().__init__(scope)
        self._shape: Shape | None = None
        self._value: object = None
        self._misses = 0
        self._enforceable = True

    def before_turn(self, turn: Turn) -> None:
        self._shape, self._value, self._misses, self._enforceable = turn.output, None, 0, True
        if self._shape:
            turn.offer(note(f"When the work is done, your final answer must be {self._demand(self._shape)}"))

    def before_request(self, request: Request, cancel: CancelToken) -> Request:
        if self._shape and self._misses and self._enforceable and request.purpose == "step":
            return replace(request, output_schema=self._shape.schema)
        return request

    def recover(self, failure: Failure) -> bool:
        """Each provider enforces only some schemas."""
        if not (self._misses and self._enforceable and failure.error.fault == "rejected"):
            return False
        self._enforceable = False
        return True

    def before_stop(self, turn: Turn, step: Step) -> str | None:
        if not self._shape or step.end.stop != "end_turn":
            return None
        try:
            self._value = self._shape.read(step.reply.text)
        except ValueError as problem:
            self._misses += 1
            if self._misses > MOST_RETRIES:
                raise TurnStopped(
                    f"The answer did not fit the schema in {self._misses} tries: {problem}", "error"
                ) from None
            return f"Your answer is not valid: {problem}\nAnswer again with {self._demand(self._shape)}"
        return None

    def after_turn(self, turn: Turn, result: TurnFinished) -> TurnFinished:
        return replace(result, value=self._value) if self._shape and result.stop == "end_turn" else result

    @staticmethod
    def _demand(shape: Shape) -> str:
        return (
            f"only JSON, with no other text, that fits this JSON Schema:\n{msgspec.json.encode(shape.schema).decode()}"
        )
