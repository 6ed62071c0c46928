"""Waiting that a cancel can end: tokens, pending answers, and a clock. Whatever blocks is woken, so nothing polls."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

from treadle.kernel.errors import Cancelled

T = TypeVar("T")


class CancelToken:
    """A flag that flips once, from any worker or a signal handler. It has no lock, so no cancel waits for another."""

    def __init__(self) -> None:
        self.cancelled = False
        self._callbacks: dict[threading.RLock, Callable[[], object]] = {}
        """Each has a lock, held while it runs, which its block waits for before it ends."""

    def cancel(self) -> None:
        self.cancelled = True
        for running in reversed(self._callbacks.copy()):
            if running.acquire(blocking=False):  # else another worker is calling it, or its block is ending
                try:
                    self._callbacks.pop(running, lambda: None)()
                finally:
                    running.release()

    def check(self) -> None:
        if self.cancelled:
            raise Cancelled

    @contextmanager
    def on_cancel(self, wake: Callable[[], object]) -> Iterator[None]:
        """Call `wake`, which must not block, if the token flips during the block. It never runs after the block."""
        self._callbacks[running := threading.RLock()] = wake
        try:
            if self.cancelled:
                self.cancel()
            yield
        finally:
            with running:
                self._callbacks.pop(running, None)

    @contextmanager
    def holding(self, condition: threading.Condition) -> Iterator[None]:
        """Hold `condition` for the block, and notify it if the token flips, so that a wait on it can see a cancel."""

        def wake() -> None:
            with condition:
                condition.notify_all()

        with self.on_cancel(wake), condition:
            yield

    @contextmanager
    def child(self) -> Iterator["CancelToken"]:
        """A token that flips with this one, and can also be cancelled alone."""
        child = CancelToken()
        with self.on_cancel(child.cancel):
            yield child

    def wait(self, done: threading.Event, seconds: float | None = None) -> bool:
        """Wait for `done`, and say whether it came in time. A cancel sets `done` too, and raises `Cancelled`."""
        with self.on_cancel(done.set):
            in_time = done.wait(seconds)
        self.check()
        return in_time

    def sleep(self, seconds: float) -> None:
        self.wait(threading.Event(), seconds)


class PendingAnswer(Generic[T]):
    """A value that is yet to come. It takes the first answer, from any worker, unless a cancel came first."""

    def __init__(self) -> None:
        self._answers: list[list[T]] = []
        self._settled = threading.Event()

    @property
    def open(self) -> bool:
        return not self._settled.is_set()

    def send(self, answer: T) -> bool:
        """Give the answer, and say whether it is the one that counts."""
        if not self.open:
            return False
        self._answers.append(mine := [answer])
        self._settled.set()
        return self._answers[0] is mine

    def wait(self, cancel: CancelToken) -> T:
        cancel.wait(self._settled)
        return self._answers[0][0]

    def close(self) -> T | None:
        """Take no more answers, and return the one that came."""
        self._settled.set()
        return self._answers[0][0] if self._answers else None


class WorkClock:
    """A clock that stands still while a prompt is open: a person's thinking uses up no timeout."""

    def __init__(self) -> None:
        self.open_prompts = 0
        self._stopped_at = self._stopped_for = 0.0
        self._lock = threading.Lock()

    def now(self) -> float:
        with self._lock:
            return (self._stopped_at if self.open_prompts else time.monotonic()) - self._stopped_for

    @contextmanager
    def paused(self) -> Iterator[None]:
        with self._lock:
            if not self.open_prompts:
                self._stopped_at = time.monotonic()
            self.open_prompts += 1
        try:
            yield
        finally:
            with self._lock:
                self.open_prompts -= 1
                if not self.open_prompts:
                    self._stopped_for += time.monotonic() - self._stopped_at

    def wait(self, done: threading.Event, seconds: float, cancel: CancelToken) -> bool:
        """`CancelToken.wait`, for `seconds` of this clock."""
        deadline = self.now() + seconds
        while (left := deadline - self.now()) > 0:
            if cancel.wait(done, min(left, threading.TIMEOUT_MAX)):
                return True
        return done.is_set()
