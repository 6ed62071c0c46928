"""A thread as the library's user sees it."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, Self, TypeVar

from treadle.config.settings import Settings
from treadle.kernel.bus import Listener, Subscription
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import ConfigError
from treadle.kernel.events import Activity, ApprovalRequested, Event, QuestionAsked, TurnFinished, TurnStarted, Warned
from treadle.kernel.messages import Content, Image, Message, Text, new_id, note
from treadle.kernel.prompts import Answer, Reply
from treadle.kernel.state import State
from treadle.kernel.tool import Tool
from treadle.kernel.turn import Turn
from treadle.scope import F, Scope

T = TypeVar("T")
Images = Sequence[Image | str | os.PathLike[str]]
LONGEST_PROMPT = 10_000_000


class Thread:
    """One conversation. Every method may be called from any worker."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.id = scope.header.id
        self.face = scope.header.face
        self._engine = scope.engine
        self._engine.bus.listen(self._answer_prompts)

    @property
    def settings(self) -> Settings:
        return self.scope.settings

    @property
    def state(self) -> State:
        return self._engine.state

    @property
    def status(self) -> Activity:
        return self._engine.status

    def feature(self, kind: type[F]) -> F:
        """One of the thread's capabilities, such as `Jobs` or `Compaction`."""
        return self.scope.feature(kind)

    def run(self, prompt: str = "", *, images: Images = (), output: Any = None) -> TurnFinished:
        """Run a turn to its end. With no prompt, go on with the turn that was interrupted."""
        with closing(self.stream(prompt, images=images, output=output)) as events:
            for event in events:
                if isinstance(event, Warned):
                    _log(event.message)
        assert isinstance(event, TurnFinished)
        return event

    def stream(self, prompt: str = "", *, images: Images = (), output: Any = None) -> Generator[Event, None, None]:
        """Run a turn, and yield its events. Leaving early cancels it."""
        with self.events() as events:
            turn = self.send(prompt, images=images, output=output)
            ours = self._engine.turn in (None, turn)
            try:
                for event in events:
                    if isinstance(event, TurnStarted):
                        ours = event.turn_id == turn.id
                    if isinstance(event, TurnFinished):
                        if event.turn_id == turn.id:
                            yield event
                            return
                    elif ours:
                        yield event
            finally:
                if turn.result.open:
                    turn.cancel.cancel()
                    turn.result.wait(CancelToken())

    def send(self, prompt: str = "", *, images: Images = (), output: Any = None, interrupt: bool = False) -> Turn:
        """Queue a turn, and return at once. With `interrupt`, the running turn ends after its current step."""
        self._announce()
        content = self._content(prompt, images)
        running = self._engine.turn
        messages = [Message(new_id(), "user", content)] if content else self._continuation()
        turn = self._engine.submit(Turn(self._engine, messages, output=output))
        if interrupt and running:
            running.yielding = True
        return turn

    def steer(self, text: str, *, images: Images = (), turn_id: str | None = None) -> None:
        """Add input to the running turn at its next step, or raise `SteerRefused`."""
        self._engine.steer(Message(new_id(), "user", self._content(text, images), "steer"), turn_id)

    def cancel(self) -> None:
        """Cancel the running turn and any that wait. It returns at once."""
        self._engine.cancel()

    def configure(self, *, tools: Sequence[Tool] | None = None, **settings: Any) -> None:
        """Change settings, or replace the user's tools, from the next step on."""
        if settings:
            self.scope.configure(**settings)
        if tools is not None:
            self._engine.change(lambda: setattr(self.scope.toolbox, "own", {tool.name: tool for tool in tools}))

    def events(self) -> Subscription:
        """Every event from now on, across turns. Read it or close it: an unread backlog holds the model back."""
        subscription = self._engine.bus.subscribe()
        self._announce()
        return subscription

    def listen(self, listener: Listener) -> Callable[[], None]:
        """Call `listener` on the worker that emits each event, so it must be quick. Returns what stops that."""
        return self._engine.bus.listen(listener)

    def close(self) -> None:
        """Cancel what runs, stop every process that the thread started, and release its journal."""
        self._engine.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _announce(self) -> None:
        unheard, self.scope.unheard = self.scope.unheard, None
        for event in unheard or ():
            self._engine.emit(event)

    def _content(self, text: str, images: Images) -> tuple[Content, ...]:
        if len(text) > LONGEST_PROMPT:
            raise ConfigError(f"A prompt may hold {LONGEST_PROMPT:,} characters. Put the text in a file, and name it.")
        words = (Text(text.encode(errors="replace").decode()),) if text.strip() else ()
        return (*words, *(image if isinstance(image, Image) else self._image(Path(image)) for image in images))

    def _image(self, path: Path) -> Image:
        from treadle.tools.images import load_image

        return load_image(self.scope.cwd / path.expanduser())

    def _continuation(self) -> list[Message]:
        state = self.state
        if not state.messages or (state.last_stop == "end_turn" and not state.turn_id):
            raise ConfigError("The prompt is empty, and there is no interrupted turn to go on with.")
        return [note("Go on from where you stopped.")] if state.messages[-1].role == "assistant" else []

    def _answer_prompts(self, event: Event) -> None:
        agent = self.scope.agent
        if isinstance(event, ApprovalRequested) and (on_approval := agent.on_approval):
            self._answer(event.reply, lambda: _as_answer(on_approval(event)), Answer("deny"))
        elif isinstance(event, QuestionAsked) and (on_question := agent.on_question):
            self._answer(event.reply, lambda: on_question(event), None)

    def _answer(self, reply: Reply[T], decide: Callable[[], T], on_failure: T) -> None:
        """The user's callback gets its own worker, so that a cancel need not wait for it."""

        def work() -> None:
            try:
                reply.send(decide())
            finally:
                reply.send(on_failure)

        threading.Thread(target=work, name="prompt", daemon=True).start()


def _as_answer(answer: Answer | bool) -> Answer:
    return answer if isinstance(answer, Answer) else Answer("once" if answer is True else "deny")


def _log(warning: str) -> None:
    import logging

    logging.getLogger("treadle").warning("%s", warning)
