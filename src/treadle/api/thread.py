"""A thread as the library's user sees it."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar

import msgspec

from treadle.base.config.settings import SandboxMode, Settings
from treadle.context.titles import Titles
from treadle.kernel.approvals import Answer, PendingAnswer
from treadle.kernel.bus import Listener, Subscription
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import Cancelled, ConfigError, ToolError
from treadle.kernel.events import Activity, ApprovalRequested, Event, QuestionAsked, ToolStarted, TurnFinished, Warned
from treadle.kernel.messages import Content, Diff, Image, Message, Text, ToolCall, encodable, new_id, note
from treadle.kernel.provider import Model
from treadle.kernel.state import State
from treadle.kernel.tool import Call, Tool
from treadle.kernel.turn import Turn
from treadle.runtime.budget import Budget
from treadle.runtime.thread import F, ThreadContext
from treadle.runtime.toolbox import Function, as_tools
from treadle.runtime.undo.checkpoints import Checkpoints

if TYPE_CHECKING:
    from treadle.checkpoints.values import Undo, Where

T = TypeVar("T")
Picture = Image | str | os.PathLike[str]
Images = Picture | Sequence[Picture]
LONGEST_PROMPT = 10_000_000


class Thread:
    """One conversation. Every method may be called from any worker."""

    def __init__(self, scope: ThreadContext) -> None:
        self.scope = scope
        self.id = scope.header.id
        self.face = scope.header.face
        self._engine = scope.engine
        self._engine.bus.listen(self._answer_prompts)
        self.cwd, self.workspace, self.journal_path = scope.cwd, scope.workspace, scope.journal_path
        self.agent, self.records, self.redact = scope.agent, scope.records, scope.redact

    @property
    def model(self) -> Model:
        return self.scope.model

    @property
    def profile(self) -> str:
        return self.scope.profile_name

    @property
    def sandbox_mode(self) -> SandboxMode:
        return self.scope.sandbox_mode

    @property
    def turn(self) -> Turn | None:
        return self._engine.turn

    @property
    def title(self) -> str:
        return self.feature(Titles).title

    def rename(self, title: str) -> None:
        self.feature(Titles).rename(title)

    def check(self) -> None:
        self.scope.setup()
        self.feature(Budget).check()

    def describe(self, call: ToolCall) -> ToolStarted:
        """The event that announced a call of the history."""
        arguments = msgspec.json.decode(call.arguments)
        with suppress(ToolError):
            tool, meant = self.scope.toolbox.resolve(call.name, arguments)
            known = Call(Turn(self._engine), call.id, tool, tool.validate(meant))
            return ToolStarted(call.id, tool.name, meant, tool.traits.kind, known.title, known.paths)
        return ToolStarted(call.id, call.name, arguments)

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
                log_warning(event)
        assert isinstance(event, TurnFinished)
        return event

    def stream(self, prompt: str = "", *, images: Images = (), output: Any = None) -> Generator[Event, None, None]:
        """Run a turn, and yield its events. Leaving early cancels it."""
        turn, events = self.follow(prompt, images, output)
        finished = False
        try:
            with events:
                while not finished:
                    finished = isinstance(event := next(events), TurnFinished)
                    yield event
        finally:
            if not finished:
                turn.cancel.cancel()
                turn.wait()

    def send(self, prompt: str = "", *, images: Images = (), output: Any = None, interrupt: bool = False) -> Turn:
        """Queue a turn, and return at once. With `interrupt`, the running turn ends after its current step."""
        running = self._engine.current
        turn = self._submit(self._turn(prompt, images, output))
        if interrupt and running:
            running.yielding = True
        return turn

    def follow(
        self, prompt: str, images: Images, output: Any, wake: Callable[[], object] | None = None
    ) -> tuple[Turn, Subscription]:
        """Queue a turn, and subscribe to its events alone. `wake` is called when there is more to read."""
        turn = self._turn(prompt, images, output)

        def is_ours(event: Event) -> bool:
            return event.turn_id == turn.id if isinstance(event, TurnFinished) else self._engine.turn in (None, turn)

        events = self._engine.bus.subscribe(is_ours, wake)
        try:
            return self._submit(turn), events
        except BaseException:
            events.close()
            raise

    def steer(self, text: str, *, images: Images = (), turn_id: str | None = None) -> None:
        """Add input to the running turn at its next step, or raise `SteerRefused`."""
        self._engine.steer(Message(new_id(), "user", self._content(text, images), "steer"), turn_id)

    def cancel(self) -> None:
        """Cancel the running turn and any that wait. It returns at once."""
        self._engine.cancel()

    def configure(self, *, tools: Sequence[Tool | Function] | None = None, **settings: Any) -> None:
        """Change settings, or replace the user's tools, from the next step on."""
        if settings:
            self.scope.configure(**settings)
        if tools is not None:
            self._engine.change(partial(setattr, self.scope.toolbox, "own", as_tools(tools)))

    def undo(self, to: Where | None = None, **options: Any) -> Undo:
        """Go back to before the last turn, or before `to`. The options are those of `Checkpoints.undo`."""
        return self.feature(Checkpoints).undo(to, **options)

    def redo(self, **options: Any) -> Undo:
        """Reverse the last undo."""
        return self.feature(Checkpoints).redo(**options)

    def diff(self, of: Where | None = None) -> list[Diff]:
        """What the thread changed, or one of its turns or steps."""
        return self.feature(Checkpoints).diff(of)

    def events(self, wake: Callable[[], object] | None = None) -> Subscription:
        """Every event from now on, across turns. Read it or close it: an unread backlog holds the model back."""
        subscription = self._engine.bus.subscribe(wake=wake)
        self._announce()
        return subscription

    def listen(self, listener: Listener) -> Callable[[], object]:
        """Call `listener` on the worker that emits each event, so it must be quick. Returns what stops that."""
        return self._engine.bus.listen(listener)

    def close(self) -> None:
        """Cancel what runs, stop every process that the thread started, and release its journal."""
        self._engine.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _turn(self, prompt: str, images: Images, output: Any) -> Turn:
        content = self._content(prompt, images)
        if output is not None:
            from treadle.limits.shape import Shape

            output = Shape(output)  # a broken schema is the caller's error, not the turn's
        return Turn(
            self._engine, [Message(new_id(), "user", content)] if content else self._continuation(), output=output
        )

    def _submit(self, turn: Turn) -> Turn:
        self._announce()
        return self._engine.submit(turn)

    def _announce(self) -> None:
        unheard, self.scope.unheard = self.scope.unheard, None
        for event in unheard or ():
            self._engine.emit(event)

    def _content(self, text: str, images: Images) -> tuple[Content, ...]:
        if len(text) > LONGEST_PROMPT:
            raise ConfigError(f"A prompt may hold {LONGEST_PROMPT:,} characters. Put the text in a file, and name it.")
        words = (Text(encodable(text)),) if text.strip() else ()
        images = [images] if isinstance(images, Image | str | os.PathLike) else images
        return (*words, *(image if isinstance(image, Image) else self._image(image) for image in images))

    def _image(self, path: str | os.PathLike[str]) -> Image:
        from treadle.base.images import load_image

        return load_image(self.scope.cwd / os.path.expanduser(path))

    def _continuation(self) -> list[Message]:
        state = self.state
        if self._engine.current or not state.messages or (state.last_stop == "end_turn" and not state.turn_id):
            raise ConfigError("The prompt is empty, and there is no interrupted turn to go on with.")
        return [note("Go on from where you stopped.")] if state.messages[-1].role == "assistant" else []

    def _answer_prompts(self, event: Event) -> None:
        agent = self.scope.agent
        if isinstance(event, ApprovalRequested) and (on_approval := agent.on_approval):
            self._answer(event.reply, lambda: _as_answer(self._awaited(on_approval(event))), Answer("deny"))
        elif isinstance(event, QuestionAsked) and (on_question := agent.on_question):
            self._answer(event.reply, lambda: self._awaited(on_question(event)), None)

    def _awaited(self, answer: Any) -> Any:
        return self.scope.awaited(answer, turn.cancel if (turn := self._engine.turn) else CancelToken())

    def _answer(self, reply: PendingAnswer[T], decide: Callable[[], T], on_failure: T) -> None:
        """The user's callback gets its own worker, so that a cancel need not wait for it."""

        def work() -> None:
            try:
                with suppress(Cancelled):
                    reply.send(decide())
            finally:
                reply.send(on_failure)

        threading.Thread(target=work, name="prompt", daemon=True).start()


def _as_answer(answer: Answer | bool) -> Answer:
    return answer if isinstance(answer, Answer) else Answer("once" if answer is True else "deny")


def log_warning(event: Event) -> None:
    """A caller that reads no events still hears of warnings, through `logging`."""
    if isinstance(event, Warned):
        import logging

        logging.getLogger("treadle").warning("%s", event.message)
