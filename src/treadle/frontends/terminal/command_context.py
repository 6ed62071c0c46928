"""What a command can do with the terminal app, from its own worker."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeVar

from treadle import CancelToken, ConfigError, Image
from treadle.errors import Cancelled
from treadle.events import Diff, Message, PendingAnswer, PlanUpdated, ReasoningDelta
from treadle.frontends.commands import CommandContext, Option, UndoScope
from treadle.frontends.terminal.commands import models
from treadle.frontends.terminal.input.dialogs import Dialog
from treadle.frontends.terminal.input.prompts import Prompt
from treadle.frontends.terminal.layout import dim, one_line, padded, width, wrapped
from treadle.frontends.terminal.render.calls import MAX_TAIL_CHARS, diff_lines

if TYPE_CHECKING:
    from treadle import Agent, Thread, Undo
    from treadle.frontends.terminal.app import App

T = TypeVar("T")
RECALLED_TURNS, RECALLED_MESSAGES = 5, 100


class TerminalContext(CommandContext):
    def __init__(self, app: App, cancel: CancelToken) -> None:
        self.app, self.cancel = app, cancel
        self.later = app.loop.post
        """The way to change the app, which only the screen's worker may."""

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
        """Show lines that are styled, and already safe."""
        self.later(lambda: self.app.scrollback.say(lines, self))

    def say(self, text: str) -> None:
        self.show(wrapped(text, self.columns))

    def echo(self, line: str) -> None:
        self.later(lambda: self.app.scrollback.echo(line))

    def table(self, rows: Sequence[tuple[str, str]]) -> None:
        """Show names and what they mean, side by side, or one under the other in a narrow window."""
        indent = max((width(one_line(name)) for name, _ in rows), default=0) + 4
        stacked = indent > self.columns // 2
        indent = 4 if stacked else indent
        for name, meaning in rows:
            label = f"  {one_line(name)}"
            lines = [" " * indent + dim(row) for row in wrapped(one_line(meaning), self.columns - indent)]
            beside = lines.pop(0).lstrip() if lines and not stacked else ""
            self.show([padded(label, indent) + beside if beside else label, *lines])

    def progress(self, output: str) -> None:
        self.app.commands.tail = (self.app.commands.tail + output)[-MAX_TAIL_CHARS:]

    def pick(self, question: str, options: Sequence[Option[T]] | None, *, secret: bool = False) -> T:
        """The option that the user picks in a dialog. Closing that cancels the command."""
        reply = PendingAnswer[T | None]()
        self.later(lambda: setattr(self.app, "dialog", Dialog(question, options, reply.send, secret)))
        if (answer := reply.wait(self.cancel)) is None:
            raise Cancelled
        return answer

    def ask(self, question: str, *, secret: bool = False) -> str:
        return self.pick(question, None, secret=secret)

    def prompt(self, title: str, options: Sequence[Option[T]]) -> T:
        """Ask what the user did not expect to be asked, without taking their keys."""
        reply = PendingAnswer[T]()
        self.later(lambda: self.app.prompts.add(Prompt(title, options, reply)))
        return reply.wait(self.cancel)

    def show_diffs(self, diffs: Sequence[Diff]) -> None:
        self.show(diff_lines(diffs, self.columns))

    def choose_model(self, problem: ConfigError) -> None:
        models.choose_first(self, problem)

    def choose_undo_scope(self, plan: Undo) -> UndoScope:
        keep: tuple[str, ...] = ()
        while isinstance(scope := self.pick("What should go back?", _undo_scopes(plan, keep)), str):
            left = [Option(change.path, change.path) for change in plan.changes if change.path not in keep]
            keep += (self.pick("Keep which file as it is now?", left),)
        return scope

    def after_undo(self, prompt: str) -> None:
        self.draft(prompt)

    def draft(self, text: str) -> None:
        self.later(lambda: self.app.composer.restore(self.app.composer.pastes.collapse(text)))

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
        messages = thread.state.messages if recall else ()
        shown = _recent(messages)
        events = [event for event in thread.recall(shown) if not isinstance(event, ReasoningDelta)]
        if messages and any(step.status != "completed" for step in thread.plan):
            events.append(PlanUpdated(thread.plan))

        def attach() -> None:
            self.app.attach(thread)
            self.app.scrollback.recall(heading, events, whole=len(shown) == len(messages))
            done.send(None)

        self.later(attach)
        done.wait(CancelToken())
        if old:
            old.thread.close()


def _recent(messages: Sequence[Message]) -> Sequence[Message]:
    tail = messages[-RECALLED_MESSAGES:]
    starts = [index for index, message in enumerate(tail) if message.role == "user" and message.kind == "said"]
    return tail[starts[-RECALLED_TURNS] :] if len(starts) > RECALLED_TURNS else tail


def _undo_scopes(plan: Undo, keep: tuple[str, ...]) -> list[Option[UndoScope | str]]:
    if not (plan.changes or plan.uncertain):
        return [Option(UndoScope(files=False), "The conversation")]
    but = f"keeping {', '.join(keep)}" if keep else ""
    options: list[Option[UndoScope | str]] = [
        Option(UndoScope(keep=keep), "The files and the conversation", but),
        Option(UndoScope(conversation=False, keep=keep), "Only the files", but),
        Option(UndoScope(files=False), "Only the conversation"),
    ]
    return [*options, Option("keep", "Keep a file out of it…")] if len(keep) + 1 < len(plan.changes) else options
