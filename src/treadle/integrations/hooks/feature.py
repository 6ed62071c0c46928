"""Calls the hooks of each event in order, and carries out what they answer."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, get_args

from msgspec import Struct
from msgspec.structs import replace

from treadle.base.config.settings import HookEvent
from treadle.journal.status import AWAITED
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import ConfigError, ToolError, TurnStopped
from treadle.kernel.events import ApprovalRequested, Event, JobChanged, QuestionAsked, TurnFinished
from treadle.kernel.messages import Message, Text, ToolResult
from treadle.kernel.step import Step
from treadle.kernel.turn import Turn
from treadle.runtime.feature import Feature
from treadle.runtime.permissions import Permissions
from treadle.runtime.thread import ThreadContext
from treadle.runtime.tool import Call, Proceed
from treadle.runtime.undo.checkpoints import Checkpoints

MAX_CONTINUATIONS = 10
MAX_NOTIFICATION_CHARS = 1000


class HookInput(Struct, frozen=True):
    event: HookEvent
    thread_id: str
    cwd: str
    tool: str = ""
    call_id: str = ""
    arguments: dict[str, Any] = {}
    paths: tuple[str, ...] = ()
    """The files that the call names."""
    result: ToolResult | None = None
    text: str = ""
    """The prompt, the final answer, the focus of a compaction, or what to tell the user."""
    automatic: bool = False
    """Whether the user did not ask for the compaction or, at `stop`, a hook has already kept this turn going."""
    state: str = ""
    """At `notify`: `waiting`, `failed` or `done`. At `start`: `startup`, `resume` or `compact`."""


class HookResult(Struct, frozen=True):
    block: str = ""
    """A reason to refuse the call, prompt or compaction, to fault the result, or to keep the model working."""
    ask: str = ""
    """A reason to ask the user before the call."""
    context: str = ""
    """More for the model to know."""
    arguments: dict[str, Any] | None = None
    """New arguments for the call."""
    text: str | None = None
    """New text for the prompt, or for the tool's output."""
    stop: str = ""
    """A reason to end the turn."""
    warning: str = ""
    """Words for the user alone."""


Hook = Callable[[HookInput], HookResult | None]
Callbacks = Mapping[HookEvent, Sequence[Hook]]
_Block = Callable[[], AbstractContextManager[None]]


class Hooks(Feature):
    """The user's hooks. Those of tools and compaction cover sub-agents too, and the rest only the top thread."""

    def __init__(
        self, thread: ThreadContext, callbacks: Callbacks, permissions: Permissions, checkpoints: Checkpoints
    ) -> None:
        super().__init__(thread)
        self._callbacks, self._permissions, self._checkpoints = callbacks, permissions, checkpoints
        self._continuations, self._started = 0, False
        if unknown := callbacks.keys() - (events := get_args(HookEvent)):
            raise ConfigError(f"There is no hook event `{unknown.pop()}`. Choose from: {', '.join(events)}.")
        if any(map(callable, callbacks.values())):
            raise ConfigError("`callbacks` takes a list of functions for each event.")
        self._notifiers: list[threading.Thread] = []
        self._notified = {prompt.prompt_id for prompt in thread.state.open_prompts}
        if not thread.parent:
            thread.engine.bus.listen(self._notify)

    def before_turn(self, turn: Turn) -> None:
        self._continuations, started, self._started = 0, self._started, True
        if not started:
            self.on_start(turn, "resume" if self.thread.state.messages else "startup")

    def on_start(self, turn: Turn, source: str) -> None:
        """The history begins, is taken up again, or was compacted. A host often restarts, so nothing is said twice."""
        context = "" if self.thread.parent else self._consult("start", turn.cancel, state=source).context
        if context and all(message.text != context for message in self.thread.state.messages):
            turn.note(context)

    def on_input(self, turn: Turn, message: Message) -> Message:
        if self.thread.parent or message.kind not in ("said", "steer"):
            return message
        said = self._consult("prompt", turn.cancel, text=message.text)
        if said.block:
            raise TurnStopped(f"A hook blocked the prompt: {said.block}", "refusal")
        if said.context:
            turn.note(said.context)
        if said.text is None:
            return message
        return replace(message, items=(Text(said.text), *(it for it in message.items if not isinstance(it, Text))))

    @property
    def wraps_calls(self) -> bool:
        return bool(self._callbacks or self.thread.settings.hooks)

    def around_call(self, call: Call, proceed: Proceed) -> ToolResult:
        consult = partial(self._consult, cancel=call.cancel, call=call, tool=call.tool.name, call_id=call.id)
        before = consult("before_tool", arguments=call.arguments, paths=call.paths)
        if before.block:
            raise ToolError(f"A hook blocked this call: {before.block}", "denied")
        if before.arguments is not None:
            call.arguments = call.tool.validate(before.arguments)
        if before.ask:
            self._permissions.confirm(call, before.ask)
        result = proceed(call)
        after = HookResult()
        if result.ran and not call.cancel.cancelled:
            after = consult("after_tool", arguments=call.arguments, paths=call.paths, result=result)
        objection = after.block and f"The call ran, but a hook objects: {after.block}"
        parts = (result.output if after.text is None else after.text, before.context, after.context, objection)
        return replace(result, output="\n\n".join(filter(None, parts)))

    def before_compaction(self, cancel: CancelToken, focus: str, automatic: bool) -> tuple[str, str]:
        """A reason not to compact, and what to add to the focus of the summary."""
        said = self._consult("before_compaction", cancel, text=focus, automatic=automatic)
        return said.block, said.context

    def before_stop(self, turn: Turn, step: Step) -> str | None:
        event: HookEvent = "agent_stop" if self.thread.parent else "stop"
        said = self._consult(event, turn.cancel, text=step.reply.text, automatic=self._continuations > 0)
        if not (objection := f"{said.block}\n\n{said.context}".strip()):
            return None
        if self._continuations == MAX_CONTINUATIONS:
            raise TurnStopped(f"A stop hook still objects after {MAX_CONTINUATIONS} rounds: {objection}")
        self._continuations += 1
        return f"A hook wants you to go on: {objection}"

    def lasting_workers(self) -> list[threading.Thread]:
        return self._notifiers

    def close(self) -> None:
        for worker in self._notifiers:
            worker.join()

    def _notify(self, event: Event) -> None:
        """Call the user back, on a worker of its own, so that the hook may answer the prompt or start a turn."""
        match event:
            case ApprovalRequested() if event.prompt_id not in self._notified:
                state, said = "waiting", f"needs approval for {event.tool}: {event.subject}"
            case QuestionAsked() if event.prompt_id not in self._notified:
                state, said = "waiting", f"asks: {event.question}"
            case TurnFinished(stop="end_turn") if not self.thread.state.queued and not self.thread.get(AWAITED):
                state, said = "done", f"has finished. {event.text}"
            case TurnFinished() if event.stop not in ("end_turn", "cancelled"):
                state, said = "failed", f"has failed. {event.error or event.stop}"
            case JobChanged(running=False) if not (self.thread.engine.current or event.status == "killed"):
                state = "done" if event.status == "exit code 0" else "failed"
                said = f"had a job, which has ended ({event.status}): {event.command}"
            case _:
                return
        if self._callbacks.get("notify") or self.thread.settings.hooks.get("notify"):
            text = f"Thread {self.thread.header.id} {said}"[:MAX_NOTIFICATION_CHARS].replace("\0", "").strip()
            worker = threading.Thread(target=self._call_back, args=(state, text), name="notify", daemon=True)
            worker.start()
            self._notifiers = [*filter(threading.Thread.is_alive, self._notifiers), worker]

    def _call_back(self, state: str, text: str) -> None:
        given = HookInput("notify", self.thread.header.id, str(self.thread.cwd), text=text, state=state)
        for hook, _ in self._hooks(given, CancelToken()):
            if warning := _answer(hook, given).warning:
                self.thread.warn(warning)

    def _consult(self, event: HookEvent, cancel: CancelToken, call: Call | None = None, **details: Any) -> HookResult:
        """What the event's hooks say together. Each sees the changes of those before it, and a block is final."""
        given, total = HookInput(event, self.thread.header.id, str(self.thread.cwd), **details), HookResult()
        for hook, block in self._hooks(given, cancel, call):
            with block():
                said = _answer(hook, given)
            if said.warning:
                self.thread.warn(said.warning)
            if said.stop:
                raise TurnStopped(f"A hook ended the turn: {said.stop}", "refusal")
            if said.arguments is not None:
                given, total = replace(given, arguments=said.arguments), replace(total, arguments=said.arguments)
            if said.text is not None:
                result = given.result and replace(given.result, output=said.text)
                given, total = replace(given, text=said.text, result=result), replace(total, text=said.text)
            context = f"{total.context}\n\n{said.context}".strip()
            total = replace(total, block=said.block, ask=total.ask or said.ask, context=context)
            if said.block:
                break
        return total

    def _hooks(self, given: HookInput, cancel: CancelToken, call: Call | None = None) -> Iterator[tuple[Hook, _Block]]:
        """Each hook, and the block in which it runs. What a formatter changes is undone with the agent's work."""
        recording = partial(self._checkpoints.recording, "A hook")
        yield from ((callback, recording) for callback in self._callbacks.get(given.event, ()))
        tidies = given.event in ("after_tool", "stop", "agent_stop") and not self.thread.read_only
        for command in self.thread.settings.hooks.get(given.event, ()):
            from treadle.integrations.hooks.command import runs_of

            if not (call and command.when) or self._permissions.matches(call, command.when):
                block: _Block = partial(recording, command=command.command) if tidies else nullcontext
                yield from ((run, block) for run in runs_of(command, self.thread, cancel, given))


def _answer(hook: Callable[[HookInput], object], given: HookInput) -> HookResult:
    try:
        said = hook(given)
        if not isinstance(said, HookResult | None):
            raise TypeError(f"it must return a HookResult or None, not {type(said).__name__}")
    except Exception as error:
        problem = f"A {given.event} hook failed: {str(error) or type(error).__name__}"
        # A guard that gave no verdict has approved nothing.
        return HookResult(block=problem if given.event in ("before_tool", "prompt") else "", warning=problem)
    return said or HookResult()
