"""One step: a model request, and the calls in its reply, each on its own worker, in the order that the model meant."""

from __future__ import annotations

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import TYPE_CHECKING, Literal

import msgspec
from msgspec.structs import replace

from treadle.kernel.errors import Cancelled, JournalError, ProviderError, ToolError, TreadleError, TurnStopped
from treadle.kernel.events import (
    MessageAdded,
    MessageRemoved,
    ReasoningDelta,
    TextDelta,
    ToolDrafted,
    ToolFinished,
    ToolStarted,
)
from treadle.kernel.history import unanswered
from treadle.kernel.messages import (
    Arguments,
    Diff,
    Image,
    Item,
    Message,
    Reasoning,
    Status,
    Text,
    ToolCall,
    ToolResult,
    answer,
    encodable,
    new_id,
)
from treadle.kernel.provider import ArgumentsDelta, Chunk, ReplyEnd, Request
from treadle.kernel.state import NEVER_STARTED, OUTCOME_UNKNOWN, Added, CallBegan

if TYPE_CHECKING:
    from treadle.kernel.turn import Turn

CANCEL_GRACE = 0.8
"""Seconds that a cancelled call has to clean up. A tool that ignores its token is then left behind."""
MAX_CALLS_AT_ONCE = 16
NO_WORKER = "A call could not be started: the system is out of memory, or at its limit on processes."
INTERRUPTED = "Cancelled by the user while it was running. It may have had part of its effect."


Lane = Literal["reads", "parallel", "alone"]

MAX_CALLS = 1_000
TOO_MANY_CALLS = "Not run: one reply may make {most:,} calls, so it was cut off here. Go on from the results so far."
BROKEN_JSON = (
    "Not run: the arguments are not one JSON object ({problem}). They ended with: {tail}\n"
    "Send the call again with valid JSON. If it was cut off by the output limit, split the work into smaller calls."
)


class ScheduledCall:
    """A call as the kernel knows it. A subclass says what it is, and runs it."""

    def __init__(self, turn: Turn, id: str, name: str, lane: Lane) -> None:
        self.turn, self.cancel = turn, turn.cancel
        self.id, self.name, self.lane = id, name, lane
        self.began = self.finished = False
        self.under_way = False
        """Whether it has done something that starting it again would repeat."""

    def announcement(self) -> ToolStarted:
        raise NotImplementedError

    def run(self) -> ToolResult:
        raise NotImplementedError

    def begin(self) -> None:
        """Put on the disk that the call is about to take effect, so that recovery never runs it twice."""
        self._check()
        self.turn.engine.prompts.enforce_denial(self.id)
        self.turn.engine.record(CallBegan(call_id=self.id), durable=self.lane != "reads")
        self.began = self.under_way = True

    def result(
        self, output: str, status: Status = "success", *, images: Sequence[Image] = (), diffs: Sequence[Diff] = ()
    ) -> ToolResult:
        return ToolResult(self.id, status, encodable(output), tuple(images), tuple(diffs), ran=self.began)

    def result_of(self, work: Callable[[], ToolResult]) -> ToolResult:
        """What `work` returns, or its failure as a result. This never raises."""
        try:
            self._check()
            return work()
        except Cancelled:
            return self.cancelled()
        except ToolError as error:
            return self.result(str(error), error.status)
        except (JournalError, TurnStopped) as error:
            self.turn.failure = error
            return self.result(str(error), "error")
        except BaseException as error:  # even a tool's `sys.exit` must leave its call with a result
            return self.result(f"{type(error).__name__}: {error}", "error")

    def cancelled(self) -> ToolResult:
        return self.result(INTERRUPTED if self.began else NEVER_STARTED, "cancelled")

    def _check(self) -> None:
        if self.cancel.cancelled or self.turn.failure:
            raise Cancelled


class Scheduler:
    """The order of one reply's calls.

    Read-only calls run together. One that may write waits for those before it, and holds back those after.
    """

    def __init__(self, turn: Turn, *, parallel: bool) -> None:
        self._turn = turn
        self._parallel = parallel
        self._waiting: list[ScheduledCall] = []
        self._running: list[ScheduledCall] = []
        self._results: dict[str, ToolResult] = {}
        self._changed = threading.Condition()

    @property
    def idle(self) -> bool:
        return not (self._waiting or self._running)

    def add(self, call: ScheduledCall) -> None:
        with self._changed:
            self._waiting.append(call)
            self._start_next()

    def settle(self, result: ToolResult) -> None:
        """Give a call its one result. The lock is not held, since a cancel must not wait for a disk or a listener."""
        self._results[result.call_id] = result
        try:
            self._turn.engine.record(Added(message=answer(result)))
        except JournalError as error:
            self._turn.failure = error
        self._turn.engine.emit(ToolFinished.of(result))

    def results(self) -> dict[str, ToolResult]:
        """Wait until every call has a result."""
        cancel = self._turn.cancel
        with cancel.holding(self._changed):
            self._changed.wait_for(lambda: not self._running or cancel.cancelled)
            self._changed.wait_for(lambda: not self._running, CANCEL_GRACE)
            abandoned = [*self._running, *self._waiting]
        for call in abandoned:
            self._finish(call, call.cancelled())
        with self._changed:  # for one that ended by itself at the last moment, and is being recorded
            self._changed.wait_for(lambda: self.idle, CANCEL_GRACE)
        if self._turn.failure:
            raise self._turn.failure
        return self._results

    def _start_next(self) -> None:
        while self._waiting and not self._turn.cancel.cancelled and self._may_start(self._waiting[0]):
            call = self._waiting[0]
            try:
                self._turn.workers.start(f"tool {call.name}", partial(self._work, call))
            except RuntimeError:
                if not self._running:  # else it is tried again when one of those ends
                    self._turn.failure = TreadleError(NO_WORKER)
                return
            self._running.append(self._waiting.pop(0))

    def _may_start(self, call: ScheduledCall) -> bool:
        if not self._running:
            return True
        # Parallel writers share time only with each other, so that a read never races a write.
        shares = all(other.lane == call.lane != "alone" for other in self._running)
        return self._parallel and shares and len(self._running) < MAX_CALLS_AT_ONCE

    def _work(self, call: ScheduledCall) -> None:
        self._finish(call, call.result_of(call.run))

    def _finish(self, call: ScheduledCall, result: ToolResult) -> None:
        with self._changed:
            if call.finished:
                return
            call.finished, self._results[call.id] = True, result
        self.settle(result)
        with self._changed:
            (self._running if call in self._running else self._waiting).remove(call)
            self._start_next()
            self._changed.notify_all()


class WorkerPool:
    """The workers of a turn's calls. Unlike the standard pool, it never makes work wait, or holds up the exit."""

    def __init__(self) -> None:
        self._tasks: deque[tuple[str, Callable[[], object]]] = deque()
        self._idle = 0
        self._dismissed = False
        self._changed = threading.Condition()

    def start(self, name: str, work: Callable[[], object]) -> None:
        """Raises `RuntimeError` if it takes a new worker, and the system has none to give."""
        with self._changed:
            if self._idle <= len(self._tasks):
                threading.Thread(target=self._serve, name=name, daemon=True).start()
            self._tasks.append((name, work))
            self._changed.notify()

    def dismiss(self) -> None:
        """Each worker ends once it is idle. This does not wait."""
        with self._changed:
            self._dismissed = True
            self._changed.notify_all()

    def _serve(self) -> None:
        while task := self._next_task():
            threading.current_thread().name, work = task
            work()

    def _next_task(self) -> tuple[str, Callable[[], object]] | None:
        with self._changed:
            self._idle += 1
            self._changed.wait_for(lambda: self._tasks or self._dismissed)
            self._idle -= 1
            return self._tasks.popleft() if self._tasks else None


class Step:
    """One step. After `run`, it holds the `reply`, how that `end`ed, its valid `calls`, and all `results` in order."""

    def __init__(self, turn: Turn, request: Request, *, parallel: bool) -> None:
        self.request = request
        self.reply = Message(new_id(), "assistant", (), origin=request.model.id)
        self.end = ReplyEnd()
        self.calls: list[ScheduledCall] = []
        self.results: list[ToolResult] = []
        self._turn, self._engine = turn, turn.engine
        self._scheduler = Scheduler(turn, parallel=parallel)
        self._draft = Draft()
        self._partial: defaultdict[str, PartialArguments] = defaultdict(PartialArguments)

    def run(self) -> None:
        try:
            self._read_reply()
        finally:
            if self.reply.items:
                self._engine.emit(MessageAdded(self.reply))
            if calls := self.reply.calls:
                self._engine.show("running_tools")
                results = self._scheduler.results()
                self.results = [results[call.id] for call in calls]

    def _read_reply(self) -> None:
        try:
            with closing(self._engine.send_request(self.request, self._turn.cancel)) as chunks:
                for chunk in chunks:
                    if not self._take(chunk):
                        break
                    self._engine.bus.wait_for_readers(self._turn.cancel)
        except ProviderError:
            # Once a call has started, the reply so far is kept, and the next request goes on from it.
            if self.reply.items:
                self._keep()
            else:
                self._engine.emit(MessageRemoved(self.reply.id))
            raise
        except Cancelled:
            self._keep()
            raise
        self._keep()

    def _take(self, chunk: Chunk) -> bool:
        """Act on one chunk, and say whether to read on."""
        match chunk:
            case TextDelta() | ReasoningDelta():
                self._draft.extend(chunk)
                self._engine.emit(chunk)
            case Text() | Reasoning():
                self._draft.add(chunk)
            case ArgumentsDelta():
                return self._preview(chunk)
            case ToolCall() if len(self.reply.calls) >= MAX_CALLS:
                self._refuse(chunk, {}, TOO_MANY_CALLS.format(most=MAX_CALLS))
                return False
            case ToolCall():
                self._start(chunk)
            case ReplyEnd():
                self.end = chunk
        return True

    def _start(self, wanted: ToolCall) -> None:
        try:
            arguments = msgspec.json.decode(wanted.arguments.strip() or "{}", type=Arguments)
        except (msgspec.DecodeError, RecursionError) as error:
            self._refuse(wanted, {}, BROKEN_JSON.format(problem=error, tail=wanted.arguments[-80:]), malformed=True)
            return
        call_id = self._engine.claim_call_id(wanted.id)
        try:
            call = self._engine.config.make_call(self._turn, call_id, wanted.name, arguments)
        except ToolError as error:
            self._refuse(wanted, arguments, str(error), call_id)
            return
        self._keep_call(wanted, call_id, arguments)
        self._engine.emit(call.announcement())
        self.calls.append(call)
        self._scheduler.add(call)

    def _preview(self, delta: ArgumentsDelta) -> bool:
        check = self._engine.config.previewer(delta.name)
        if not (check and (arguments := self._partial[delta.id].extend(delta.text))):
            return True
        self._engine.emit(ToolDrafted(delta.id, delta.name, arguments))
        try:
            # While earlier calls run, what looks wrong now may be right by the time this one starts.
            if self._scheduler.idle:
                check(self._turn, delta.id, arguments)
        except ToolError as error:
            self._refuse(ToolCall(delta.id, delta.name, msgspec.json.encode(arguments).decode()), arguments, str(error))
            return False
        return True

    def _refuse(
        self, wanted: ToolCall, arguments: Arguments, reason: str, call_id: str = "", *, malformed: bool = False
    ) -> None:
        self._keep_call(wanted, call_id := call_id or self._engine.claim_call_id(wanted.id), arguments)
        self._engine.emit(ToolStarted(call_id, wanted.name, arguments))
        reason = self._engine.redact(reason)
        self._scheduler.settle(ToolResult(call_id, "error", reason, ran=False, malformed=malformed))

    def _keep_call(self, wanted: ToolCall, call_id: str, arguments: Arguments) -> None:
        """Put the call in the history in a form that every provider accepts."""
        text = wanted.arguments if arguments else "{}"
        self._draft.add(replace(wanted, id=call_id, name=wanted.name or "unnamed", arguments=text))
        self._keep()

    def _keep(self) -> None:
        if items := self._draft.take():
            self._engine.record(Added(message=replace(self.reply, items=items)))
            self.reply = replace(self.reply, items=self.reply.items + items)


def finish_inherited_step(turn: Turn, *, parallel: bool) -> None:
    """Run the calls that the last writer left at a prompt, and those behind them, once the prompts are answered."""
    engine, scheduler, calls = turn.engine, Scheduler(turn, parallel=parallel), []
    state = engine.state
    for wanted in unanswered(state.messages):
        try:
            if wanted.id in state.running - state.suspended:
                raise ToolError(OUTCOME_UNKNOWN)
            call = engine.config.make_call(turn, wanted.id, wanted.name, msgspec.json.decode(wanted.arguments))
        except ToolError as error:
            scheduler.settle(ToolResult(wanted.id, "error", engine.redact(str(error)), ran=wanted.id in state.running))
        else:
            call.began = call.id in state.running
            engine.emit(call.announcement())
            calls.append(call)
    engine.show("running_tools")
    with suppress(Cancelled):  # the scheduler then gives each call its result
        engine.prompts.await_inherited(turn.cancel)
    for call in calls:
        scheduler.add(call)
    scheduler.results()


class Draft:
    """What has arrived of a reply, before it is part of the history."""

    def __init__(self) -> None:
        self._items: list[Item] = []
        self._kind: type[Text | Reasoning] = Text
        self._deltas: list[str] = []

    def extend(self, delta: TextDelta | ReasoningDelta) -> None:
        kind = Text if isinstance(delta, TextDelta) else Reasoning
        if kind is not self._kind:
            self._close_block()
            self._kind = kind
        self._deltas.append(delta.text)

    def add(self, item: Item) -> None:
        """A whole `Text` or `Reasoning` takes the place of the deltas that led up to it."""
        if isinstance(item, self._kind):
            self._deltas.clear()
        self._close_block()
        self._items.append(item)

    def take(self) -> tuple[Item, ...]:
        self._close_block()
        items, self._items = self._items, []
        # Providers reject blank text, unless it carries a signature.
        return tuple(item for item in items if not isinstance(item, Text) or item.native or item.text.strip())

    def _close_block(self) -> None:
        if self._deltas:
            self._items.append(self._kind("".join(self._deltas)))
            self._deltas.clear()


class PartialArguments:
    """The arguments of a call that is still streaming."""

    def __init__(self) -> None:
        self._json = bytearray()
        self._due = 0

    def extend(self, text: str) -> Arguments | None:
        """The arguments so far, each time they have grown by a sixteenth. That keeps the total work linear."""
        from jiter import from_json  # noqa: PLC0415

        self._json += text.encode()
        if len(self._json) < self._due:
            return None
        self._due = len(self._json) * 17 // 16
        try:
            arguments = from_json(bytes(self._json), partial_mode="trailing-strings")
        except ValueError:
            return None
        return arguments if isinstance(arguments, dict) else None
