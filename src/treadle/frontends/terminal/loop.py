"""The one worker that owns the screen waits here: for keys, for signals, and for work that others hand it."""

import io
import os
import select
import signal
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial


class Loop:
    def __init__(self, keyboard: int) -> None:
        self.exit_code: int | None = None
        """Set when the app should end."""
        self._keyboard = keyboard
        self._work: deque[Callable[[], object]] = deque()
        self._woken, self._wake = os.pipe()
        os.set_blocking(self._wake, False)
        signal.set_wakeup_fd(self._wake, warn_on_full_buffer=False)
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
            signal.signal(number, lambda number, _: self.quit(128 + number))

    def quit(self, code: int = 0) -> None:
        self.exit_code = code

    def post(self, work: Callable[[], object]) -> None:
        """Have the screen's worker do `work`, in order. It returns at once."""
        self._work.append(work)
        self.wake()

    def wake(self) -> None:
        with suppress(BlockingIOError):  # a full pipe will wake it too
            os.write(self._wake, b".")

    def on_signal(self, number: int, work: Callable[[], object]) -> None:
        signal.signal(number, lambda *_: self.post(work))

    def wait(self, seconds: float | None) -> bytes:
        """Sleep until something happens, do what was posted, and return what was typed."""
        ready = select.select([self._keyboard, self._woken], [], [], seconds)[0]
        if self._woken in ready:
            os.read(self._woken, 65_536)
        for _ in range(len(self._work)):
            self._work.popleft()()
        return self._read() if self._keyboard in ready else b""

    def _read(self) -> bytes:
        with suppress(OSError):
            if data := os.read(self._keyboard, 65_536):
                return data
        self.exit_code = 128 + signal.SIGHUP
        return b""


class StderrCapture(io.StringIO):
    """Stands in for stderr. What a library prints there would otherwise land in the live area, and be painted over."""

    def __init__(self, loop: Loop, show: Callable[[str], object]) -> None:
        super().__init__()
        self._loop, self._show = loop, show
        self._unfinished = ""

    def write(self, text: str) -> int:
        lines, _, self._unfinished = (self._unfinished + text).rpartition("\n")
        if lines:
            self._loop.post(partial(self._show, lines))
        return len(text)
