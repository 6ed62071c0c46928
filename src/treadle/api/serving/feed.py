"""A thread's events, numbered, with what a client that comes late needs to catch up."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from itertools import islice, takewhile
from typing import Any, NamedTuple

from treadle.kernel import events
from treadle.kernel.bus import merged
from treadle.kernel.cancel import CancelToken
from treadle.kernel.engine import Engine
from treadle.kernel.hooks import TurnHooks
from treadle.kernel.messages import Message
from treadle.kernel.state import State
from treadle.kernel.turn import Turn

MAX_LAG = 1024
"""The events by which a client may fall behind. Then it gets a new snapshot in their place."""
LAST_EVENTS_SECONDS = 1


class Moment(NamedTuple):
    """The thread as of one event."""

    number: int
    turn: events.TurnStarted | None
    messages: tuple[Message, ...]
    """The history as the running step found it."""
    step: tuple[events.Event, ...]
    """What has happened since."""
    prompts: tuple[events.Prompt, ...]


class Feed(TurnHooks):
    """The events for clients. They share one buffer and each keeps its own place, so none can hold the model back."""

    def __init__(self, engine: Engine) -> None:
        self.changed = threading.Condition(lock := threading.RLock())
        """Notified at each event between turns or while a prompt is open. Otherwise nobody's wait can be over."""
        self._more, self._read = threading.Condition(lock), threading.Condition(lock)
        self.turn: events.TurnStarted | None = None
        self.prompts: dict[str, events.Prompt] = {}
        self.closed = False
        self.began = 0.0
        """When the latest turn did."""
        self._engine = engine
        self._number = 0
        self._places: dict[CancelToken, int | None] = {}
        """The last event that each client has been sent."""
        self._recent = deque[events.Event | Moment](maxlen=MAX_LAG)
        self._messages: tuple[Message, ...] = ()
        self._step: list[events.Event] = []
        self._outputs: dict[str, events.Event] = {}
        engine.bus.listen(self._take)

    def follow(self, cancel: CancelToken) -> Iterator[Moment | list[tuple[int, events.Event]]]:
        """The present moment, then the events after it in batches, until the thread closes."""
        place = None
        try:
            while True:
                with cancel.holding(self._more):
                    self._places[cancel] = place
                    self._read.notify()
                    while place == self._number and not (self.closed or cancel.cancelled):
                        self._more.wait()
                    if place == self._number:
                        return
                    update = self._since(place)
                place = update.number if isinstance(update, Moment) else update[-1][0]
                yield update
        finally:
            with self._read:
                self._places.pop(cancel, None)
                self._read.notify()

    def close(self) -> None:
        """Let the clients have the last events, since the process may be about to exit."""
        with self._read:
            last = self._number
            self._read.wait_for(lambda: all((at or 0) >= last for at in self._places.values()), LAST_EVENTS_SECONDS)

    def step(self) -> tuple[events.Event, ...]:
        """What has happened in the running step."""
        with self.changed:
            return (*self._step, *self._outputs.values()) if self.turn else ()

    def before_step(self, turn: Turn) -> None:
        """No call is running, so here the history and the events agree."""
        with self.changed:
            self._messages, self._step = self._engine.state.messages, []

    def after_undo(self, before: State) -> None:
        """Give every client a new moment, since no event can take back what it has shown."""
        with self.changed:
            self._number += 1
            self._recent.append(self._now())
            self._more.notify_all()

    def _since(self, place: int | None) -> Moment | list[tuple[int, events.Event]]:
        if place is None or (skipped := len(self._recent) - (self._number - place)) < 0:
            return self._now()
        if isinstance(first := self._recent[skipped], Moment):
            return first
        batch: Iterator[Any] = takewhile(lambda each: not isinstance(each, Moment), islice(self._recent, skipped, None))
        return list(enumerate(batch, place + 1))

    def _now(self) -> Moment:
        messages = self._messages if self.turn else self._engine.state.messages
        return Moment(self._number, self.turn, messages, self.step(), tuple(self.prompts.values()))

    def _take(self, event: events.Event) -> None:
        with self.changed:
            self._number += 1
            if self._places:
                self._recent.append(event)
            self._keep(event)
            self.closed = self._engine.status == "closed"
            self._more.notify_all()
            if self.prompts or not self.turn:
                self.changed.notify_all()

    def _keep(self, event: events.Event) -> None:
        match event:
            case events.TurnStarted():
                self.turn, self._messages, self._step, self.began = event, self._engine.state.messages, [], time.time()
            case events.TurnFinished():
                self.turn, self._messages, self._step, self._outputs = None, (), [], {}
            case events.ApprovalRequested() | events.QuestionAsked():
                self.prompts[event.prompt_id] = event
            case events.PromptClosed():
                self.prompts.pop(event.prompt_id, None)
            case events.ToolUpdated(id=id):
                self._outputs[id] = merged(self._outputs.get(id), event) or event
            case events.TextDelta() | events.ReasoningDelta() if self._step and (both := merged(self._step[-1], event)):
                self._step[-1] = both
            case events.TextDelta() | events.ReasoningDelta():
                self._step.append(event)
            case events.ToolFinished():
                self._outputs.pop(event.id, None)
                self._step.append(event)
            case _ if self.turn and not isinstance(events.unwrapped(event), _FLEETING):
                self._step.append(event)


_FLEETING = (events.TextDelta, events.ReasoningDelta, events.ToolDrafted, events.ToolUpdated, events.QueueChanged)
