"""Runs a reply's calls, each on its own worker, in the order that the model meant."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Literal

from treadle.kernel.errors import Cancelled, JournalError, ToolError, TreadleError, TurnStopped
from treadle.kernel.events import ToolFinished, ToolStarted
from treadle.kernel.messages import Diff, Image, Status, ToolResult, answer, encodable
from treadle.kernel.recovery import NEVER_STARTED
from treadle.kernel.state import Added, CallBegan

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

    def announcement(self) -> ToolStarted:
        raise NotImplementedError

    def run(self) -> ToolResult:
        raise NotImplementedError

    def begin(self) -> None:
        """Put on the disk that the call is about to take effect, so that recovery never runs it twice."""
        self._check()
        self.turn.engine.record(CallBegan(call_id=self.id), durable=self.lane != "reads")
        self.began = True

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
        self._turn.engine.emit(ToolFinished(result.call_id, result.status, result.output, result.diffs))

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
                self._turn.workers.start(f"tool {call.name}", partial(self._work, call))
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


class WorkerPool:
    """The workers of a turn's calls. Unlike the standard pool, it never makes work wait, or holds up the exit."""

    def __init__(self) -> None:
        self._tasks: deque[tuple[str, Callable[[], object]]] = deque()
        self._idle = 0
        self._dismissed = False
        self._changed = threading.Condition()

    def start(self, name: str, work: Callable[[], object]) -> None:
        """Raises `RuntimeError` if it takes a new worker, and the system has none to give."""
        with self._changed:
            if self._idle <= len(self._tasks):
                threading.Thread(target=self._serve, name=name, daemon=True).start()
            self._tasks.append((name, work))
            self._changed.notify()

    def dismiss(self) -> None:
        """Each worker ends once it is idle. This does not wait."""
        with self._changed:
            self._dismissed = True
            self._changed.notify_all()

    def _serve(self) -> None:
        while task := self._next_task():
            threading.current_thread().name, work = task
            work()

    def _next_task(self) -> tuple[str, Callable[[], object]] | None:
        with self._changed:
            self._idle += 1
            self._changed.wait_for(lambda: self._tasks or self._dismissed)
            self._idle -= 1
            return self._tasks.popleft() if self._tasks else None
