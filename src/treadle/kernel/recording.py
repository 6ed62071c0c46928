"""One thread's state, and the ways to change it. Each change is written to the journal before it is applied."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TypeVar

from msgspec import to_builtins
from msgspec.structs import replace

from treadle.kernel import events
from treadle.kernel.bus import Bus
from treadle.kernel.errors import Cancelled, JournalError, described
from treadle.kernel.messages import Message, encodable, map_strings, new_id
from treadle.kernel.state import (
    Added,
    Journal,
    Queued,
    Record,
    Removed,
    Slot,
    Snapshot,
    State,
    StateSet,
    UsageRecorded,
    WarningRecorded,
    apply,
)
from treadle.kernel.turn import Turn

T = TypeVar("T")


class RecordedState(ABC):
    """A thread's state, with its journal and its bus. `Engine` adds the worker that runs its turns."""

    def __init__(self, journal: Journal, state: State, redact: Callable[[str], str]) -> None:
        self.state = state
        self.redact = redact
        self.bus = Bus()
        self.emit = self.bus.emit
        self.turn: Turn | None = None
        self.suspended = self._journal_released = False
        self._journal = journal
        self._journal_lock = threading.RLock()
        self._call_ids = _call_ids(state)

    @abstractmethod
    def wake(self) -> None:
        """Stop being dormant, since the journal is about to be written."""

    def record(self, record: Record, *, durable: bool = False) -> State:
        """The only way in which the state changes. What could not be written has not happened."""
        with self._journal_lock:
            if self.suspended:
                raise JournalError("This thread is closed.")
            try:
                self.hold_journal()
                self._journal.append(record, durable=durable)
            except JournalError:
                if turn := self.turn:
                    turn.unrecorded = True
                raise
            queued, self.state = self.state.queued, apply(self.state, record)
            if self.state.queued != queued:  # under the lock, so that the last one heard is the latest
                self.emit(events.QueueChanged(self.state.queued))
            if isinstance(record, UsageRecorded) and self.turn:
                self.turn.usage += record.usage
            elif isinstance(record, Snapshot):
                self._call_ids |= _call_ids(self.state)
            return self.state

    def hold_journal(self) -> None:
        """Wake, as the journal's writer. Raises `JournalError` if it had another while the thread was dormant."""
        self.wake()
        with self._journal_lock:
            if self._journal_released:
                self._journal.reopen()
                self._journal_released = False

    def add(self, message: Message, *, redacted: bool = False) -> None:
        """Put a whole message in the history, and announce it."""
        self.record(Added(message=(clean := message if redacted else map_strings(message, self.redact))))
        self.emit(events.MessageAdded(clean))

    def set_state(self, slot: Slot[T], value: T) -> None:
        """Keep a value with the thread. It must be one that JSON can carry."""
        plain = map_strings(to_builtins(value), self.redact)
        if plain != to_builtins(slot.get(self.state)):
            self.record(StateSet(key=slot.key, value=plain, lasting=slot.survives_undo))

    def warn(self, message: str) -> None:
        """Journal a warning, if the journal can be written, and announce it."""
        message = self.redact(encodable(message))
        with suppress(JournalError):
            self.record(WarningRecorded(message=message))
        self.emit(events.Warned(message))

    def rewrite(self, messages: Sequence[Message], reason: str) -> None:
        """Replace the history. The next request begins a new epoch."""
        with self._journal_lock:
            clean = self.redact_new(messages, self.state.messages)
            self.record(
                Snapshot(reason=reason, state=replace(self.state, messages=clean, epoch=None, context_tokens=0))
            )

    def redact_new(self, messages: Sequence[Message], known: Sequence[Message]) -> tuple[Message, ...]:
        """The messages, redacted unless they are among those that are `known` to be."""
        clean = set(map(id, known))
        return tuple(message if id(message) in clean else map_strings(message, self.redact) for message in messages)

    @contextmanager
    def keeping(self, message: Message) -> Iterator[None]:
        """Put a message on the disk before the block queues it, so that it outlives the process."""
        self.record(Queued(message=map_strings(message, self.redact)), durable=True)
        try:
            yield
        except BaseException:
            self.unqueue(message.id)
            raise

    def unqueue(self, *ids: str) -> None:
        if found := tuple(message.id for message in self.state.queued if message.id in ids):
            self.record(Removed(message_ids=found))

    def claim_call_id(self, wanted: str) -> str:
        """An id that is unique in the thread. Some servers leave ids out, or repeat them."""
        call_id = wanted if wanted and wanted not in self._call_ids else f"call_{new_id()}"
        self._call_ids.add(call_id)
        return call_id

    @contextmanager
    def warning_of_failure(self) -> Iterator[None]:
        """For clean-up, which must go on whatever fails."""
        try:
            yield
        except Cancelled:
            pass
        except BaseException as error:
            self.warn(described(error))


def _call_ids(state: State) -> set[str]:
    return {call.id for message in state.messages for call in message.calls}
