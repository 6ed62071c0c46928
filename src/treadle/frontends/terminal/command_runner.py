"""Runs a command on its own worker, so that it can block while typing and drawing go on."""

import threading
from collections.abc import Callable

from treadle import Cancelled, CancelToken, TreadleError
from treadle.frontends.terminal.loop import Loop

Work = Callable[[CancelToken], object]


class CommandRunner:
    """One at a time."""

    def __init__(self, loop: Loop, ended: Callable[[str | None], object]) -> None:
        """`ended` gets what went wrong: None if nothing did, and no words if it was cancelled."""
        self.tail = ""
        """The end of what the running errand has printed."""
        self._loop, self._ended = loop, ended
        self._running: CancelToken | None = None

    @property
    def busy(self) -> bool:
        return self._running is not None

    def start(self, work: Work) -> None:
        self._running = CancelToken()
        threading.Thread(target=self._run, args=(work, self._running), name="command", daemon=True).start()

    def cancel(self) -> None:
        if self._running:
            self._running.cancel()

    def _run(self, work: Work, cancel: CancelToken) -> None:
        problem = None
        try:
            work(cancel)
        except Cancelled:
            problem = ""
        except (TreadleError, OSError) as error:
            problem = str(error)
        except Exception:  # a fault in one command must not cost the user their thread
            import traceback

            problem = f"Treadle failed unexpectedly. Please report this:\n{traceback.format_exc()}"
        self._loop.post(lambda: self._finish(problem))

    def _finish(self, problem: str | None) -> None:
        self._running, self.tail = None, ""
        self._ended(problem)
