"""Approvals and questions, from the moment they are asked until the first answer, in this process or a later one."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from treadle.kernel.cancel import CancelToken, PendingAnswer
from treadle.kernel.errors import JournalError, PromptClosedError, ToolError
from treadle.kernel.events import Answer, ApprovalRequested, Prompt, PromptClosed, QuestionAsked, StatusChanged
from treadle.kernel.messages import encodable, map_strings, new_id
from treadle.kernel.state import PromptAnswered, PromptOpened

if TYPE_CHECKING:
    from treadle.kernel.engine import Engine

SHOWN = ("tool", "subject", "reason", "rules", "choices", "diffs")


class Prompts:
    """A thread's open prompts, those that its last writer left included.

    A call that was left waiting runs from its start again, and is judged afresh. An answer that it was given holds
    only for the very same prompt, except that a denial always holds.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._open = {opened.prompt_id: _event(opened) for opened in engine.state.waiting}
        self._given: list[tuple[PromptOpened, PromptAnswered]] = []
        self._recorded: set[str] = set()
        self._lock = threading.Lock()

    def open(self) -> tuple[Prompt, ...]:
        """Those that wait for an answer, oldest first."""
        return tuple(prompt for prompt in self._open.copy().values() if prompt.reply.open)

    def ask(self, prompt: Prompt, cancel: CancelToken, *, resumable: bool) -> Any:
        """Journal and emit a prompt, and wait for its answer. If it is `resumable`, its call can start again."""
        engine = self._engine
        prompt = replace(map_strings(prompt, engine.redact), prompt_id=new_id())
        opened = _record(prompt)
        if resumable and (given := self._take_given(opened)):
            return Answer(given.choice, given.text) if opened.tool else given.text  # type: ignore[arg-type]
        so_far = (engine.turn.usage, tuple(engine.turn.denied)) if engine.turn and resumable else None
        with self._lock:  # whoever reads it in the journal may answer at once
            engine.record(replace(opened, so_far=so_far), durable=resumable)
            self._open[prompt.prompt_id] = prompt
        with self._shown(prompt):
            return prompt.reply.wait(cancel)

    def answer(self, prompt_id: str, answer: Answer | str | None) -> None:
        """Give a prompt its answer, which is in the journal when this returns."""
        with self._lock:
            prompt: Any = self._open.get(prompt_id)
            if prompt and prompt.reply.open:  # On a full disk this raises, and the prompt stays open.
                self._engine.record(self._answered(prompt, answer))
                self._recorded.add(prompt_id)
            if not (prompt and prompt.reply.send(answer)):
                raise PromptClosedError(f"Prompt {prompt_id} is not open: it has been answered or cancelled already.")
        self._close(prompt)

    def await_inherited(self, cancel: CancelToken) -> None:
        """Show again the prompts that the last writer left, and keep the answers for their calls."""
        inherited = tuple(self._open.copy().values())
        with self._shown(*inherited):
            for prompt in inherited:
                prompt.reply.wait(cancel)
                self._close(prompt)
        self._given = [(opened, given) for opened, given in self._engine.state.answers if given.choice or given.text]

    def forget_inherited(self) -> tuple[PromptOpened, ...]:
        self._open.clear()
        return self._engine.state.waiting

    def enforce_denial(self, call_id: str) -> None:
        """Raise `ToolError` for a call that was denied before a restart, and that the rules no longer ask about."""
        if any(opened.call_id == call_id and given.denies for opened, given in self._given):
            raise ToolError("Denied by the user.", "denied")

    def _take_given(self, asked: PromptOpened) -> PromptAnswered | None:
        for opened, given in self._given.copy():
            same = replace(opened, at=asked.at, prompt_id=asked.prompt_id, so_far=None) == asked
            if same or (opened.call_id == asked.call_id and given.denies):
                self._given.remove((opened, given))
                return given if same else replace(given, choice="deny")
        return None

    @contextmanager
    def _shown(self, *prompts: Prompt) -> Iterator[None]:
        engine = self._engine
        try:
            with engine.clock.paused():
                for event in (StatusChanged(engine.status), *prompts):
                    engine.emit(event)
                yield
        finally:
            for prompt in prompts:
                self._close(prompt)
            engine.emit(StatusChanged(engine.status))

    def _close(self, prompt: Prompt) -> None:
        with self._lock, suppress(JournalError):  # the call's own next record reports it
            given = self._answered(prompt, prompt.reply.close())
            if prompt.prompt_id not in self._open:
                return
            try:
                if prompt.prompt_id not in self._recorded:
                    self._engine.record(given)
            finally:
                del self._open[prompt.prompt_id]
        self._engine.emit(PromptClosed(given.prompt_id, given.choice, given.text))

    def _answered(self, prompt: Prompt, answer: object) -> PromptAnswered:
        choice, text = (answer.choice, answer.message) if isinstance(answer, Answer) else ("", answer or "")
        words = self._engine.redact(encodable(str(text)))
        return PromptAnswered(prompt_id=prompt.prompt_id, choice=str(choice), text=words)


def _record(prompt: Prompt) -> PromptOpened:
    if isinstance(prompt, QuestionAsked):
        shown: dict[str, Any] = {"subject": prompt.question, "choices": prompt.options}
    else:
        shown = {name: getattr(prompt, name) for name in SHOWN}
    return PromptOpened(prompt_id=prompt.prompt_id, call_id=prompt.call_id, **shown)


def _event(opened: PromptOpened) -> Prompt:
    if not opened.tool:
        return QuestionAsked(PendingAnswer(), opened.call_id, opened.subject, opened.choices, opened.prompt_id)
    shown = {name: getattr(opened, name) for name in SHOWN}
    return ApprovalRequested(PendingAnswer(), opened.call_id, prompt_id=opened.prompt_id, **shown)
