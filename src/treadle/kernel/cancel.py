"""Cancellation as a tree of tokens. Whatever blocks registers a callback that wakes it, so nothing polls."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from treadle.kernel.errors import Cancelled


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
