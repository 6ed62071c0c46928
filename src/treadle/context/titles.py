"""How a thread appears in lists. Its title is its first prompt, until a model or the user gives a better one."""

import threading
from contextlib import suppress

from treadle.context.compaction_plan import summary_model
from treadle.journal.threads import MAX_TITLE_CHARS, as_title, saved_title
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import Cancelled, ConfigError, TreadleError
from treadle.kernel.events import TitleChanged, TurnFinished
from treadle.kernel.messages import note
from treadle.kernel.provider import Request
from treadle.kernel.turn import Turn
from treadle.runtime.feature import Feature
from treadle.runtime.thread import ThreadContext

WATCHED_FRONTENDS = ("terminal", "acp")
INSTRUCTION = "Write a title of at most eight words for a conversation that begins as follows. Reply with it alone."


class Titles(Feature):
    def __init__(self, thread: ThreadContext) -> None:
        super().__init__(thread)
        self._unsaved = ""
        self._cancel = CancelToken()
        self._worker: threading.Thread | None = None

    @property
    def title(self) -> str:
        if self.thread.journal_path:
            return self.thread.agent.threads.get(self.thread.header.id).title
        return self._unsaved or as_title(self._first_prompt()) or "Untitled"

    def rename(self, title: str) -> None:
        if self.thread.journal_path:
            self.thread.agent.threads.rename(self.thread.header.id, title)
        elif not title.strip():
            raise ConfigError("A title cannot be empty.")
        self._unsaved = as_title(title)
        self.thread.emit(TitleChanged(self._unsaved))

    def after_turn(self, turn: Turn, result: TurnFinished) -> TurnFinished:
        """Ask for a title. Any sooner would delay the answer of a local model, which serves one request at a time."""
        thread = self.thread
        watched = thread.agent.face in WATCHED_FRONTENDS and not thread.parent
        if watched and thread.engine.state.turns == 1 and not self._named():
            prompt = self._first_prompt()
            thread.emit(TitleChanged(as_title(prompt) or "Untitled"))
            if len(prompt) > MAX_TITLE_CHARS and result.stop == "end_turn":  # a short prompt is its own best title
                self._worker = threading.Thread(target=self._generate, args=(prompt,), name="title", daemon=True)
                self._worker.start()
        return result

    def lasting_workers(self) -> list[threading.Thread]:
        return [self._worker] if self._worker else []

    def close(self) -> None:
        self._cancel.cancel()
        if self._worker:
            self._worker.join(1)

    def _generate(self, prompt: str) -> None:
        thread = self.thread
        with suppress(TreadleError, OSError, Cancelled):  # the first prompt stays the title
            request = Request(summary_model(thread), INSTRUCTION, [note(prompt[:2_000])], purpose="title")
            title = thread.engine.side_request(request, self._cancel).strip().partition("\n")[0].strip("\"'`*#. ")
            if title and not self._named():
                self.rename(title)

    def _named(self) -> bool:
        path = self.thread.journal_path
        return bool(saved_title(path) if path else self._unsaved)

    def _first_prompt(self) -> str:
        return next((m.text for m in self.thread.engine.state.messages if m.role == "user" and m.kind == "said"), "")
