"""The one worker that owns the screen waits here: for keys, for signals, and for work that others hand it."""

import os
import select
import signal
from collections import deque
from collections.abc import Callable
from contextlib import suppress


class Loop:
    def __init__(self) -> None:
        self._work: deque[Callable[[], object]] = deque()
        self._woken, self._wake = os.pipe()
        os.set_blocking(self._wake, False)
        signal.set_wakeup_fd(self._wake, warn_on_full_buffer=False)

    def post(self, work: Callable[[], object]) -> None:
        """Have the screen's worker do `work`, in order. It returns at once."""
        self._work.append(work)
        self.wake()

    def wake(self) -> None:
        with suppress(BlockingIOError):  # a full pipe will wake it too
            os.write(self._wake, b".")

    def on_signal(self, number: int, work: Callable[[], object]) -> None:
        signal.signal(number, lambda *_: self.post(work))

    def wait(self, keyboard: int, seconds: float | None) -> bool:
        """Sleep until something happens, do what was posted, and say whether there are keys to read."""
        ready = select.select([keyboard, self._woken], [], [], seconds)[0]
        if self._woken in ready:
            os.read(self._woken, 65_536)
        for _ in range(len(self._work)):
            self._work.popleft()()
        return keyboard in ready
