"""Runs a reply's calls, each on its own worker, in the order that the model meant, and gives each one result."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Literal

import msgspec

from treadle.kernel.errors import Cancelled, JournalError, ToolError, TreadleError, TurnStopped
from treadle.kernel.events import ToolFinished, ToolStarted
from treadle.kernel.history import unanswered
from treadle.kernel.messages import Diff, Image, Status, ToolResult, answer, encodable
from treadle.kernel.state import NEVER_STARTED, OUTCOME_UNKNOWN, Added, CallBegan

if TYPE_CHECKING:
    from treadle.kernel.turn import Turn

CANCEL_GRACE = 0.8
"""Seconds that a cancelled call has to clean up. A tool that ignores its token is then left behind."""
MAX_CALLS_AT_ONCE = 16
NO_WORKER = "A call could not be started: the system is out of memory, or at its limit on processes."
INTERRUPTED = "Cancelled by the user while it was running. It may have had part of its effect."

Lane = Literal["reads", "parallel", "alone"]


class ScheduledCall:
    """A call as the kernel knows it. A subclass says what it is, and runs it."""

    def __init__(self, turn: Turn, id: str, name: str, lane: Lane) -> None:
        self.turn, self.cancel = turn, turn.cancel
        self.id, self.name, self.lane = id, name, lane
        self.began = self.finished = False
        self.under_way = False
        """Whether it has done something that starting it again would repeat."""

    def announcement(self) -> ToolStarted:
        raise NotImplementedError

    def run(self) -> ToolResult:
        raise NotImplementedError

    def begin(self) -> None:
        """Put on the disk that the call is about to take effect, so that recovery never runs it twice."""
        self._check()
        self.turn.engine.prompts.enforce_denial(self.id)
        self.turn.engine.record(CallBegan(call_id=self.id), durable=self.lane != "reads")
        self.began = self.under_way = True

    def result(
        self, output: str, status: Status = "success", *, images: Sequence[Image] = (), diffs: Sequence[Diff] = ()
    ) -> ToolResult:
        return ToolResult(self.id, status, encodable(output), tuple(images), tuple(diffs), ran=self.began)

    def result_of(self, work: Callable[[], ToolResult]) -> ToolResult:
        """What `work` returns, or its failure as a result. This never raises."""
        try:
            self._check()
            return work()
        except Cancelled:
            return self.cancelled()
        except ToolError as error:
            return self.result(str(error), error.status)
        except (JournalError, TurnStopped) as error:
            self.turn.failure = error
            return self.result(str(error), "error")
        except BaseException as error:  # even a tool's `sys.exit` must leave its call with a result
            return self.result(f"{type(error).__name__}: {error}", "error")

    def cancelled(self) -> ToolResult:
        return self.result(INTERRUPTED if self.began else NEVER_STARTED, "cancelled")

    def _check(self) -> None:
        if self.cancel.cancelled or self.turn.failure:
            raise Cancelled


class Scheduler:
    """The order of one reply's calls.

    Read-only calls run together. One that may write waits for those before it, and holds back those after.
    """

    def __init__(self, turn: Turn, *, parallel: bool) -> None:
        self._turn = turn
        self._parallel = parallel
        self._waiting: list[ScheduledCall] = []
        self._running: list[ScheduledCall] = []
        self._results: dict[str, ToolResult] = {}
        self._changed = threading.Condition()

    @property
    def idle(self) -> bool:
        return not (self._waiting or self._running)

    def add(self, call: ScheduledCall) -> None:
        with self._changed:
            self._waiting.append(call)
            self._start_next()

    def settle(self, result: ToolResult) -> None:
        """Give a call its one result. The lock is not held, since a cancel must not wait for a disk or a listener."""
        self._results[result.call_id] = result
        try:
            self._turn.engine.record(Added(message=answer(result)))
        except JournalError as error:
            self._turn.failure = error
        self._turn.engine.emit(ToolFinished.of(result))

    def results(self) -> dict[str, ToolResult]:
        """Wait until every call has a result."""
        cancel = self._turn.cancel
        with cancel.holding(self._changed):
            self._changed.wait_for(lambda: not self._running or cancel.cancelled)
            self._changed.wait_for(lambda: not self._running, CANCEL_GRACE)
            abandoned = [*self._running, *self._waiting]
        for call in abandoned:
            self._finish(call, call.cancelled())
        with self._changed:  # for one that ended by itself at the last moment, and is being recorded
            self._changed.wait_for(lambda: self.idle, CANCEL_GRACE)
        if self._turn.failure:
            raise self._turn.failure
        return self._results

    def _start_next(self) -> None:
        while self._waiting and not self._turn.cancel.cancelled and self._may_start(self._waiting[0]):
            call = self._waiting[0]
            try:
                threading.Thread(target=self._work, args=(call,), name=f"tool {call.name}", daemon=True).start()
            except RuntimeError:
                if not self._running:  # else it is tried again when one of those ends
                    self._turn.failure = TreadleError(NO_WORKER)
                return
            self._running.append(self._waiting.pop(0))

    def _may_start(self, call: ScheduledCall) -> bool:
        if not self._running:
            return True
        # Parallel writers share time only with each other, so that a read never races a write.
        shares = all(other.lane == call.lane != "alone" for other in self._running)
        return self._parallel and shares and len(self._running) < MAX_CALLS_AT_ONCE

    def _work(self, call: ScheduledCall) -> None:
        self._finish(call, call.result_of(call.run))

    def _finish(self, call: ScheduledCall, result: ToolResult) -> None:
        with self._changed:
            if call.finished:
                return
            call.finished, self._results[call.id] = True, result
        self.settle(result)
        with self._changed:
            (self._running if call in self._running else self._waiting).remove(call)
            self._start_next()
            self._changed.notify_all()


def finish_inherited_step(turn: Turn, *, parallel: bool) -> None:
    """Run the calls that the last writer left at a prompt, and those behind them, once the prompts are answered."""
    engine, scheduler, calls = turn.engine, Scheduler(turn, parallel=parallel), []
    state = engine.state
    for wanted in unanswered(state.messages):
        try:
            if wanted.id in state.running - state.suspended:
                raise ToolError(OUTCOME_UNKNOWN)
            call = engine.config.make_call(turn, wanted.id, wanted.name, msgspec.json.decode(wanted.arguments))
        except ToolError as error:
            scheduler.settle(ToolResult(wanted.id, "error", engine.redact(str(error)), ran=wanted.id in state.running))
        else:
            call.began = call.id in state.running
            engine.emit(call.announcement())
            calls.append(call)
    engine.show("running_tools")
    with suppress(Cancelled):  # the scheduler then gives each call its result
        engine.prompts.await_inherited(turn.cancel)
    for call in calls:
        scheduler.add(call)
    scheduler.results()
