"""Waits out a usage limit or a lost network, for a thread that nobody is there to continue."""

import threading
import time

from treadle.journal.status import PAUSE
from treadle.kernel.errors import ProviderError, Unreachable
from treadle.kernel.events import Retrying
from treadle.kernel.hooks import Failure
from treadle.kernel.turn import Turn
from treadle.runtime.feature import Feature
from treadle.runtime.recovery import MAX_BACKOFF_SECONDS, MAX_WAIT_SECONDS
from treadle.runtime.thread import ThreadContext


class Pauses(Feature):
    """The last resort, after retries and the fallback model. A turn and its sub-agents share `max_pause_hours`."""

    def __init__(self, thread: ThreadContext) -> None:
        super().__init__(thread)
        self._paused = 0.0
        """For how many seconds, in this turn."""

    def before_turn(self, turn: Turn) -> None:
        self._paused = 0
        self.thread.set(PAUSE, "")

    def recover(self, failure: Failure) -> bool:
        thread, error, asked = self.thread, failure.error, failure.error.retry_after or 0
        if failure.request.purpose == "title" or error.fault not in ("transient", "quota"):
            return False
        # A server that has never answered is more likely a wrong address.
        offline = isinstance(error, Unreachable) and thread.root.state.requests
        seconds, top = max(asked, min(failure.attempt, MAX_BACKOFF_SECONDS)), thread.root.feature(Pauses)
        left = thread.settings.max_pause_hours * 3600 - top._paused
        if thread.agent.hosted and (asked or offline) and seconds <= left:
            top._paused += seconds
            top._paused -= self._pause(failure, seconds)
            return True
        if asked > MAX_WAIT_SECONDS:
            wait = f"{asked / 3600:.1f} hours" if asked >= 3600 else f"{asked / 60:.0f} minutes"
            raise ProviderError(f"{error} It asks for a wait of {wait}. Continue the thread then.", "quota", asked)
        return False

    def _pause(self, failure: Failure, seconds: float) -> float:
        """Returns the seconds that were left when a change of settings, such as another model, cut it short."""
        end = time.time() + seconds
        woken = self.thread.engine.change_waits if failure.request.purpose == "step" else threading.Event()
        self.thread.root.set(PAUSE, f"until {time.strftime('%H:%M', time.localtime(end))}: {failure.error}")
        self.thread.emit(Retrying(failure.attempt, round(seconds, 2), str(failure.error)))
        try:
            while (left := end - time.time()) > 0:  # a timer stands still while the machine sleeps, unlike the date
                if failure.cancel.wait(woken, min(left, MAX_BACKOFF_SECONDS)):
                    return left
            return 0
        finally:
            self.thread.root.set(PAUSE, "")
