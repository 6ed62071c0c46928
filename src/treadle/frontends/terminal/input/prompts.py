"""Prompts that appear unasked: approvals and questions. They never take a key that was meant for the message.

Every character goes to the message, whatever is showing. A prompt acts only on the arrows and Enter, only once it has
been in sight for a moment, and only if the message is empty or was begun after that moment and names a choice.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from treadle import Answer, ApprovalRequested, QuestionAsked
from treadle.events import PendingAnswer
from treadle.frontends.commands import Option
from treadle.frontends.phrases import CHOICES, what_is_saved
from treadle.frontends.terminal.input.composer import Composer
from treadle.frontends.terminal.input.dialogs import Menu
from treadle.frontends.terminal.layout import bold, dim, hint, one_line, width, wrapped
from treadle.frontends.terminal.screen import Key

T = TypeVar("T")
SETTLE = 0.6
"""Seconds for which a prompt must be in sight, with nothing typed, before it listens."""


class Prompt(Generic[T]):
    def __init__(self, title: str, options: Sequence[Option[T]], reply: PendingAnswer[T], *notes: str) -> None:
        self.title, self.notes, self.reply = title, notes, reply
        self.from_words: Callable[[str], T] | None = None
        """The function that makes an answer of any typed text, if the prompt takes that."""
        self.labels = [option.label for option in options]
        self.menu = Menu([Option(o.value, f"{number}. {o.label}", o.detail) for number, o in enumerate(options, 1)])
        self._names = {str(index + 1): index for index in range(len(options))}
        for index, label in enumerate(self.labels):
            if label in ("Yes", "No"):
                self._names |= {label.lower(): index, label[0].lower(): index}

    def named(self, text: str) -> int | None:
        return self._names.get(text.strip().lower())


def approval(request: ApprovalRequested) -> Prompt[Answer]:
    options = [Option(Answer(choice), CHOICES[choice]) for choice in request.choices]
    return Prompt(f"Allow {request.tool}: {request.subject}", options, request.reply, *what_is_saved(request))


def question(asked: QuestionAsked) -> Prompt[str | None]:
    options = [Option[str | None](text, text or "Skip") for text in (*asked.options, None)]
    prompt = Prompt(asked.question, options, asked.reply)
    prompt.from_words = str
    return prompt


class Prompts:
    """The waiting prompts, shown one at a time above the message."""

    def __init__(self, composer: Composer, answered: Callable[[PendingAnswer[Any], str, str], object]) -> None:
        self._composer, self._answered = composer, answered
        self._waiting: deque[Prompt[Any]] = deque()
        self._quiet_since: float | None = None
        self._listening = self._aside = False

    def add(self, prompt: Prompt[Any]) -> None:
        self._waiting.append(prompt)

    @property
    def current(self) -> Prompt[Any] | None:
        while self._waiting and not self._waiting[0].reply.open:
            self._waiting.popleft()
            self.hide()
        return self._waiting[0] if self._waiting else None

    @property
    def settling(self) -> bool:
        return bool(self.current) and not self._listening and not self._composer.text

    def dismiss(self) -> None:
        """Refuse a prompt that no cancel reaches, such as a background job's."""
        if prompt := self.current:
            self._answered(prompt.reply, prompt.title, "Skip" if prompt.from_words else "No")
            prompt.reply.send(None if prompt.from_words else Answer("deny"))

    def hide(self) -> None:
        """Start the moment in sight again, as when a dialog has covered the prompt."""
        self._quiet_since, self._listening, self._aside = None, False, False

    def press(self, key: Key) -> bool:
        """Whether the key was the prompt's."""
        if not (prompt := self.current):
            return False
        if key.name == "s-tab":  # sets a half-written message aside
            self._listening = self._aside = not self._aside
            return True
        if key.name in ("text", "paste") and self._aside:
            self._listening = self._aside = False
        text = "" if self._aside else self._composer.text
        if not self._listening:
            self._quiet_since = None
            return False
        if key.name == "enter":
            return self._answer(prompt, text)
        return not text and key.name != "c-r" and prompt.menu.move(key)

    def rows(self, columns: int, *, titled: bool) -> list[str]:
        """The current prompt's rows. Painting them starts its moment in sight, and ends it."""
        if not (prompt := self.current):
            return []
        if self.settling:
            self._quiet_since = self._quiet_since or time.monotonic()
            self._listening = time.monotonic() - self._quiet_since >= SETTLE
        text = "" if self._aside else self._composer.text
        named = prompt.named(text) if self._listening else None
        prompt.menu.index = prompt.menu.index if named is None else named
        active = self._listening and (not text or named is not None)
        more = dim(f" (1 of {len(self._waiting)})") if len(self._waiting) > 1 else ""
        chosen = prompt.labels[prompt.menu.index]
        in_full = [chosen] if width(chosen) > columns - 6 else []  # the menu has one row for it
        notes = wrapped("\n".join([*in_full, *prompt.notes]), columns, "  ", cut_words=True)
        return [
            *(["", bold(one_line(prompt.title)) + more] if titled else [""]),
            *prompt.menu.rows(columns, active=active),
            *map(dim, notes),
            *hint(self._hint(prompt, active=active), columns),
        ]

    def _hint(self, prompt: Prompt[Any], *, active: bool) -> str:
        if self._listening and prompt.from_words:
            return "↑↓ move, or type your own answer · enter answer · esc cancel"
        if active:
            return "↑↓ or a number · enter answer · esc cancel"
        return "Your keys go to your message · shift+tab to answer first" if self._composer.text else "…"

    def _answer(self, prompt: Prompt[Any], text: str) -> bool:
        index = prompt.named(text) if text else prompt.menu.index
        if index is not None:
            value, label = prompt.menu.options[index].value, prompt.labels[index]
        elif prompt.from_words:
            value, label = prompt.from_words(self._composer.pastes.expand(text)), text
        else:
            self._quiet_since, self._listening = None, False
            return False
        if text:
            self._composer.text = ""
        self._answered(prompt.reply, prompt.title, label)
        prompt.reply.send(value)
        return True
