"""Puts the app's parts together, and runs its loop: wait, take keys, take events, paint."""

from __future__ import annotations

import argparse
import signal
import time
from contextlib import ExitStack, redirect_stderr
from functools import partial
from typing import TYPE_CHECKING

from treadle import ApprovalRequested, Cancelled, CancelToken, Event, QuestionAsked, TurnFinished
from treadle.frontends.terminal.command_runner import CommandRunner, Work
from treadle.frontends.terminal.controls import Controls
from treadle.frontends.terminal.device.keys import ESCAPE_WAIT, Key, Keyboard
from treadle.frontends.terminal.device.screen import Screen
from treadle.frontends.terminal.device.tty import ASK_BACKGROUND, Tty
from treadle.frontends.terminal.input.completion import Completion
from treadle.frontends.terminal.input.composer import Composer
from treadle.frontends.terminal.input.dialogs import Dialog
from treadle.frontends.terminal.input.prompts import Prompts, approval, question
from treadle.frontends.terminal.loop import Loop
from treadle.frontends.terminal.outbox import Outbox
from treadle.frontends.terminal.render.status import TICK, Activity
from treadle.frontends.terminal.render.transcript import Transcript
from treadle.frontends.terminal.session import Session
from treadle.frontends.terminal.stderr_capture import StrayOutput
from treadle.frontends.terminal.view import live_area

if TYPE_CHECKING:
    from treadle import Thread
    from treadle.frontends.terminal.input.menu import Option

FRAME = 1 / 30
"""The least time between two frames that no key caused."""
LONG_TURN = 15


class App:
    def __init__(self, tty: Tty, screen: Screen, loop: Loop, options: argparse.Namespace) -> None:
        self.tty, self.screen, self.loop = tty, screen, loop
        self._options = options
        self.transcript = Transcript(self.screen)
        self.activity = Activity()
        self.composer = Composer(Completion(self.loop))
        self.prompts = Prompts(self.composer, self.transcript.answered)
        self.dialog: Dialog | None = None
        self.controls = Controls(self)
        self.outbox = Outbox(self, " ".join(options.prompt))
        self.errands = CommandRunner(self.loop, self._errand_ended)
        self.session: Session | None = None
        """None until the agent has loaded, which happens behind the first prompt."""
        self.at_exit = ExitStack()
        self._keyboard = Keyboard()
        self._painted = self._typed = 0.0

    @property
    def busy(self) -> bool:
        return self.errands.busy or bool(self.session and self.session.running)

    @property
    def working(self) -> bool:
        """Whether to show the spinner, which a quick command does not get."""
        if self.dialog or self.prompts.current:
            return False
        return bool(self.session and self.session.running) or (self.errands.busy and self.activity.seconds > 0.4)

    def run(self, typed_early: bytes) -> int:
        self.loop.on_signal(signal.SIGWINCH, self.screen.invalidate)
        self.loop.on_signal(signal.SIGCONT, self.tty.take)
        self.tty.write(ASK_BACKGROUND)
        with self.at_exit, redirect_stderr(StrayOutput(self.loop, self.transcript.quote)):
            self.start(self._start_up, "Starting")
            try:
                self._advance(self._keyboard.feed(typed_early))
                while self.loop.exit_code is None:
                    self._advance(self._next_keys())
            finally:
                self._sign_off()
        return self.loop.exit_code

    def start(self, work: Work, verb: str) -> None:
        if not self.busy:
            self.activity.start(verb)
        self.errands.start(work)

    def attach(self, thread: Thread) -> None:
        if self.session:
            self.session.close()
        self.session = Session(thread, self.loop)
        self.screen.theme.setting = thread.settings.theme
        self.composer.completion.folder = thread.cwd
        self.composer.completion.list_commands = partial(_commands_of, thread)

    def interrupt(self) -> None:
        """Stop what runs. What was waiting goes back to the user, since it may no longer make sense."""
        if self.busy:
            self.composer.restore(self.outbox.take_back())
            if self.session or self.prompts.current:
                self.errands.cancel()
        else:
            self.prompts.dismiss()
        if self.session:  # a turn that a command has just queued runs before its first event is read
            self.session.thread.cancel()

    def suspend(self) -> None:
        self.screen.clear_live()
        self.tty.suspend()
        self.screen.invalidate()

    def quit(self, code: int) -> None:
        self.loop.exit_code = code

    def _start_up(self, cancel: CancelToken) -> None:
        try:
            from treadle.frontends.terminal.command_context import CommandContext
            from treadle.frontends.terminal.start_up import start_up

            start_up(CommandContext(self, cancel), self._options)
        except BaseException as error:
            if self.session:
                raise
            self.loop.post(partial(self._fail, error))  # with no thread there is no app

    def _fail(self, error: BaseException) -> None:
        if not isinstance(error, Cancelled):
            raise error
        self.quit(130)

    def _errand_ended(self, problem: str | None) -> None:
        if problem is not None:  # what was queued behind it may have counted on it
            self.composer.restore(self.outbox.take_back())
        if problem:
            self.transcript.complain(problem)
        if self.session:
            self.session.status.recount()

    def _next_keys(self) -> list[Key]:
        if data := self.loop.wait(self._patience()):
            self._typed = time.monotonic()
            return self._keyboard.feed(data)
        return self._keyboard.flush() if time.monotonic() - self._typed >= ESCAPE_WAIT else []

    def _advance(self, keys: list[Key]) -> None:
        for key in keys:
            self.controls.press(key)
        unread = self.session and self.session.unread
        if keys or not unread or time.monotonic() - self._painted >= FRAME:
            for event in self.session.read() if self.session else ():
                self._show(event)
            self.outbox.advance()
            self._paint()

    def _patience(self) -> float | None:
        """How long to sleep if nothing happens. At rest, that is for ever."""
        if self._keyboard.undecided:
            return ESCAPE_WAIT
        if self.session and self.session.unread:
            return max(0, self._painted + FRAME - time.monotonic())
        animated = not self.dialog and (self.prompts.settling or (self.busy and not self.prompts.current))
        return TICK if animated else None

    def _show(self, event: Event) -> None:
        self.transcript.show(event)
        self.activity.follow(event)
        if isinstance(event, ApprovalRequested | QuestionAsked):
            self.prompts.add(approval(event) if isinstance(event, ApprovalRequested) else question(event))
            self.controls.call_user("needs your answer")
        elif isinstance(event, TurnFinished) and event.stop != "cancelled":
            if event.stop != "end_turn":
                self.composer.restore(self.outbox.take_back())
            if self.activity.seconds >= LONG_TURN and not self.outbox.queued:
                self.controls.call_user("has finished")

    def _paint(self) -> None:
        self._painted = time.monotonic()
        self.screen.measure()
        self.screen.paint(live_area(self))

    def _sign_off(self) -> None:
        self.errands.cancel()
        thread = self.session and self.session.thread
        if self.session:
            self.session.close()
        saved = thread and thread.state.messages and thread.journal_path
        unsent = self.composer.pastes.expand("\n".join(filter(None, (self.outbox.take_back(), self.composer.text))))
        self.transcript.sign_off(unsent, thread.id if thread and saved else "")
        self.screen.clear_live()


def _commands_of(thread: Thread) -> list[Option[str]]:
    from treadle.frontends.terminal.commands.table import completions

    return completions(thread)
