"""Cancellation as a tree of tokens. Whatever blocks registers a callback that wakes it, so nothing polls."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from treadle.kernel.errors import Cancelled


class CancelToken:
    """Flips once, from any worker."""

    def __init__(self) -> None:
        self.cancelled = False
        self._callbacks: dict[object, Callable[[], object]] = {}
        # Reentrant, because a signal handler may cancel on a worker that holds it.
        self._lock = threading.RLock()

    def cancel(self) -> None:
        with self._lock:
            self.cancelled = True
            while self._callbacks:
                self._callbacks.popitem()[1]()

    def check(self) -> None:
        if self.cancelled:
            raise Cancelled

    @contextmanager
    def on_cancel(self, wake: Callable[[], object]) -> Iterator[None]:
        """Call `wake`, which must not block, if the token flips during the block. It never runs after the block."""
        key = object()
        with self._lock:
            self._callbacks[key] = wake
            if self.cancelled:
                self.cancel()
        try:
            yield
        finally:
            with self._lock:
                self._callbacks.pop(key, None)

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
