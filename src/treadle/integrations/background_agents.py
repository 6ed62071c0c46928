"""Sub-agents that work while their parent goes on. They belong to its turn, which does not end before they have."""

import threading
from collections.abc import Callable, Iterable
from contextlib import suppress

from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import Cancelled, JournalError
from treadle.kernel.events import TurnFinished
from treadle.kernel.hooks import TurnHooks
from treadle.kernel.state import Slot
from treadle.kernel.step import Step
from treadle.kernel.turn import Turn
from treadle.runtime.thread import ThreadContext

REPORTS = Slot[dict[str, str]]("background_agents", dict[str, str], {})
"""What the model has yet to be told, by the id of each call. Until a sub-agent has ended, that is `INTERRUPTED`."""
INTERRUPTED = "It was interrupted, and gave no report. Check what it did before you repeat it."


class BackgroundAgents(TurnHooks):
    def __init__(self, thread: ThreadContext) -> None:
        self._thread = thread
        self._running: dict[str, tuple[threading.Thread, CancelToken]] = {}
        self._lock = threading.Lock()

    def start(self, turn: Turn, call_id: str, work: Callable[[CancelToken], str]) -> str:
        """Run `work`, which returns a report, on a worker of its own. Returns what to tell the model."""

        def run() -> None:
            report = INTERRUPTED
            try:
                with suppress(Cancelled), turn.cancel.on_cancel(cancel.cancel):
                    report = work(cancel)
            except Exception as error:
                report = f"It failed: {error}"
            with self._lock, suppress(JournalError):  # the turn's own next record reports it
                del self._running[call_id]
                self._thread.set(REPORTS, self._thread.get(REPORTS) | {call_id: report})
            turn.news.set()

        worker, cancel = threading.Thread(target=run, name="background agent", daemon=True), CancelToken()
        with self._lock:
            self._thread.set(REPORTS, self._thread.get(REPORTS) | {call_id: INTERRUPTED})
            self._running[call_id] = worker, cancel
            worker.start()
        return f"Sub-agent {call_id} has started. Its report comes as a note. To wait for that, reply with no call."

    def before_step(self, turn: Turn) -> None:
        if reports := self._take_reports():
            turn.note(reports)

    def before_stop(self, turn: Turn, step: Step) -> str | None:
        while True:
            turn.news.clear()
            running = ", ".join(self._running.copy())
            if (reports := self._take_reports()) or not running:
                return reports
            if turn.waiting_input:
                return f"These sub-agents are still working: {running}."
            turn.engine.show("running_tools")
            turn.cancel.wait(turn.news)

    def after_turn(self, turn: Turn, result: TurnFinished) -> TurnFinished:
        for _, cancel in self._running.copy().values():
            cancel.cancel()
        for worker in self.lasting_workers():
            worker.join()
        return result

    def lasting_workers(self) -> Iterable[threading.Thread]:
        return [worker for worker, _ in self._running.copy().values()]

    def _take_reports(self) -> str:
        with self._lock:
            reports = self._thread.get(REPORTS)
            if ended := [id for id in reports if id not in self._running]:
                self._thread.set(REPORTS, {id: reports[id] for id in self._running})
        return "\n\n".join(f"Sub-agent {id} has ended.\n{reports[id]}" for id in ended)
