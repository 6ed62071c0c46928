"""One model request, and the calls in its reply."""

from __future__ import annotations

from collections import defaultdict
from contextlib import closing, suppress
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from treadle.kernel.draft import Draft, PartialArguments
from treadle.kernel.errors import Cancelled, ProviderError, ToolError
from treadle.kernel.events import MessageAdded, MessageRemoved, ReasoningDelta, TextDelta, ToolDrafted, ToolStarted
from treadle.kernel.exchange import exchange
from treadle.kernel.hooks import StepConfig
from treadle.kernel.messages import Message, Reasoning, Text, ToolCall, ToolResult, new_id
from treadle.kernel.provider import ArgumentsDelta, Chunk, ReplyEnd, Request
from treadle.kernel.scheduler import Scheduler
from treadle.kernel.state import Added
from treadle.kernel.tool import Arguments, Call

if TYPE_CHECKING:
    from treadle.kernel.turn import Turn

MOST_CALLS = 1_000
TOO_MANY_CALLS = "Not run: one reply may make {most:,} calls, so it was cut off here. Go on from the results so far."
BROKEN_JSON = (
    "Not run: the arguments are not one JSON object ({problem}). They ended with: {tail}\n"
    "Send the call again with valid JSON. If it was cut off by the output limit, split the work into smaller calls."
)


class Step:
    """After `run`, it holds the `reply`, how that `end`ed, and the `results` in call order."""

    def __init__(self, turn: Turn, setup: StepConfig, request: Request) -> None:
        self.request = request
        self.reply = Message(new_id(), "assistant", (), origin=request.model.id)
        self.end = ReplyEnd()
        self.results: list[ToolResult] = []
        self._turn, self._engine, self._setup = turn, turn.engine, setup
        self._scheduler = Scheduler(turn, parallel=setup.parallel_tools)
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
            with closing(exchange(self._engine, self.request, self._turn.cancel)) as chunks:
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
            case ToolCall() if len(self.reply.calls) >= MOST_CALLS:
                self._refuse(chunk, {}, TOO_MANY_CALLS.format(most=MOST_CALLS))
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
            self._refuse(wanted, {}, BROKEN_JSON.format(problem=error, tail=wanted.arguments[-80:]))
            return
        try:
            tool, meant = self._setup.resolve(wanted.name, arguments)
            valid = tool.validate(meant)
        except ToolError as error:
            self._refuse(wanted, arguments, str(error))
            return
        call = Call(self._turn, self._keep_call(wanted, arguments), tool, valid)
        self._engine.emit(ToolStarted(call.id, tool.name, meant, tool.traits.kind, call.title, call.paths))
        self._scheduler.add(call)

    def _preview(self, delta: ArgumentsDelta) -> bool:
        tool = None
        with suppress(ToolError):  # an unknown tool is reported when its call is complete
            tool, _ = self._setup.resolve(delta.name, {})
        if not (tool and tool.traits.preview and (arguments := self._partial[delta.id].extend(delta.text))):
            return True
        self._engine.emit(ToolDrafted(delta.id, delta.name, arguments))
        try:
            # While earlier calls run, what looks wrong now may be right by the time this one starts.
            if self._scheduler.idle:
                tool.traits.preview(Call(self._turn, delta.id, tool, arguments))
        except ToolError as error:
            self._refuse(ToolCall(delta.id, delta.name, msgspec.json.encode(arguments).decode()), arguments, str(error))
            return False
        return True

    def _refuse(self, wanted: ToolCall, arguments: Arguments, reason: str) -> None:
        call_id = self._keep_call(wanted, arguments)
        self._engine.emit(ToolStarted(call_id, wanted.name, arguments))
        self._scheduler.settle(ToolResult(call_id, "error", reason, ran=False))

    def _keep_call(self, wanted: ToolCall, arguments: Arguments) -> str:
        """Put the call in the history in a form that every provider accepts. Returns its id there."""
        call_id = self._engine.claim_call_id(wanted.id)
        text = wanted.arguments if arguments else "{}"
        self._draft.add(replace(wanted, id=call_id, name=wanted.name or "unnamed", arguments=text))
        self._keep()
        return call_id

    def _keep(self) -> None:
        if items := self._draft.take():
            self._engine.record(Added(message=replace(self.reply, items=items)))
            self.reply = replace(self.reply, items=self.reply.items + items)
