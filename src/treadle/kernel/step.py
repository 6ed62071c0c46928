"""One step: a model request, whose reply is kept as it arrives, and whose calls start as each is complete."""

from __future__ import annotations

from collections import defaultdict
from contextlib import closing
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from treadle.kernel.errors import Cancelled, ProviderError, ToolError
from treadle.kernel.events import MessageAdded, MessageRemoved, ReasoningDelta, TextDelta, ToolDrafted, ToolStarted
from treadle.kernel.messages import Arguments, Item, Message, Reasoning, Text, ToolCall, ToolResult, new_id
from treadle.kernel.provider import ArgumentsDelta, Chunk, ReplyEnd, Request
from treadle.kernel.scheduler import ScheduledCall, Scheduler
from treadle.kernel.state import Added

if TYPE_CHECKING:
    from treadle.kernel.turn import Turn

MAX_CALLS = 1_000
TOO_MANY_CALLS = "Not run: one reply may make {most:,} calls, so it was cut off here. Go on from the results so far."
BROKEN_JSON = (
    "Not run: the arguments are not one JSON object ({problem}). They ended with: {tail}\n"
    "Send the call again with valid JSON. If it was cut off by the output limit, split the work into smaller calls."
)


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
