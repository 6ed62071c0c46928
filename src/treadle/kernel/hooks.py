"""The seam through which everything outside the kernel takes part in a turn."""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import TYPE_CHECKING, Protocol

from msgspec import Struct

from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import ProviderError
from treadle.kernel.events import TurnFinished
from treadle.kernel.messages import Arguments, Message
from treadle.kernel.provider import Chunk, Model, Request, ToolSpec
from treadle.kernel.state import State

if TYPE_CHECKING:
    from treadle.kernel.scheduler import ScheduledCall
    from treadle.kernel.step import Step
    from treadle.kernel.turn import Turn


class StepConfig(Struct, frozen=True):
    """The model and tools of one step, read afresh before each."""

    model: Model
    variant: str
    system: Callable[[], str]
    """Called only when an epoch begins."""
    tools: tuple[ToolSpec, ...]
    parallel_tools: bool = True
    effort: str | None = None
    service_tier: str | None = None


class Failure(Struct, frozen=True):
    """A request that failed."""

    request: Request
    error: ProviderError
    attempt: int
    """How many requests have now failed in a row."""
    cancel: CancelToken


class TurnHooks:
    """The moments of a turn at which something can join in. Each does nothing until overridden.

    A hook ends the turn by raising `TurnStopped`, or any other `TreadleError` for a failure.
    """

    def warm_up(self) -> None:
        """Prepare for the first call. It runs in the background, during the first request, and after a `release`."""

    def before_turn(self, turn: Turn) -> None:
        """The turn has begun, and its prompt is not yet in the history."""

    def on_input(self, turn: Turn, message: Message) -> Message:
        """A user's message or a note is about to enter the history. Return it, or what enters in its place."""
        return message

    def before_step(self, turn: Turn) -> None:
        """No call is running, so this is the place to add a note or rewrite the history."""

    def recover(self, failure: Failure) -> bool:
        """Return True once the request is worth building and sending again."""
        return False

    def after_step(self, turn: Turn, step: Step) -> None:
        """The reply has ended, and each of its calls has a result."""

    def before_stop(self, turn: Turn, step: Step) -> str | None:
        """The model is done. Return a note to make it go on."""
        return None

    def after_turn(self, turn: Turn, result: TurnFinished) -> TurnFinished:
        """Runs however the turn ended, so it must be quick after a cancel."""
        return result

    def after_undo(self, before: State) -> None:
        """An undo or a redo has replaced the state."""

    def lasting_workers(self) -> Iterable[threading.Thread]:
        """The workers that go on outside any turn, as a job's does. A host stays until they have ended."""
        return ()

    def release(self) -> None:
        """The thread is going dormant: give back processes and descriptors, to be opened again when next needed."""

    def close(self) -> None:
        """The thread is closing. Hooks close in reverse order."""


class ThreadConfig(Protocol):
    """What the kernel runs a thread with: its hooks, each step's settings, and the pipelines of requests and calls."""

    @property
    def hooks(self) -> Sequence[TurnHooks]: ...

    def step_config(self) -> StepConfig: ...

    def send_request(self, request: Request, cancel: CancelToken) -> Generator[Chunk, None, None]:
        """The reply to a request, whose usage has been recorded by the time it ends."""

    def make_call(self, turn: Turn, id: str, name: str, arguments: Arguments) -> ScheduledCall:
        """The call that a model asked for, or a `ToolError` that says how to fix it."""

    def previewer(self, name: str) -> Callable[[Turn, str, Arguments], None] | None:
        """What checks a call of this tool while its arguments stream, and may raise `ToolError`. Most have none."""
