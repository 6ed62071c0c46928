"""Prompts that appear unasked: approvals and questions. They never take a key that was meant for the message.

Every character goes to the message, whatever is showing. A prompt acts only on the arrows and Enter, only once it has
been in sight for a moment, and only if the message is empty or was begun after that moment and names a choice.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

from treadle import Answer, ApprovalRequested, QuestionAsked
from treadle.frontends.commands import Option
from treadle.frontends.phrases import CHOICES, what_is_saved
from treadle.frontends.terminal.input.composer import Composer, is_command
from treadle.frontends.terminal.input.dialogs import Menu
from treadle.frontends.terminal.layout import bold, dim, hint, one_line, width, wrapped
from treadle.frontends.terminal.screen import Key

T = TypeVar("T")
PLAN = "plan"
"""The profile of plan mode, and the id of the prompt with which a plan ends."""
SETTLE = 0.6
"""Seconds for which a prompt must be in sight, with nothing typed, before it listens."""


class Prompt(Generic[T]):
    def __init__(
        self, id: str, title: str, options: Sequence[Option[T]], answer: Callable[[T], object], *notes: str
    ) -> None:
        self.id, self.title, self.notes, self.answer = id, title, notes, answer
        self.from_words: Callable[[str], T] | None = None
        """The function that makes an answer of any typed text, if the prompt takes that."""
        self.invitation = "type your own answer"
        self.labels = [option.label for option in options]
        self.menu = Menu([Option(o.value, f"{number}. {o.label}", o.detail) for number, o in enumerate(options, 1)])
        self._names = {str(index + 1): index for index in range(len(options))}
        for index, label in enumerate(self.labels):
            if label in ("Yes", "No"):
                self._names |= {label.lower(): index, label[0].lower(): index}

    def named(self, text: str) -> int | None:
        return self._names.get(text.strip().lower())


def prompt_for(asked: ApprovalRequested | QuestionAsked, answer: Callable[[Any], object]) -> Prompt[Any]:
    prompt: Prompt[Any]
    if isinstance(asked, QuestionAsked):
        replies = [Option(text, text or "Skip") for text in (*asked.options, None)]
        prompt = Prompt(asked.prompt_id, asked.question, replies, answer)
        prompt.from_words = str
    else:
        choices = [Option(Answer(choice), CHOICES[choice]) for choice in asked.choices]
        prompt = Prompt(asked.prompt_id, f"Allow {asked.tool}: {asked.subject}", choices, answer, *what_is_saved(asked))
        prompt.from_words, prompt.invitation = partial(Answer, "deny"), "type why not"
    return prompt


class Prompts:
    """The waiting prompts, shown one at a time above the message."""

    def __init__(self, composer: Composer, answered: Callable[[str, str, str], object]) -> None:
        self._composer, self._answered = composer, answered
        self._waiting: dict[str, Prompt[Any]] = {}
        self._quiet_since: float | None = None
        self._listening = self._aside = False

    def add(self, prompt: Prompt[Any]) -> None:
        self._waiting[prompt.id] = prompt

    def close(self, id: str, answer: str = "") -> None:
        """Take a prompt away if it is still there, and show the `answer` if it had one."""
        if self.current and self.current.id == id:
            self.hide()
        if (prompt := self._waiting.pop(id, None)) and answer:
            self._answered(id, prompt.title, answer)

    def clear(self) -> None:
        """Take away the thread's prompts. A command's own has its title as its id."""
        for prompt in [prompt for prompt in self._waiting.values() if prompt.id != prompt.title]:
            self.close(prompt.id)

    @property
    def current(self) -> Prompt[Any] | None:
        return next(iter(self._waiting.values()), None)

    @property
    def settling(self) -> bool:
        return bool(self.current) and not self._listening and not self._composer.text

    def dismiss(self) -> None:
        """Refuse a prompt that no cancel reaches, such as a background job's."""
        if prompt := self.current:
            refusal = next(at for at, label in enumerate(prompt.labels) if label in ("No", "Skip"))
            self.close(prompt.id, prompt.labels[refusal])
            prompt.answer(prompt.menu.options[refusal].value)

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
            return f"↑↓ move, or {prompt.invitation} · enter answer · esc cancel"
        if active:
            return "↑↓ or a number · enter answer · esc cancel"
        return "Your keys go to your message · shift+tab to answer first" if self._composer.text else "…"

    def _answer(self, prompt: Prompt[Any], text: str) -> bool:
        index = prompt.named(text) if text else prompt.menu.index
        if index is not None:
            value, label = prompt.menu.options[index].value, prompt.labels[index]
        elif prompt.from_words and not is_command(text):
            value, label = prompt.from_words(self._composer.pastes.expand(text)), text
        else:
            self._quiet_since, self._listening = None, False
            return False
        if text:
            self._composer.text = ""
        self.close(prompt.id, label)
        prompt.answer(value)
        return True
