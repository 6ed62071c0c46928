"""Puts the app's parts together, and runs its loop: wait, take keys, take events, paint."""

from __future__ import annotations

import argparse
import gc
import os
import re
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack, redirect_stderr, suppress
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from treadle import CancelToken, Event, TreadleError, events
from treadle.errors import Cancelled
from treadle.frontends.commands import Option
from treadle.frontends.phrases import CHOICES
from treadle.frontends.terminal.controls import Controls
from treadle.frontends.terminal.input.composer import Completion, Composer
from treadle.frontends.terminal.input.dialogs import Dialog
from treadle.frontends.terminal.input.pager import Pager
from treadle.frontends.terminal.input.prompts import PLAN, Prompts, prompt_for
from treadle.frontends.terminal.loop import Loop, StderrCapture
from treadle.frontends.terminal.outbox import STARTS_A_TURN, CommandRunner, Outbox
from treadle.frontends.terminal.render.live import Painter
from treadle.frontends.terminal.render.scrollback import Remark, Scrollback
from treadle.frontends.terminal.render.status import TICK, ActivityLine
from treadle.frontends.terminal.screen import ESCAPE_WAIT, Key, Keyboard, Screen, Tty

if TYPE_CHECKING:
    from treadle.frontends.terminal.command_context import TerminalContext
    from treadle.frontends.terminal.opener import ThreadOpener
    from treadle.frontends.terminal.session import Session
    from treadle.frontends.terminal.surroundings import Surroundings

FRAME = 1 / 30
"""The least time between two frames that no key caused."""
LONG_TURN = 15
EXIT_WAIT = 2
"""Seconds to wait for an idle host to exit, so that the next command in the shell finds the thread free."""


class App:
    opener: ThreadOpener
    surroundings: Surroundings
    """Both are there once `session` is."""

    def __init__(self, tty: Tty, screen: Screen, loop: Loop, options: argparse.Namespace) -> None:
        self.tty, self.screen, self.loop = tty, screen, loop
        self._options = options
        self.scrollback = Scrollback(self.screen)
        self.activity = ActivityLine()
        self.composer = Composer(Completion(self.loop))
        self.prompts = Prompts(self.composer, self.scrollback.answered)
        self.dialog: Dialog | Pager | None = None
        self.controls = Controls(self)
        self.outbox = Outbox(self, " ".join(options.prompt))
        self.commands = CommandRunner(self.loop, self._command_ended)
        self.session: Session | None = None
        """The open thread. None until it has opened, which happens behind the first prompt."""
        self.at_exit = ExitStack()
        self._quitting: Dialog | None = None
        self._keyboard, self._painter = Keyboard(), Painter(self)
        self._stopping, self._shortcut = False, ""
        self._starts_turn = self._cancels_turn = False
        """Whether the running command queues a turn, and whether that is to be cancelled once it surely has."""
        self._painted = self._typed = 0.0

    @property
    def busy(self) -> bool:
        return self.commands.busy or bool(self.session and (self.session.running or self.session.calling))

    @property
    def working(self) -> bool:
        """Whether to show the spinner, which a quick command does not get."""
        if self.dialog or self.prompts.current:
            return False
        return bool(self.session and self.session.running) or (self.commands.busy and self.activity.seconds > 0.4)

    def run(self, typed_early: bytes) -> int:
        self.loop.on_signal(signal.SIGWINCH, self.screen.invalidate)
        self.loop.on_signal(signal.SIGCONT, self.tty.take)
        with self.at_exit, redirect_stderr(StderrCapture(self.loop, self.scrollback.quote)):
            self.start(self._start_up, "Starting")
            try:
                self._advance(self._keyboard.feed(typed_early))
                while self.loop.exit_code is None:
                    self._advance(self._next_keys())
            finally:
                self._sign_off()
        return self.loop.exit_code

    def start(self, work: Callable[[TerminalContext], object], verb: str) -> None:
        def run(cancel: CancelToken) -> None:
            from treadle.frontends.terminal.command_context import TerminalContext

            try:
                work(TerminalContext(self, cancel))
            finally:
                if self.session:  # it may have changed the history, or made a model usable
                    self.session.refresh()

        if not (self.session and self.session.running):
            self.activity.start(verb)
        self.commands.start(run)

    def run_command(self, line: str, *, echo: bool = True) -> None:
        self.start(lambda context: _commands("table").run(context, line, echo=echo), "Running")
        self._starts_turn = bool(re.match(STARTS_A_TURN, line))

    def shortcut(self, line: str) -> None:
        """Run the command that a key stands for, as soon as no other runs."""
        self._shortcut = line if self.commands.busy else ""
        if line and not self._shortcut:
            self.run_command(line, echo=False)

    def attach(self, session: Session, heading: str) -> None:
        self.session = session
        self.surroundings.look(session.view)
        self.scrollback.show(Remark(heading and f"── {heading} ──", ends_calls=True))
        self.composer.completion.folder = session.view.cwd
        self.composer.completion.list_commands = lambda: _commands("table").completions(session.client)

    def hear(self, news: str) -> None:
        """Show what has changed around the open thread. Any worker may call this."""
        self.loop.post(lambda: self.scrollback.show(Remark(news)))
        if news:
            self.loop.post(lambda: self.controls.call_user("has news of another thread"))

    def interrupt(self) -> None:
        """Stop the command, or else the turn. What was waiting is held, since it may no longer make sense."""
        if self.busy:
            self.outbox.hold()
        if self.commands.busy and (self.session or self.prompts.current):
            self.commands.cancel()
            self._cancels_turn = self._starts_turn
        elif not self.busy and self.prompts.current:
            self.prompts.dismiss()
        elif self.session and not self.session.ended:  # a turn runs before its first event is read
            self.session.call(self.session.client.cancel, self.outbox.hold_dropped, self.scrollback.complain)

    def quit(self) -> None:
        """Leave. If that would leave a turn running, first ask whether it should."""
        if self.session and self.session.running and self.session.view.hosted:
            options = [Option(False, "Leave it running", "treadle attach brings it back"), Option(True, "Stop it")]
            self.dialog = self._quitting = Dialog("A turn is running", options, self.leave)
        else:
            self.leave(True)

    def leave(self, stop: bool | None) -> None:
        """End the app, and if `stop`, the thread's turn and jobs. With None, stay after all."""
        if stop is not None:
            self._stopping = stop
            self.loop.quit()

    def suspend(self) -> None:
        self.screen.clear_live()
        with self.tty.lent():
            os.killpg(0, signal.SIGTSTP)
        self.screen.invalidate()

    def _start_up(self, context: TerminalContext) -> None:
        try:
            from treadle.frontends.terminal.start_up import start_up

            start_up(context, self._options)
        except BaseException as error:
            if self.session:
                raise
            self.loop.post(partial(self._fail, error))  # with no thread there is no app
        finally:
            gc.freeze()
            gc.enable()

    def _fail(self, error: BaseException) -> None:
        if not isinstance(error, Cancelled):
            raise error
        self.loop.quit(130)

    def _command_ended(self, problem: str | None) -> None:
        if problem is not None:
            self.outbox.hold()
        if problem:
            self.scrollback.complain(problem)
        if self._cancels_turn:
            self.interrupt()
        self._starts_turn = self._cancels_turn = False
        if self.session:
            self._read(self.session)
            self.surroundings.look()
            self.shortcut(self._shortcut)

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
            if self.session:
                self._read(self.session)
            self.outbox.advance()
            self._painted = time.monotonic()
            self._painter.paint()

    def _patience(self) -> float | None:
        """How long to sleep if nothing happens. At rest, that is for ever."""
        if self._keyboard.undecided:
            return ESCAPE_WAIT
        if self.session and self.session.unread:
            return max(0, self._painted + FRAME - time.monotonic())
        animated = not self.dialog and (self.prompts.settling or (self.busy and not self.prompts.current))
        return TICK if animated else None

    def _read(self, session: Session) -> None:
        for event in session.read():
            self.scrollback.show(event)
            self.activity.follow(event)
            self._react(session, event)
        if session.answer and not self.busy:
            plan, session.answer = session.answer, ""
            if session.view.profile == PLAN and not self.outbox.waiting:
                _commands("planning").offer(self, plan)
        if self.dialog and self.dialog is self._quitting and not session.running:  # nothing is left to ask
            self.leave(True)
        if session.turn:
            self.activity.began = session.began

    def _react(self, session: Session, event: Event | Remark) -> None:
        match event:
            case events.ApprovalRequested() | events.QuestionAsked():
                self.prompts.add(prompt_for(event, partial(self._answer, session, event)))
                self.controls.call_user("needs your answer")
            case events.PromptClosed() if answer := event.text or CHOICES.get(event.choice):
                self.prompts.close(event.prompt_id, f"Answered elsewhere: {answer}")
            case events.PromptClosed():
                self.prompts.close(event.prompt_id)
            case Remark(ends_calls=True):
                self.prompts.clear()
            case events.TurnStarted() | events.SettingsChanged():
                self.prompts.close(PLAN)
            case events.TurnFinished():
                self.surroundings.look()
                if event.stop not in ("end_turn", "cancelled"):
                    self.outbox.hold()
                if self.activity.seconds >= LONG_TURN and event.stop != "cancelled" and not session.queued:
                    self.controls.call_user("has finished")

    def _answer(self, session: Session, asked: events.ApprovalRequested | events.QuestionAsked, answer: Any) -> None:
        def failed(problem: str) -> None:
            self.scrollback.complain(problem)
            if asked.reply.open and not session.ended:
                self._react(session, asked)

        session.call(partial(session.client.answer, asked.prompt_id, answer), str, failed)

    def _sign_off(self) -> None:
        self.commands.cancel()
        said, command = list[str](), ""
        if session := self.session:
            view, stop = session.view, self._stopping or not session.view.journal_path
            said, dropped = session.leave(stop=stop)
            self.loop.wait(0)  # for what its last calls gave back
            self.outbox.hold_dropped(dropped)
            if session.running and not (stop and view.hosted) and view.journal_path:
                command = f"treadle attach {view.id}"
            elif view.journal_path:
                command = f"treadle --resume {view.id}" if view.turns or session.shown else ""
                with suppress(TreadleError, OSError):
                    self.opener.background.wait(view.id, EXIT_WAIT)
        self.outbox.hold()
        unsent = self.composer.pastes.expand("\n".join(filter(None, (*self.outbox.held, self.composer.text))))
        self.scrollback.sign_off(said, unsent, command)
        self.screen.clear_live()


def _commands(name: str) -> ModuleType:
    """A module of commands. They load when the first is needed."""
    return import_module(f"treadle.frontends.terminal.commands.{name}")
