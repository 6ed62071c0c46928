"""What the user has entered, on its way to the thread or to a command. What cannot go yet waits here."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from treadle import CancelToken, Image, TreadleError

if TYPE_CHECKING:
    from treadle.frontends.terminal.app import App

COMMAND = r"!.*|/[\w:-]+(?:\s.*)?"
STARTS_A_TURN = r"(?i)/(?:compact|review|init)(?:\s|$)"


class Outbox:
    def __init__(self, app: App, first: str) -> None:
        self.queued = [first] if first.strip() else []
        self.images: list[Image] = []
        """They go with the next message."""
        self._app = app

    def enter(self, typed: str) -> None:
        """Act on it now if that can be done, steering a running turn."""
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
        """Give it to the model, even if it looks like a command. False if the running turn takes no input."""
        app = self._app
        assert app.session
        try:
            if not app.session.send(app.composer.pastes.expand(typed), typed, self.images):
                return False
            self.images = []
        except (TreadleError, OSError) as error:
            app.transcript.complain(str(error))
            app.composer.restore("\n".join(filter(None, (typed, self.take_back()))))
        return True

    def _deliver(self, typed: str) -> bool:
        app = self._app
        text = app.composer.pastes.expand(typed)
        is_command = re.fullmatch(COMMAND, typed, re.DOTALL)
        if not app.session or (app.errands.busy and (is_command or not app.session.running)):
            return False
        if app.session.running and re.match(STARTS_A_TURN, typed):
            return False
        if is_command:
            app.start(lambda cancel: _command(app, text, cancel), "Running")
        elif not app.session.status.has_model:
            app.start(lambda cancel: _ask_for_a_model(app, cancel), "Starting")
            return False
        elif not self.send(typed):
            return False
        app.composer.history.save(text)
        return True


def _command(app: App, line: str, cancel: CancelToken) -> None:
    from treadle.frontends.terminal.command_context import CommandContext
    from treadle.frontends.terminal.commands.table import run

    run(CommandContext(app, cancel), line)


def _ask_for_a_model(app: App, cancel: CancelToken) -> None:
    from treadle.frontends.terminal.command_context import CommandContext
    from treadle.frontends.terminal.commands.models import ensure_model

    ensure_model(CommandContext(app, cancel))
