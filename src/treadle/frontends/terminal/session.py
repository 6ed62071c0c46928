"""The open thread, and what the user has entered on its way to that thread or to a command."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from treadle import CancelToken, Event, Image, SteerRefused, TreadleError, TurnFinished
from treadle.errors import Cancelled
from treadle.events import MessageAdded, TurnStarted
from treadle.frontends.terminal.loop import Loop
from treadle.frontends.terminal.render.status import StatusLine

if TYPE_CHECKING:
    from treadle import Thread
    from treadle.frontends.terminal.app import App

COMMAND = r"!.*|/[\w:-]+(?:\s.*)?"
STARTS_A_TURN = r"(?i)/(?:compact|review|init)(?:\s|$)"
Work = Callable[[CancelToken], object]
SUFFIX = r"\.(?:png|jpe?g|gif|webp)"
MENTION = rf"""(?ai)(?<!\S)@?(?:"([^"\n]+{SUFFIX})"|'([^'\n]+{SUFFIX})'|((?:\\ |\S)+{SUFFIX})(?=[\s,.;:!?)]|\Z))"""
"""An image's path, in quotes or with backslashes. Only ASCII spaces end it: macOS names screenshots with another."""


class TerminalSession:
    def __init__(self, thread: Thread, loop: Loop) -> None:
        self.thread = thread
        self.status = StatusLine(thread)
        self.steering: list[str] = []
        """Input that the running turn has accepted, and the model has not yet seen."""
        self._turns: set[str] = set()
        self.events = thread.events(wake=loop.wake)

    @property
    def running(self) -> bool:
        return bool(self._turns)

    def read(self) -> Iterator[Event]:
        """The events that have come. Between two reads, deltas merge."""
        for _ in range(self.events.unread):
            match event := next(self.events):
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


class Outbox:
    """Delivers what the user enters, and queues what cannot go yet."""

    def __init__(self, app: App, first: str) -> None:
        self.queued = [first] if first.strip() else []
        self.images: list[Image] = []
        """The images that go with the next message."""
        self._app = app

    def enter(self, typed: str) -> None:
        """Deliver what was typed now if that can be done, steering a running turn."""
        self.advance()  # a command may have ended just now, and what waited for it goes first
        if not self._deliver(typed):
            self.queued.append(typed)

    def advance(self) -> None:
        """Send the next of those that wait, if the thread is at rest."""
        while self.queued and self._app.session and not self._app.busy:
            if not self._deliver(typed := self.queued.pop(0)):
                self.queued.insert(0, typed)

    def take_back(self) -> str:
        queued, self.queued = self.queued, []
        return "\n".join(queued)

    def send(self, typed: str) -> bool:
        """Give the text to the model, even if it looks like a command. False if the running turn takes no input."""
        app = self._app
        assert app.session
        try:
            if not app.session.send(app.composer.pastes.expand(typed), typed, self.images):
                return False
            self.images = []
        except (TreadleError, OSError) as error:
            app.scrollback.complain(str(error))
            app.composer.restore("\n".join(filter(None, (typed, self.take_back()))))
        return True

    def _deliver(self, typed: str) -> bool:
        app = self._app
        text = app.composer.pastes.expand(typed)
        is_command = re.fullmatch(COMMAND, typed, re.DOTALL)
        if not app.session or (app.commands.busy and (is_command or not app.session.running)):
            return False
        if app.session.running and re.match(STARTS_A_TURN, typed):
            return False
        if is_command:
            app.run_command(text)
        elif not app.session.status.has_model:
            app.start(lambda context: context.ensure_model(), "Starting")
            return False
        elif not self.send(typed):
            return False
        app.composer.history.save(text)
        return True


class CommandRunner:
    """Runs one command at a time on a worker, so that it can block while typing and drawing go on.

    `ended` gets what went wrong: None if nothing did, and no words if it was cancelled.
    """

    def __init__(self, loop: Loop, ended: Callable[[str | None], object]) -> None:
        self.tail = ""
        """The end of what the running command has printed."""
        self._loop, self._ended = loop, ended
        self._running: CancelToken | None = None

    @property
    def busy(self) -> bool:
        return self._running is not None

    def start(self, work: Work) -> None:
        self._running = CancelToken()
        threading.Thread(target=self._run, args=(work, self._running), name="command", daemon=True).start()

    def cancel(self) -> None:
        if self._running:
            self._running.cancel()

    def _run(self, work: Work, cancel: CancelToken) -> None:
        problem = None
        try:
            work(cancel)
        except Cancelled:
            problem = ""
        except (TreadleError, OSError) as error:
            problem = str(error)
        except Exception:  # a fault in one command must not cost the user their thread
            import traceback  # noqa: PLC0415

            problem = f"Treadle failed unexpectedly. Please report this:\n{traceback.format_exc()}"
        self._loop.post(lambda: self._finish(problem))

    def _finish(self, problem: str | None) -> None:
        self._running, self.tail = None, ""
        self._ended(problem)


def images_in(message: str, folder: Path) -> list[Path]:
    """The images that a message names, whether typed, completed with `@`, or dropped on the window."""
    names = (double or single or re.sub(r"\\(.)", r"\1", bare) for double, single, bare in re.findall(MENTION, message))
    paths = dict.fromkeys(folder / os.path.expanduser(name) for name in names)
    return [path for path in paths if os.path.isfile(path)]
