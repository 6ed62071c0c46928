"""What the user has entered, on its way to the thread or to a command."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from treadle import CancelToken, Image, TreadleError
from treadle.base.images import load_image
from treadle.errors import Cancelled
from treadle.events import Message
from treadle.frontends.terminal.input.composer import is_command
from treadle.frontends.terminal.loop import Loop
from treadle.frontends.terminal.render.calls import MAX_TAIL_CHARS

if TYPE_CHECKING:
    from treadle.frontends.terminal.app import App

STARTS_A_TURN = r"(?i)/(?:compact|review|init)(?:\s|$)"
Work = Callable[[CancelToken], object]
SUFFIX = r"\.(?:png|jpe?g|gif|webp)"
MENTION = rf"""(?ai)(?<!\S)@?(?:"([^"\n]+{SUFFIX})"|'([^'\n]+{SUFFIX})'|((?:\\ |\S)+{SUFFIX})(?=[\s,.;:!?)]|\Z))"""
"""An image's path, in quotes or with backslashes. Only ASCII spaces end it: macOS names screenshots with another."""


class Outbox:
    """Delivers what the user enters. A message waits in the thread's own queue, and here only behind a command."""

    def __init__(self, app: App, first: str) -> None:
        self.waiting = [(first, False)] if first.strip() else []
        """What cannot go yet, and whether each is for the next turn."""
        self.held: list[str] = []
        """What came back unsent, and goes only when the user says so."""
        self.images: list[Image] = []
        """The images that go with the next message."""
        self._app = app

    def enter(self, typed: str, *, next_turn: bool = False) -> None:
        """Deliver what was typed now if that can be done. Unless it is for the `next_turn`, it steers this one."""
        self.advance()  # a command may have ended just now, and what waited for it goes first
        overtakes = next_turn and self.waiting
        if overtakes or not self._deliver(typed, next_turn):
            self.waiting.append((typed, next_turn))

    def advance(self) -> None:
        while self.waiting and self._deliver(*self.waiting[0]):
            del self.waiting[0]

    def hold(self) -> None:
        """Keep back what waits, since it may have counted on what has just failed or been cancelled."""
        self.held += (typed for typed, _ in self.waiting)
        self.waiting = []

    def hold_dropped(self, messages: Iterable[Message]) -> None:
        """Keep what a cancel took out of the thread's queue."""
        self.held[:0] = map(self._as_typed, messages)

    def give_back(self, typed: str) -> None:
        """Put text in the editor, unless something else is being written there."""
        if not self._app.composer.text:
            self._app.composer.text = typed
        elif typed:
            self.held.append(typed)

    def edit_last(self) -> bool:
        """Bring the last message that is not yet sent back to the editor. False if there is none."""
        session = self._app.session
        if self.waiting or self.held:
            self.give_back(self.waiting.pop()[0] if self.waiting else self.held.pop())
        elif session and (queued := [message for message in session.queued if message.kind == "said"]):
            session.queued = [message for message in session.queued if message is not queued[-1]]
            self.give_back(self._as_typed(queued[-1]))
            withdraw, complain = partial(session.client.withdraw, queued[-1].id), self._app.scrollback.complain
            session.call(withdraw, lambda done: complain("" if done else "That message has just been sent."), complain)
        else:
            return False
        return True

    def send(self, typed: str, *, next_turn: bool = False) -> None:
        """Give the text to the model, even if it looks like a command."""
        app, session = self._app, self._app.session
        assert session
        text, images = app.composer.pastes.expand(typed), [*self.images, *app.composer.pastes.images_in(typed)]
        steers, given, self.images = session.running and not next_turn, self.images, []

        def work() -> str:
            images.extend(map(load_image, images_in(typed, session.view.cwd)))
            if not steers:
                return session.client.send(text, images=images)
            session.client.tell(text, images=images)
            return ""

        def failed(problem: str) -> None:
            session.sent("")
            app.scrollback.complain(problem)
            self.images += given
            self.give_back(typed)
            self.hold()

        session.sending += 1
        session.call(work, session.sent, failed)

    def _deliver(self, typed: str, next_turn: bool) -> bool:
        app, session, command = self._app, self._app.session, is_command(typed)
        if not session or (command and session.calling) or (app.commands.busy and (command or not session.running)):
            return False
        if command and session.running and (next_turn or re.match(STARTS_A_TURN, typed)):
            return False
        if not command and (session.ended or not session.view.model):
            app.start(lambda context: context.ensure_model(), "Starting")
            return False
        text = app.composer.pastes.expand(typed)
        session.call(partial(app.composer.history.save, text, session.client.redact), str, str)
        if command:
            app.run_command(text)
        else:
            self.send(typed, next_turn=next_turn)
        return True

    def _as_typed(self, message: Message) -> str:
        pastes = self._app.composer.pastes
        labels = (pastes.add_image(item) for item in message.items if isinstance(item, Image))
        return " ".join([pastes.collapse(message.text), *(label for label in labels if label not in message.text)])


class CommandRunner:
    """Runs one command at a time on a worker, so that it can block while typing and drawing go on.

    `ended` gets what went wrong: None if nothing did or it was cancelled, and no words if a dialog was closed.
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

    def add_output(self, text: str) -> None:
        self.tail = (self.tail + text)[-MAX_TAIL_CHARS:]

    def cancel(self) -> None:
        if self._running:
            self._running.cancel()

    def _run(self, work: Work, cancel: CancelToken) -> None:
        problem = None
        try:
            work(cancel)
        except Cancelled:
            problem = None if cancel.cancelled else ""
        except Exception as error:  # a fault in one command must not cost the user their thread
            problem = problem_of(error)
        self._loop.post(lambda: self._finish(problem))

    def _finish(self, problem: str | None) -> None:
        self._running, self.tail = None, ""
        self._ended(problem)


def problem_of(error: Exception) -> str:
    if isinstance(error, TreadleError | OSError):
        return str(error)
    import traceback  # noqa: PLC0415

    return f"Treadle failed unexpectedly. Please report this:\n{''.join(traceback.format_exception(error))}"


def images_in(message: str, folder: Path) -> list[Path]:
    """The images that a message names, whether typed, completed with `@`, or dropped on the window."""
    names = (double or single or re.sub(r"\\(.)", r"\1", bare) for double, single, bare in re.findall(MENTION, message))
    paths = dict.fromkeys(folder / os.path.expanduser(name) for name in names)
    return [path for path in paths if os.path.isfile(path)]
