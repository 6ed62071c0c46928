"""What a slash command needs of the front end that runs it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Generic, Protocol, TypeVar

from msgspec import Struct

from treadle import CancelToken, ConfigError
from treadle.events import Diff

if TYPE_CHECKING:
    from treadle import Thread, Undo

T = TypeVar("T")


class Option(Struct, Generic[T], frozen=True):
    value: T
    label: str
    detail: str = ""


class UndoScope(Struct, frozen=True):
    """What an undo takes back."""

    files: bool = True
    conversation: bool = True
    keep: tuple[str, ...] = ()


class CommandContext(Protocol):
    """A front end's ways to show and to ask. A command has a worker of its own, so asking simply blocks."""

    cancel: CancelToken

    @property
    def thread(self) -> Thread: ...

    def say(self, text: str) -> None: ...

    def show_diffs(self, diffs: Sequence[Diff]) -> None: ...

    def ask(self, question: str) -> str: ...

    def pick(self, question: str, options: Sequence[Option[T]]) -> T | None: ...

    def choose_model(self, problem: ConfigError) -> None:
        """Have the user give the thread a model that can be used, or raise `problem`."""

    def choose_undo_scope(self, plan: Undo) -> UndoScope:
        return UndoScope()

    def after_undo(self, prompt: str) -> None:
        """Follow up an undo. `prompt` is the user's message that it removed, if it went back to before a turn."""

    def ensure_model(self) -> None:
        try:
            self.thread.agent.models.resolve(self.thread.model.id)
        except ConfigError as problem:
            self.choose_model(problem)
