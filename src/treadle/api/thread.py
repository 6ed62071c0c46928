"""A thread as the library's user sees it."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack, overload

from treadle.api.preflight import check_length, require_interrupted
from treadle.base.config.settings import SandboxMode, Settings
from treadle.base.images import load_image
from treadle.checkpoints.values import Undo, Where
from treadle.context.plan import Plan
from treadle.context.titles import Titles
from treadle.journal.conversation import arguments_of
from treadle.kernel import events
from treadle.kernel.bus import Subscription
from treadle.kernel.cancel import CancelToken, PendingAnswer
from treadle.kernel.errors import Cancelled, ConfigError, ToolError
from treadle.kernel.events import Answer, ApprovalRequested, Event, Prompt, QuestionAsked, ToolStarted, TurnFinished
from treadle.kernel.messages import Content, Diff, Image, Message, Reasoning, Text, ToolCall, encodable, new_id, note
from treadle.kernel.provider import Model
from treadle.kernel.state import State
from treadle.kernel.turn import Turn
from treadle.limits.output import OutputShape
from treadle.runtime.budget import Budget
from treadle.runtime.function import Function, as_tools
from treadle.runtime.thread import ThreadContext
from treadle.runtime.tool import Tool
from treadle.runtime.toolbox import Toolbox
from treadle.runtime.undo.checkpoints import Checkpoints

if TYPE_CHECKING:
    from treadle.api.agent import Agent
    from treadle.api.options import StepOptions, UndoKeywords

T = TypeVar("T")
Picture = Image | str | os.PathLike[str]
Images = Picture | Sequence[Picture]


class BaseThread:
    """What `Thread` and `AsyncThread` share: all that never blocks."""

    def __init__(self, agent: Agent, context: ThreadContext) -> None:
        self._context, self._engine = context, context.engine
        self.agent = agent
        self.id, self.face = context.header.id, context.header.face
        self.cwd, self.workspace, self.journal_path = context.cwd, context.workspace, context.journal_path
        self.records, self.redact, self.feature = context.records, context.redact, context.feature
        self.cancel, self.listen = self._engine.cancel, self._engine.bus.listen

    @property
    def settings(self) -> Settings:
        return self._context.settings

    @property
    def state(self) -> State:
        return self._engine.state

    @property
    def status(self) -> events.Activity:
        return self._engine.status

    @property
    def turn(self) -> Turn | None:
        """The turn that is running."""
        return self._engine.turn

    @property
    def model(self) -> Model:
        return self._context.model

    @property
    def profile(self) -> str:
        """The name of the profile in use, which the model's window decides if no setting does."""
        return self._context.profile_name

    @property
    def sandbox_mode(self) -> SandboxMode:
        return self._context.sandbox_mode

    @property
    def title(self) -> str:
        return self.feature(Titles).title

    @property
    def plan(self) -> tuple[events.PlanStep, ...]:
        return self.feature(Plan).steps

    @property
    def prompts(self) -> tuple[Prompt, ...]:
        """The prompts that wait for an answer, oldest first. After a resume, those that the last process left."""
        return self._engine.prompts.open()

    def steer(self, text: str, *, images: Images = (), turn_id: str | None = None) -> None:
        """Add input to the running turn at its next step, or raise `SteerRefused`."""
        self._steer(text, images, turn_id, keep=False)

    def recall(self, messages: Iterable[Message]) -> Iterator[Event]:
        """Saved messages as events, so that a thread reads as it did when it was live."""
        for message in messages:
            for item in message.items:
                match item:
                    case Text() if item.text and message.role == "assistant":
                        yield events.TextDelta(item.text)
                    case Reasoning() if item.text:
                        yield events.ReasoningDelta(item.text)
            yield from map(self.describe, message.calls)
            yield from map(events.ToolFinished.of, message.results)
            yield events.MessageAdded(message)

    def describe(self, call: ToolCall) -> ToolStarted:
        """The event that announces a call of the history."""
        with suppress(ToolError, ConfigError):
            return self._engine.config.make_call(
                Turn(self._engine), call.id, call.name, arguments_of(call)
            ).announcement()
        return ToolStarted(call.id, call.name, arguments_of(call))

    def _steer(self, text: str, images: Images, turn_id: str | None, *, keep: bool) -> None:
        message = Message(new_id(), "user", self._content(text, images), "steer")
        with self._keeping(message) if keep and message.items and self._engine.current else nullcontext():
            self._engine.steer(message, turn_id)

    def _keeping(self, message: Message) -> AbstractContextManager[None]:
        self._context.secrets.refresh()
        return self._engine.keeping(message)

    def _content(self, text: str, images: Images) -> tuple[Content, ...]:
        check_length(text)
        words = (Text(encodable(text)),) if text.strip() else ()
        images = [images] if isinstance(images, Image | str | os.PathLike) else images
        loaded = (it if isinstance(it, Image) else load_image(self.cwd / os.path.expanduser(it)) for it in images)
        return (*words, *loaded)


class Thread(BaseThread):
    """One conversation. Every method may be called from any worker."""

    def __init__(self, agent: Agent, context: ThreadContext) -> None:
        super().__init__(agent, context)
        self._going_on = threading.Lock()
        if agent.on_approval or agent.on_question:
            self.listen(self._answer_prompts)

    @overload
    def run(self, prompt: str = "", *, images: Images = (), output: type[T]) -> TurnFinished[T]: ...

    @overload
    def run(self, prompt: str = "", *, images: Images = (), output: Any = None) -> TurnFinished[Any]: ...

    def run(self, prompt: str = "", *, images: Images = (), output: Any = None) -> TurnFinished:
        """Run a turn to its end. With no prompt, go on with the turn that was interrupted."""
        with closing(self.stream(prompt, images=images, output=output)) as stream:
            for event in stream:
                log_warning(event)
        assert isinstance(event, TurnFinished)
        return event

    def stream(self, prompt: str = "", *, images: Images = (), output: Any = None) -> Generator[Event, None, None]:
        """Run a turn, and yield its events. Leaving early cancels it."""
        stream = self._follow(turn := self._turn(prompt, images, output))
        finished = False
        try:
            with stream:
                while not finished:
                    finished = isinstance(event := next(stream), TurnFinished)
                    yield event
        finally:
            if not finished:
                turn.cancel.cancel()
                turn.wait()

    @overload
    def send(self, prompt: str = "", *, images: Images = (), output: type[T], interrupt: bool = False) -> Turn[T]: ...

    @overload
    def send(self, prompt: str = "", *, images: Images = (), output: Any = None, interrupt: bool = False) -> Turn: ...

    def send(self, prompt: str = "", *, images: Images = (), output: Any = None, interrupt: bool = False) -> Turn:
        """Queue a turn, and return at once. With `interrupt`, the running turn ends after its current step."""
        running = self._engine.current
        turn = self._submit(self._turn(prompt, images, output))
        if interrupt and running:
            running.yielding = True
        return turn

    def answer(self, prompt_id: str, answer: Answer | str | None) -> Turn | None:
        """Answer one of `prompts`, or raise `PromptClosedError`. Returns the turn, which goes on from that call."""
        prompt = next((each for each in self.prompts if each.prompt_id == prompt_id), None)
        if isinstance(prompt, ApprovalRequested) and getattr(answer, "choice", None) not in prompt.choices:
            raise ConfigError(f"That is no answer to this approval. Choose from: {', '.join(prompt.choices)}.")
        if isinstance(prompt, QuestionAsked) and isinstance(answer, Answer):
            raise ConfigError("This prompt is a question. Answer it with text.")
        if prompt:
            self.go_on()
        turn = self._engine.current
        self._engine.prompts.answer(prompt_id, answer)
        return turn

    def go_on(self) -> Turn | None:
        """Take up what the last process left: a turn that waits at a prompt, and queued messages. Returns the first."""
        with self._going_on:
            # In this order, or a turn that ends in between would seem to have been left.
            if self._engine.current or not ((state := self.state).suspended or state.queued):
                return None
            self.check()  # a turn that failed for want of a key would take its prompts with it
            turns: list[Turn] = [Turn(self._engine, [message]) for message in state.queued if message.kind == "said"]
            if state.suspended or (state.messages and state.last_stop == "cancelled"):
                turns.insert(0, self._turn("", (), None, carry_on=True))
            for turn in turns:
                self._submit(turn)
            return next(iter(turns), None)

    def _follow(self, turn: Turn, wake: Callable[[], object] | None = None) -> Subscription:
        """Queue a turn, and subscribe to its events alone. `wake` is called when there is more to read."""
        stream = self._engine.subscribe_to(turn, wake)
        try:
            self._submit(turn)
        except BaseException:
            stream.close()
            raise
        return stream

    def configure(self, *, tools: Sequence[Tool | Function] | None = None, **settings: Unpack[StepOptions]) -> None:
        """Change settings, or replace the program's tools, from the next step on."""
        if settings:
            self._context.configure(dict(settings))
        if tools is not None:
            self._engine.change(partial(self.feature(Toolbox).replace, as_tools(tools)))

    def check(self) -> None:
        """Raise the `ConfigError` that a turn would fail with, if the model, a tool or a cap cannot be used."""
        self._engine.config.step_config()
        self.feature(Budget).check()

    def rename(self, title: str) -> None:
        self.feature(Titles).rename(title)

    def undo(self, to: Where | None = None, **options: Unpack[UndoKeywords]) -> Undo:
        """Go back to before the last turn, or before `to`. The options are those of `Checkpoints.undo`."""
        return self.feature(Checkpoints).undo(to, **options)

    def redo(self, *, keep: Collection[str] = (), preview: bool = False) -> Undo:
        """Reverse the last undo."""
        return self.feature(Checkpoints).redo(keep=keep, preview=preview)

    def diff(self, of: Where | None = None) -> list[Diff]:
        """What the thread changed, or one of its turns or steps."""
        return self.feature(Checkpoints).diff(of)

    def events(self, wake: Callable[[], object] | None = None) -> Subscription:
        """The open prompts, then every event. Read it or close it: an unread backlog holds the model back."""
        seen: dict[str, object] = {}

        def is_new(event: Event) -> bool:
            return not isinstance(event, Prompt) or seen.setdefault(event.prompt_id, now := object()) is now

        subscription = self._engine.bus.subscribe(is_new, wake, first=lambda: self.prompts if self.turn else ())
        self._context.announce()
        return subscription

    def close(self, *, keep_prompts: bool = False) -> None:
        """Cancel what runs, stop every process that the thread started, and release its journal.

        With `keep_prompts`, a turn that waits for an answer is left on the disk, to be answered after a resume.
        """
        if keep_prompts and self.state.waiting:
            self._engine.suspend(regardless=True)
        self._engine.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _turn(self, prompt: str, images: Images, output: Any, *, carry_on: bool = False) -> Turn:
        content, shape = self._content(prompt, images), None if output is None else OutputShape(output)
        can_ask = carry_on or self.agent.can_approve or self.agent.can_answer
        if self.state.suspended and can_ask and not (content or self._engine.current):
            return Turn.left_waiting(self._engine, shape)
        messages = [Message(new_id(), "user", content)] if content else self._continuation()
        return Turn(self._engine, messages, output=shape, continues=not content)

    def _submit(self, turn: Turn, *, keep: bool = False) -> Turn:
        self._context.announce()
        for message in () if self._engine.current else self.state.queued:
            if message.kind == "steer":  # the last process ended before its next step
                turn.offer(message)
        with self._keeping(turn.prompt[0]) if keep and not turn.continues else nullcontext():
            return self._engine.submit(turn)

    def _continuation(self) -> list[Message]:
        require_interrupted(state := self.state, running=bool(self._engine.current))
        last = state.messages[-1]
        return [note("Go on from where you stopped.")] if last.role == "assistant" and not last.calls else []

    def _answer_prompts(self, event: Event) -> None:
        agent = self.agent
        if isinstance(event, ApprovalRequested) and (on_approval := agent.on_approval):
            self._answer(event.reply, lambda: _as_answer(self._awaited(on_approval(event))), Answer("deny"))
        elif isinstance(event, QuestionAsked) and (on_question := agent.on_question):
            self._answer(event.reply, lambda: self._awaited(on_question(event)), None)

    def _awaited(self, answer: Any) -> Any:
        return self.agent.awaited(answer, turn.cancel if (turn := self._engine.turn) else CancelToken())

    def _answer(self, reply: PendingAnswer[T], decide: Callable[[], T], on_failure: T) -> None:
        """Ask the program's callback on a worker of its own, so that a cancel need not wait for it."""

        def work() -> None:
            try:
                with suppress(Cancelled):
                    reply.send(decide())
            except Exception as error:
                self._context.warn(f"The program's callback for a prompt failed: {error!r}")
            finally:
                reply.send(on_failure)

        threading.Thread(target=work, name="prompt", daemon=True).start()


def _as_answer(answer: Answer | bool) -> Answer:
    return answer if isinstance(answer, Answer) else Answer("once" if answer is True else "deny")


def log_warning(event: Event) -> None:
    """Pass a warning to `logging`, for a caller that reads no events."""
    if isinstance(event, events.Warned):
        import logging  # noqa: PLC0415

        logging.getLogger("treadle").warning("%s", event.message)
