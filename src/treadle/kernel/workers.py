"""The workers that run a turn's calls. Each is used again, since starting and ending one slows a step."""

import threading
from collections import deque
from collections.abc import Callable

Order = tuple[str, Callable[[], object]]


class WorkerPool:
    """Unlike the standard pool, it never makes work wait, and a worker that is stuck does not hold up the exit."""

    def __init__(self) -> None:
        self._orders: deque[Order] = deque()
        self._idle = 0
        self._dismissed = False
        self._changed = threading.Condition()

    def start(self, name: str, work: Callable[[], object]) -> None:
        """Raises `RuntimeError` if it takes a new worker, and the system has none to give."""
        with self._changed:
            if self._idle <= len(self._orders):
                threading.Thread(target=self._serve, name=name, daemon=True).start()
            self._orders.append((name, work))
            self._changed.notify()

    def dismiss(self) -> None:
        """Each worker ends once it is idle. This does not wait."""
        with self._changed:
            self._dismissed = True
            self._changed.notify_all()

    def _serve(self) -> None:
        while order := self._next_order():
            threading.current_thread().name, work = order
            work()

    def _next_order(self) -> Order | None:
        with self._changed:
            self._idle += 1
            self._changed.wait_for(lambda: self._orders or self._dismissed)
            self._idle -= 1
            return self._orders.popleft() if self._orders else None
