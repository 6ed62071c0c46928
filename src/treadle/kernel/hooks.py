"""The seam through which everything outside the kernel takes part in a turn."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol

from msgspec import Struct

from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import ProviderError
from treadle.kernel.events import TurnFinished
from treadle.kernel.messages import Message, ToolResult
from treadle.kernel.provider import Model, Request, ToolSpec
from treadle.kernel.tool import Arguments, Call, Tool

if TYPE_CHECKING:
    from treadle.kernel.step import Step
    from treadle.kernel.turn import Turn

Proceed = Callable[[Call], ToolResult]


class StepConfig(Struct, frozen=True):
    """The model and tools of one step, read afresh before each."""

    model: Model
    variant: str
    system: Callable[[], str]
    """Called only when an epoch begins."""
    tools: tuple[ToolSpec, ...]
    resolve: Callable[[str, Arguments], tuple[Tool, Arguments]]
    """The tool and arguments that a call really means, or a `ToolError`."""
    parallel_tools: bool = True
    effort: str | None = None
    service_tier: str | None = None


class Failure(Struct, frozen=True):
    request: Request
    error: ProviderError
    attempt: int
    """How many requests have now failed in a row."""
    cancel: CancelToken


class TurnHooks:
    """Each method does nothing until overridden. Hooks are called in the order of `ThreadConfig.hooks`.

    A hook ends the turn by raising `TurnStopped`, or any other `TreadleError` for a failure.
    """

    def warm_up(self) -> None:
        """Prepare for the first call. It runs once, on a background worker, while the first request is in flight."""

    def before_turn(self, turn: Turn) -> None:
        """The turn has begun, and its prompt is not yet in the history."""

    def on_input(self, turn: Turn, message: Message) -> Message:
        """A user's message or a note is about to enter the history. Return it, or what enters in its place."""
        return message

    def before_step(self, turn: Turn) -> None:
        """No call is running, so this is the place to add a note or rewrite the history."""

    def before_request(self, request: Request, cancel: CancelToken) -> Request:
        """Sees every request, those on the side too."""
        return request

    def recover(self, failure: Failure) -> bool:
        """Return True once the request is worth building and sending again."""
        return False

    def around_call(self, call: Call, proceed: Proceed) -> ToolResult:
        """Wraps a call, on its own worker. The first hook is the outermost, and `proceed` never raises."""
        return proceed(call)

    def after_step(self, turn: Turn, step: Step) -> None:
        """The reply has ended, and each of its calls has a result."""

    def before_stop(self, turn: Turn, step: Step) -> str | None:
        """The model is done. Return a note to make it go on."""
        return None

    def after_turn(self, turn: Turn, result: TurnFinished) -> TurnFinished:
        """Runs however the turn ended, so it must be quick after a cancel."""
        return result

    def close(self) -> None:
        """The thread is closing. Hooks close in reverse order."""


class ThreadConfig(Protocol):
    """Everything that a thread is fitted with."""

    @property
    def hooks(self) -> Sequence[TurnHooks]: ...

    def setup(self) -> StepConfig: ...
