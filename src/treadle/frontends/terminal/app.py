"""Puts the app's parts together, and runs its loop: wait, take keys, take events, paint."""

from __future__ import annotations

import argparse
import os
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack, redirect_stderr
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from treadle import ApprovalRequested, CancelToken, Event, QuestionAsked, TurnFinished
from treadle.errors import Cancelled
from treadle.frontends.terminal.controls import Controls
from treadle.frontends.terminal.input.composer import Completion, Composer
from treadle.frontends.terminal.input.dialogs import Dialog
from treadle.frontends.terminal.input.prompts import Prompts, approval, question
from treadle.frontends.terminal.layout import dim, fit, flowed, one_line, unstyled
from treadle.frontends.terminal.loop import Loop, StderrCapture
from treadle.frontends.terminal.render.calls import TAIL_ROWS, output_lines
from treadle.frontends.terminal.render.scrollback import Scrollback
from treadle.frontends.terminal.render.status import TICK, ActivityLine
from treadle.frontends.terminal.screen import ESCAPE_WAIT, INVITATION, Key, Keyboard, Panel, Screen, Tty, stack
from treadle.frontends.terminal.session import CommandRunner, Outbox, TerminalSession

if TYPE_CHECKING:
    from treadle import Thread
    from treadle.frontends.terminal.command_context import TerminalContext

FRAME = 1 / 30
"""The least time between two frames that no key caused."""
LONG_TURN = 15
MAX_WAITING_ROWS = 4


class App:
    def __init__(self, tty: Tty, screen: Screen, loop: Loop, options: argparse.Namespace) -> None:
        self.tty, self.screen, self.loop = tty, screen, loop
        self._options = options
        self.scrollback = Scrollback(self.screen)
        self.activity = ActivityLine()
        self.composer = Composer(Completion(self.loop))
        self.prompts = Prompts(self.composer, self.scrollback.answered)
        self.dialog: Dialog | None = None
        self.controls = Controls(self)
        self.outbox = Outbox(self, " ".join(options.prompt))
        self.commands = CommandRunner(self.loop, self._command_ended)
        self.session: TerminalSession | None = None
        """The open thread. None until the agent has loaded, which happens behind the first prompt."""
        self.at_exit = ExitStack()
        self._keyboard = Keyboard()
        self._painted = self._typed = 0.0

    @property
    def busy(self) -> bool:
        return self.commands.busy or bool(self.session and self.session.running)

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

            work(TerminalContext(self, cancel))

        if not self.busy:
            self.activity.start(verb)
        self.commands.start(run)

    def run_command(self, line: str) -> None:
        self.start(lambda context: _table().run(context, line), "Running")

    def attach(self, thread: Thread) -> None:
        if self.session:
            self.session.events.close()
        self.session = TerminalSession(thread, self.loop)
        self.screen.theme.setting = thread.settings.theme
        self.composer.completion.folder = thread.cwd
        self.composer.completion.list_commands = lambda: _table().completions(thread)

    def interrupt(self) -> None:
        """Stop what runs. What was waiting goes back to the user, since it may no longer make sense."""
        if self.busy:
            self.composer.restore(self.outbox.take_back())
            if self.session or self.prompts.current:
                self.commands.cancel()
        else:
            self.prompts.dismiss()
        if self.session:  # a turn that a command has just queued runs before its first event is read
            self.session.thread.cancel()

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

    def _fail(self, error: BaseException) -> None:
        if not isinstance(error, Cancelled):
            raise error
        self.loop.quit(130)

    def _command_ended(self, problem: str | None) -> None:
        if problem is not None:  # what was queued behind it may have counted on it
            self.composer.restore(self.outbox.take_back())
        if problem:
            self.scrollback.complain(problem)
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
        unread = self.session and self.session.events.unread
        if keys or not unread or time.monotonic() - self._painted >= FRAME:
            if self.session:
                for event in self.session.read():
                    self._show(event)
            self.outbox.advance()
            self._painted = time.monotonic()
            self.screen.measure()
            self.screen.paint(_live_area(self))

    def _patience(self) -> float | None:
        """How long to sleep if nothing happens. At rest, that is for ever."""
        if self._keyboard.undecided:
            return ESCAPE_WAIT
        if self.session and self.session.events.unread:
            return max(0, self._painted + FRAME - time.monotonic())
        animated = not self.dialog and (self.prompts.settling or (self.busy and not self.prompts.current))
        return TICK if animated else None

    def _show(self, event: Event) -> None:
        self.scrollback.show(event)
        self.activity.follow(event)
        if isinstance(event, ApprovalRequested | QuestionAsked):
            self.prompts.add(approval(event) if isinstance(event, ApprovalRequested) else question(event))
            self.controls.call_user("needs your answer")
        elif isinstance(event, TurnFinished) and event.stop != "cancelled":
            if event.stop != "end_turn":
                self.composer.restore(self.outbox.take_back())
            if self.activity.seconds >= LONG_TURN and not self.outbox.queued:
                self.controls.call_user("has finished")

    def _sign_off(self) -> None:
        self.commands.cancel()
        thread = self.session and self.session.thread
        if self.session:
            self.session.events.close()
        saved = thread and thread.state.messages and thread.journal_path
        unsent = self.composer.pastes.expand("\n".join(filter(None, (self.outbox.take_back(), self.composer.text))))
        self.scrollback.sign_off(unsent, thread.id if thread and saved else "")
        self.screen.clear_live()


def _table() -> ModuleType:
    """The table of commands, which loads when the first is typed."""
    return import_module("treadle.frontends.terminal.commands.table")


def _live_area(app: App) -> Panel:
    """The live area, from the top: what is streaming, what waits, and what takes the keys."""
    columns, height = app.screen.columns, app.screen.height
    if app.dialog:
        below = stack([""], app.dialog.panel(columns))
    else:
        notices = [*_doing(app, columns), *_waiting(app)]
        placeholder = unstyled(flowed(_placeholder(app).split(" · "), columns - 2)[0])
        message = app.composer.panel(columns, max(1, min(10, height // 3)), placeholder)
        below = stack(notices, message, _footer(app, columns))
    tail = [dim(line) for line in output_lines(app.commands.tail)[-2 * TAIL_ROWS :]]
    above = app.scrollback.live(max(2, height - len(below.rows) - 2), with_calls=not app.prompts.current)
    rows, caret = stack(above, tail, below)
    return Panel([fit(row, columns) for row in rows], caret)


def _doing(app: App, columns: int) -> list[str]:
    if prompt := app.prompts.current:  # its title is needed only if other output has come between
        return app.prompts.rows(columns, titled=not app.scrollback.ends_with(prompt.reply))
    return ["", app.activity.row(columns)] if app.working else []


def _waiting(app: App) -> list[str]:
    steering = app.session.steering if app.session else []
    rows = [dim(f"  ↳ at the next step: {one_line(text)}") for text in steering[-MAX_WAITING_ROWS:]]
    return rows + [dim(f"  ↳ queued: {one_line(text)}") for text in app.outbox.queued[-MAX_WAITING_ROWS:]]


def _placeholder(app: App) -> str:
    if app.prompts.current:
        return "Answer above, or write a message"
    if app.outbox.queued:
        return "↑ edits the queued message"
    if app.session and app.session.running:
        return "Enter steers this turn · tab queues a message for the next"
    return INVITATION


def _footer(app: App, columns: int) -> list[str]:
    if menu := app.composer.completion.menu.rows(columns):
        return menu
    if hint := app.controls.hint:
        return [f"  {hint}"]
    return app.session.status.rows(columns) if app.session else [""]
