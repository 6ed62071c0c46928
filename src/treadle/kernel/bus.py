"""Carries events to any number of subscribers. Emitting never blocks, so no reader can delay a cancel."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Self

from msgspec.structs import replace

from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import Cancelled
from treadle.kernel.events import Event, ReasoningDelta, TextDelta, ToolUpdated

BACKLOG = 1024
"""The unread events at which a subscriber holds the model's stream back."""
MAX_MERGED_CHARACTERS = 16_384

Listener = Callable[[Event], object]


class Bus:
    """The listeners and subscriptions of one thread."""

    def __init__(self) -> None:
        self._listeners: dict[object, Listener] = {}
        self._subscriptions: set[Subscription] = set()
        self._closed = False

    def emit(self, event: Event) -> None:
        for listener in self._listeners.copy().values():
            try:
                listener(event)
            except (Exception, SystemExit, Cancelled):  # a listener's fault must not take the emitting worker down
                import logging  # noqa: PLC0415

                logging.getLogger("treadle").exception("A listener failed on %s", event.type)

    def listen(self, listener: Listener) -> Callable[[], object]:
        """Call `listener` on the worker that emits each event, so it must be quick. Returns what stops that."""
        self._listeners[key := object()] = listener
        return lambda: self._listeners.pop(key, None)

    def subscribe(
        self,
        wanted: Callable[[Event], bool] = lambda _: True,
        wake: Callable[[], object] | None = None,
        first: Callable[[], Iterable[Event]] = tuple,
    ) -> "Subscription":
        """The `wanted` events: those that `first` gives, and then all that are emitted from now on."""

        def leave() -> None:
            self._subscriptions.discard(subscription)
            stop_listening()

        subscription = Subscription(leave, wake)
        self._subscriptions.add(subscription)
        with subscription._changed:
            stop_listening = self.listen(lambda event: subscription.put(event) if wanted(event) else None)
            for event in filter(wanted, first()):
                subscription.put(event)
        if self._closed:
            subscription.close()
        return subscription

    def wait_for_readers(self, cancel: CancelToken) -> None:
        for subscription in tuple(self._subscriptions):
            subscription.wait_for_room(cancel)

    def close(self) -> None:
        self._closed = True
        for subscription in tuple(self._subscriptions):
            subscription.close()


class Subscription:
    """Events in order, until it or the thread is closed. Deltas that wait unread are merged.

    Reading blocks. A reader that must not, such as an event loop, gives `wake` and reads while there are `unread`.
    """

    def __init__(self, leave: Callable[[], None], wake: Callable[[], object] | None) -> None:
        self._leave = leave
        self._wake_reader = wake
        self._events: deque[Event] = deque()
        self._changed = threading.Condition()
        self._closed = False

    @property
    def unread(self) -> int:
        return len(self._events)

    @property
    def closed(self) -> bool:
        return self._closed

    def put(self, event: Event) -> None:
        with self._changed:
            if self._closed:
                return
            if self._events and (both := merged(self._events[-1], event)):
                self._events[-1] = both
            else:
                self._events.append(event)
                self._changed.notify_all()
                if self._wake_reader and len(self._events) == 1:
                    self._wake_reader()

    def wait_for_room(self, cancel: CancelToken) -> None:
        if len(self._events) >= BACKLOG:
            with cancel.holding(self._changed):
                self._changed.wait_for(lambda: len(self._events) < BACKLOG or self._closed or cancel.cancelled)

    def close(self) -> None:
        with self._changed:
            if not self._closed:
                self._closed = True
                self._leave()
                self._changed.notify_all()
                if self._wake_reader:
                    self._wake_reader()

    def __iter__(self) -> Iterator[Event]:
        return self

    def __next__(self) -> Event:
        with self._changed:
            self._changed.wait_for(lambda: self._events or self._closed)
            if not self._events:
                raise StopIteration
            self._changed.notify_all()
            return self._events.popleft()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def merged(waiting: Event | None, new: Event) -> Event | None:
    """One delta that says what the two do, if there is one."""
    if isinstance(waiting, ToolUpdated) and isinstance(new, ToolUpdated) and waiting.id == new.id:
        return replace(waiting, text=(waiting.text + new.text)[-MAX_MERGED_CHARACTERS:])
    if isinstance(waiting, TextDelta | ReasoningDelta) and isinstance(new, type(waiting)):
        return replace(waiting, text=waiting.text + new.text) if len(waiting.text) < MAX_MERGED_CHARACTERS else None
    return None
