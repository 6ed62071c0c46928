"""Runs a reply's calls, each on its own worker, in the order that the model meant."""

from __future__ import annotations

import threading
from functools import partial
from typing import TYPE_CHECKING

from treadle.kernel.errors import Cancelled, JournalError, ToolError, TreadleError, TurnStopped
from treadle.kernel.events import ToolFinished
from treadle.kernel.messages import ToolResult, answer
from treadle.kernel.recovery import NEVER_STARTED
from treadle.kernel.state import Added, CallBegan
from treadle.kernel.tool import Call

if TYPE_CHECKING:
    from treadle.kernel.turn import Turn

CANCEL_GRACE = 0.8
"""Seconds that a cancelled call has to clean up. A tool that ignores its token is then left behind."""
MOST_AT_ONCE = 16
NO_WORKER = "A call could not be started: the system is out of memory, or at its limit on processes."
INTERRUPTED = "Cancelled by the user while it was running. It may have had part of its effect."


class Scheduler:
    """Read-only calls run together. One that may write waits for those before it, and holds back those after."""

    def __init__(self, turn: Turn, *, parallel: bool) -> None:
        self._turn = turn
        self._parallel = parallel
        self._waiting: list[Call] = []
        self._running: list[Call] = []
        self._results: dict[str, ToolResult] = {}
        self._fatal: TreadleError | None = None
        self._changed = threading.Condition()

    @property
    def idle(self) -> bool:
        return not (self._waiting or self._running)

    def add(self, call: Call) -> None:
        with self._changed:
            self._waiting.append(call)
            self._start_next()

    def settle(self, result: ToolResult) -> None:
        """Give a call its one result. The lock is not held, since a cancel must not wait for a disk or a listener."""
        self._results[result.call_id] = result
        try:
            self._turn.engine.record(Added(message=answer(result)))
        except JournalError as error:
            self._fatal = error
        self._turn.engine.emit(ToolFinished(result.call_id, result.status, result.output, result.diffs))

    def results(self) -> dict[str, ToolResult]:
        """Wait until every call has a result."""
        cancel = self._turn.cancel
        with cancel.on_cancel(self._wake), self._changed:
            self._changed.wait_for(lambda: not self._running or cancel.cancelled)
            self._changed.wait_for(lambda: not self._running, CANCEL_GRACE)
            abandoned = [*self._running, *self._waiting]
        for call in abandoned:
            self._finish(call, _cancelled(call))
        with self._changed:  # for one that ended by itself at the last moment, and is being recorded
            self._changed.wait_for(lambda: self.idle, CANCEL_GRACE)
        if self._fatal:
            raise self._fatal
        return self._results

    def _start_next(self) -> None:
        while self._waiting and not self._turn.cancel.cancelled and self._may_start(self._waiting[0]):
            call = self._waiting[0]
            try:
                self._turn.crew.start(f"tool {call.tool.name}", partial(self._work, call))
            except RuntimeError:
                if not self._running:  # else it is tried again when one of those ends
                    self._fatal = TreadleError(NO_WORKER)
                return
            self._running.append(self._waiting.pop(0))

    def _may_start(self, call: Call) -> bool:
        if not self._running:
            return True
        # Parallel writers share time only with each other, so that a read never races a write.
        shares = all(_lane(other) == _lane(call) != "alone" for other in self._running)
        return self._parallel and shares and len(self._running) < MOST_AT_ONCE

    def _work(self, call: Call) -> None:
        self._finish(call, self._stage(0, call))

    def _stage(self, depth: int, call: Call) -> ToolResult:
        """Run the hooks from `depth` inwards. A failure becomes a result at once, so that outer hooks see it."""
        hooks = call.engine.outfit.hooks
        try:
            call.cancel.check()
            if self._fatal:
                raise Cancelled
            if depth < len(hooks):
                return hooks[depth].around_call(call, partial(self._stage, depth + 1))
            call.engine.record(CallBegan(call_id=call.id), durable=not call.tool.traits.read_only)
            call.began = True
            return call.tool.run(call)
        except Cancelled:
            return _cancelled(call)
        except ToolError as error:
            return call.result(str(error), error.status)
        except (JournalError, TurnStopped) as error:
            self._fatal = error
            return call.result(str(error), "error")
        except BaseException as error:  # even a tool's `sys.exit` must leave its call with a result
            return call.result(f"{type(error).__name__}: {error}", "error")

    def _finish(self, call: Call, result: ToolResult) -> None:
        with self._changed:
            if call.finished:
                return
            call.finished, self._results[call.id] = True, result
        self.settle(result)
        with self._changed:
            (self._running if call in self._running else self._waiting).remove(call)
            self._start_next()
            self._changed.notify_all()

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify_all()


def _lane(call: Call) -> str:
    traits = call.tool.traits
    return "reads" if traits.read_only else "parallel" if traits.parallel else "alone"


def _cancelled(call: Call) -> ToolResult:
    return call.result(INTERRUPTED if call.began else NEVER_STARTED, "cancelled")
