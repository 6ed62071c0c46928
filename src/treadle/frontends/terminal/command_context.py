"""What a command can do with the app. It runs on the command's worker, so asking the user simply blocks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

from treadle import Agent, Cancelled, CancelToken, Image, PendingAnswer, PlanStep, PlanUpdated, Thread
from treadle.frontends.terminal.device.cells import padded, width
from treadle.frontends.terminal.device.layout import wrapped
from treadle.frontends.terminal.device.style import dim, one_line
from treadle.frontends.terminal.input.dialogs import Dialog, Picker, Question
from treadle.frontends.terminal.input.menu import Option
from treadle.frontends.terminal.input.prompts import Prompt
from treadle.frontends.terminal.render.calls import KEPT_CHARACTERS

if TYPE_CHECKING:
    from treadle.frontends.terminal.app import App

T = TypeVar("T")


class CommandContext:
    def __init__(self, app: App, cancel: CancelToken) -> None:
        self.app, self.cancel = app, cancel

    def later(self, change: Callable[[], object]) -> None:
        """Anything that changes the app must go through this, since only the screen's worker may."""
        self.app.loop.post(change)

    @property
    def thread(self) -> Thread:
        assert self.app.session
        return self.app.session.thread

    @property
    def agent(self) -> Agent:
        return self.thread.agent

    @property
    def columns(self) -> int:
        return self.app.screen.columns

    def show(self, lines: Sequence[str]) -> None:
        """Lines that are styled, and already safe."""
        self.later(lambda: self.app.transcript.say(lines, self))

    def say(self, text: str) -> None:
        self.show(wrapped(text, self.columns))

    def echo(self, line: str) -> None:
        self.later(lambda: self.app.transcript.echo(line))

    def table(self, rows: Sequence[tuple[str, str]]) -> None:
        """Names and what they mean, side by side, or one under the other in a narrow window."""
        indent = max((width(one_line(name)) for name, _ in rows), default=0) + 4
        stacked = indent > self.columns // 2
        indent = 4 if stacked else indent
        for name, meaning in rows:
            label = f"  {one_line(name)}"
            lines = [" " * indent + dim(row) for row in wrapped(one_line(meaning), self.columns - indent)]
            beside = lines.pop(0).lstrip() if lines and not stacked else ""
            self.show([padded(label, indent) + beside if beside else label, *lines])

    def progress(self, output: str) -> None:
        self.app.errands.tail = (self.app.errands.tail + output)[-KEPT_CHARACTERS:]

    def pick(self, title: str, options: Sequence[Option[T]]) -> T:
        """Closing the dialog cancels the command."""
        reply = PendingAnswer[T | None]()
        return self._open(Picker(title, options, reply.send), reply)

    def ask(self, title: str, *, secret: bool = False) -> str:
        reply = PendingAnswer[str | None]()
        return self._open(Question(title, reply.send, secret=secret), reply)

    def prompt(self, title: str, options: Sequence[Option[T]]) -> T:
        """Ask what the user did not expect to be asked, without taking their keys."""
        reply = PendingAnswer[T]()
        self.later(lambda: self.app.prompts.add(Prompt(title, options, reply)))
        return reply.wait(self.cancel)

    def draft(self, text: str) -> None:
        composer = self.app.composer
        self.later(lambda: composer.restore(composer.pastes.collapse(text)))

    def send(self, text: str, images: Sequence[Image] = ()) -> None:
        """Send a message as the user."""
        outbox = self.app.outbox

        def send() -> None:
            outbox.images += images
            if not outbox.send(text):
                outbox.queued.append(text)

        self.later(send)

    def switch(self, thread: Thread, heading: str = "", *, recall: bool = True) -> None:
        """Make `thread` the open one, and close the last."""
        old, done = self.app.session, PendingAnswer[None]()
        plan = _open_plan(thread) if recall and thread.state.messages else ()

        def attach() -> None:
            self.app.attach(thread)
            self.app.transcript.recall(heading, thread.state.messages if recall else ())
            if plan:
                self.app.transcript.show(PlanUpdated(plan))
            done.send(None)

        self.later(attach)
        done.wait(CancelToken())
        if old:
            old.thread.close()

    def _open(self, dialog: Dialog, reply: PendingAnswer[T | None]) -> T:
        self.later(lambda: setattr(self.app, "dialog", dialog))
        if (answer := reply.wait(self.cancel)) is None:
            raise Cancelled
        return answer


def _open_plan(thread: Thread) -> tuple[PlanStep, ...]:
    from treadle import current_plan

    plan = current_plan(thread.state)
    return plan if any(step.status != "completed" for step in plan) else ()
