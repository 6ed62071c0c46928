"""What a command can do with the terminal app, from its own worker."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, TypeVar, cast

from treadle import CancelToken, Image, TreadleError
from treadle.errors import Cancelled
from treadle.events import PendingAnswer
from treadle.frontends.commands import CommandContext, Option, UndoScope
from treadle.frontends.terminal.commands import models, reading
from treadle.frontends.terminal.input.dialogs import Dialog
from treadle.frontends.terminal.input.pager import Pager, Section
from treadle.frontends.terminal.input.prompts import Prompt
from treadle.frontends.terminal.layout import dim, one_line, padded, width, wrapped
from treadle.frontends.terminal.session import Session
from treadle.journal.copies import copy_of

if TYPE_CHECKING:
    from treadle import Agent, Undo
    from treadle.frontends.terminal.app import App
    from treadle.host import ThreadClient, ThreadStatus, ThreadView

T = TypeVar("T")
Refresh = Callable[[], object] | None
REFRESH_SECONDS = 1


class TerminalContext(CommandContext):
    def __init__(self, app: App, cancel: CancelToken) -> None:
        self.app, self.cancel = app, cancel
        self.later = app.loop.post
        """The way to change the app, which only the screen's worker may."""
        self._answers = SimpleQueue[Any]()

    @property
    def session(self) -> Session:
        assert self.app.session
        return self.app.session

    @property
    def thread(self) -> ThreadClient:
        """The open thread, which is opened again if its process has ended."""
        if self.session.ended:
            self.switch(self.app.opener.join(self.view.id)[0], None, shown=self.session.shown)
        return self.session.client

    @property
    def view(self) -> ThreadView:
        return self.session.view

    @property
    def agent(self) -> Agent:
        return self.app.opener.agent

    @property
    def columns(self) -> int:
        return self.app.screen.columns

    def show(self, lines: Sequence[str]) -> None:
        """Show lines that are styled, and already safe."""
        self.later(lambda: self.app.scrollback.say(lines, self))

    def say(self, text: str) -> None:
        self.show(wrapped(text, self.columns))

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

    def pick(self, question: str, options: Sequence[Option[T]] | None, *, secret: bool = False) -> T:
        """The option that the user picks in a dialog. Closing that cancels the command."""
        if (answer := self._answer_to(Dialog(question, options, self._answers.put, secret))) is None:
            raise Cancelled
        return cast(T, answer)

    def pick_live(self, question: str, options: Callable[[], Sequence[Option[T]]]) -> T | None:
        """`pick`, among options that are listed again for as long as the dialog is open."""
        dialog = Dialog(question, options(), self._answers.put)
        return self._answer_to(dialog, lambda: self.later(partial(dialog.update, options())))

    def ask(self, question: str, *, secret: bool = False) -> str:
        return self.pick(question, None, secret=secret)

    def browse(
        self,
        title: str,
        sections: Sequence[Section],
        actions: dict[str, str],
        start: int,
        notice: str = "",
        refresh: Refresh = None,
    ) -> tuple[str, int] | None:
        """The key of the action that the user chose in a pager, and the index of its section."""
        return self._answer_to(Pager(title, sections, actions, self._answers.put, start, notice), refresh)

    def _answer_to(self, dialog: Dialog | Pager, refresh: Refresh = None) -> Any | None:
        self.later(lambda: setattr(self.app, "dialog", dialog))
        while not self.cancel.cancelled:
            with suppress(Empty):
                return self._answers.get(timeout=REFRESH_SECONDS if refresh else None)
            with suppress(TreadleError, OSError):  # the view stays as it was until the user closes it
                if refresh:
                    refresh()
            self.app.loop.wake()
        raise Cancelled

    def prompt(self, title: str, options: Sequence[Option[T]], *notes: str) -> T:
        """Ask what the user did not expect to be asked, without taking their keys."""
        reply = PendingAnswer[T]()
        self.later(lambda: self.app.prompts.add(Prompt(title, title, options, reply.send, *notes)))
        try:
            return reply.wait(self.cancel)
        finally:
            self.later(lambda: self.app.prompts.close(title))

    def show_diffs(self, of: str) -> None:
        reading.browse_diff(self, of)

    def ensure_model(self) -> None:
        thread = self.thread
        if not (self.view.model or thread.view().model):
            models.choose_first(self)

    def choose_undo_scope(self, plan: Undo) -> UndoScope:
        keep: tuple[str, ...] = ()
        while isinstance(scope := self.pick("What should go back?", _undo_scopes(plan, keep)), str):
            left = [Option(change.path, change.path) for change in plan.changes if change.path not in keep]
            keep += (self.pick("Keep which file as it is now?", left),)
        return scope

    def after_undo(self, prompt: str) -> None:
        self.draft(prompt)

    def draft(self, text: str) -> None:
        self.later(lambda: self.app.outbox.give_back(self.app.composer.pastes.collapse(text)))

    def send(self, text: str, images: Sequence[Image] = ()) -> None:
        """Send a message as the user."""
        self.app.outbox.images += images
        self.later(lambda: self.app.outbox.send(text))

    def switch(
        self,
        thread: ThreadClient,
        found: ThreadStatus | None,
        heading: str = "",
        *,
        shown: Iterable[str] = (),
        stop_jobs: bool = False,
    ) -> None:
        """Make `thread` the open one. A turn of the last goes on, and so `stop_jobs` holds only if that is at rest."""
        old, done = self.app.session, PendingAnswer[None]()
        self.later(partial(self.app.attach, Session(thread, self.app.loop, set(shown), found), heading))
        self.later(partial(done.send, None))
        done.wait(CancelToken())
        if old and (said := old.leave(stop=(stop_jobs and not old.running) or not old.view.journal_path)[0]):
            self.say("\n  ".join([f"In the thread that you left ({old.view.title}):", *said]))
        if not shown and self.view.journal_path and (copy := copy_of(self.view.journal_path)):
            self.say(f"This thread works in a copy, until /land or /discard: {copy.root}")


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
