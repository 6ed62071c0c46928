"""Pending answers: the answer to an approval or a question travels straight to the call that waits for it."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Generic, Literal, TypeVar

from msgspec import Struct

from treadle.kernel.cancel import CancelToken

T = TypeVar("T")


class PendingAnswer(Generic[T]):
    """A value that is yet to come. It takes the first answer, from any worker, unless a cancel came first."""

    def __init__(self) -> None:
        self._answers: list[T] = []
        self._settled = threading.Event()

    @property
    def open(self) -> bool:
        return not self._settled.is_set()

    def send(self, answer: T) -> None:
        self._answers.append(answer)
        self._settled.set()

    def wait(self, cancel: CancelToken) -> T:
        cancel.wait(self._settled)
        return self._answers[0]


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
