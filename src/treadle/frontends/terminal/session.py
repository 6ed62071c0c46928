"""The open thread: its events come in here, and the user's messages go out."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from treadle import Event, Image, MessageAdded, SteerRefused, TurnFinished, TurnStarted
from treadle.frontends.terminal.input.attachments import images_in
from treadle.frontends.terminal.loop import Loop
from treadle.frontends.terminal.render.status import StatusLine

if TYPE_CHECKING:
    from treadle import Thread


class Session:
    def __init__(self, thread: Thread, loop: Loop) -> None:
        self.thread = thread
        self.status = StatusLine(thread)
        self.steering: list[str] = []
        """Input that the running turn has accepted, and the model has not yet seen."""
        self._turns: set[str] = set()
        self._events = thread.events(wake=loop.wake)

    @property
    def running(self) -> bool:
        return bool(self._turns)

    @property
    def unread(self) -> bool:
        return bool(self._events.unread)

    def read(self) -> Iterator[Event]:
        """The events that have come. Between two reads, deltas merge."""
        for _ in range(self._events.unread):
            match event := next(self._events):
                case TurnStarted():
                    self._turns.add(event.turn_id)
                case MessageAdded(message=message) if message.kind == "steer":
                    del self.steering[:1]
                case TurnFinished():
                    self._turns.discard(event.turn_id)
                    self.steering.clear()
            self.status.follow(event)
            yield event

    def send(self, text: str, typed: str, images: Sequence[Image] = ()) -> bool:
        """Start a turn, or steer the running one. False if that takes no input. `typed` is `text` less its pastes."""
        attached: list[Image | Path] = [*images, *images_in(typed, self.thread.cwd)]
        if not self.running:
            self._turns.add(self.thread.send(text, images=attached).id)
            return True
        try:
            self.thread.steer(text, images=attached)
        except SteerRefused:
            return False
        self.steering.append(typed)
        return True

    def close(self) -> None:
        self._events.close()
