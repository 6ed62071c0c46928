"""A journal as a reader wants it: whole replies, each call beside its result, and when everything happened."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from treadle.journal.file import read_header, read_records
from treadle.journal.listing import describe
from treadle.kernel.errors import ConfigError
from treadle.kernel.messages import Image, Message, Reasoning, ToolCall, ToolResult, Usage
from treadle.kernel.provider import ToolSpec
from treadle.kernel.state import (
    Added,
    CallBegan,
    Epoch,
    Record,
    Removed,
    Resumed,
    Snapshot,
    State,
    StateSet,
    TurnEnded,
    UsageRecorded,
    apply,
)


class ToolUse(Struct):
    """A call, and what came of it. It has no result if the thread was killed first."""

    call: ToolCall
    began: float
    ended: float
    result: ToolResult | None = None

    @property
    def arguments(self) -> dict[str, Any]:
        return msgspec.json.decode(self.call.arguments, type=dict[str, Any])

    @property
    def title(self) -> str:
        subject = next((value for value in self.arguments.values() if isinstance(value, str)), "")
        return " ".join(f"{self.call.name} {subject[:200]}".split())[:120]

    @property
    def status(self) -> str:
        return self.result.status if self.result else "unfinished"


class TranscriptEntry(Struct):
    """What one party said. Treadle's entries are its notes to the model, and events such as a compaction."""

    speaker: Literal["user", "model", "treadle"]
    at: float
    text: str = ""
    reasoning: str = ""
    images: list[Image] = []
    uses: list[ToolUse] = []
    model: str = ""
    usage: Usage | None = None
    undone: bool = False


class Transcript:
    """Everything that a thread ever held, whatever compaction has since dropped. Reading it takes no lock."""

    def __init__(self, journal: str | os.PathLike[str]) -> None:
        """It also takes a folder that holds one, as a batch's task and a saved replay do."""
        journal = Path(journal, "journal.jsonl") if os.path.isdir(journal) else Path(journal)
        if not (header := read_header(journal)):
            raise ConfigError(f"{journal} is not a thread's journal, or its first line is damaged.")
        self.journal = journal
        self.id, self.cwd, self.parent, self.created = header.id, Path(header.cwd), header.parent, header.created
        self.title = info.title if (info := describe(journal)) else "Untitled"
        self.entries: list[TranscriptEntry] = []
        self.requests: list[UsageRecorded] = []
        self.system = self.model = self.profile = ""
        self.tools: tuple[ToolSpec, ...] = ()
        self.state = State()
        self._by_id: dict[str, TranscriptEntry] = {}
        self._uses: dict[str, ToolUse] = {}
        self._replying: TranscriptEntry | None = None
        self._unclaimed: Usage | None = None
        for record in read_records(journal, self._report_damage):
            self._take(record)
            self.state = apply(self.state, record)

    @property
    def uses(self) -> list[ToolUse]:
        return [use for entry in self.entries for use in entry.uses]

    @property
    def usage(self) -> Usage:
        return sum((request.usage for request in self.requests), Usage())

    def sub_agents(self) -> Iterator["Transcript"]:
        """Its own sub-agents, and theirs, whose journals lie in `agents/` beside it."""
        headers = {path: read_header(path) for path in self.journal.parent.glob("agents/*.jsonl")}
        family = {self.id}
        for path, header in sorted(((p, h) for p, h in headers.items() if h), key=lambda pair: pair[1].created):
            if header.parent in family:
                family.add(header.id)
                yield Transcript(path)

    def _take(self, record: Record) -> None:
        match record:
            case Added():
                self._add(record.message, record.at)
            case CallBegan() if use := self._uses.get(record.call_id):
                use.began = use.ended = record.at
            case UsageRecorded():
                self.requests.append(record)
                if record.purpose == "step":
                    self._account(record.usage)
            case Epoch() if not self.model:
                self.system, self.model, self.tools = record.system, record.model, record.tools
                self.profile = record.variant.partition(" ")[0]
            case Snapshot():
                self._rewritten(record)
            case Removed():
                self._remark(record.at, "Treadle took a message out of the history.")
            case Resumed():
                self._remark(record.at, "The turn was cut short by a crash, and the thread was resumed.")
            case TurnEnded() if record.stop != "end_turn":
                self._remark(record.at, f"The turn stopped ({record.stop}). {record.error}".strip())
            case StateSet(key="passed"):
                self._remark(record.at, f"The check passed: {record.value}")

    def _add(self, message: Message, at: float) -> None:
        if message.role == "tool":
            self._finish(message.results, at)
            return
        if not (entry := self._by_id.get(message.id)):
            entry = self._by_id[message.id] = self._begin(message, at)
            self.entries.append(entry)
        entry.text = "\n\n".join(filter(None, (entry.text, message.text)))
        for item in message.items:
            if isinstance(item, Reasoning):
                entry.reasoning += item.text
            elif isinstance(item, Image):
                entry.images.append(item)
            elif isinstance(item, ToolCall):
                entry.uses.append(self._uses.setdefault(item.id, ToolUse(item, at, at)))

    def _begin(self, message: Message, at: float) -> TranscriptEntry:
        usage, self._unclaimed, self._replying = self._unclaimed, None, None
        if message.role == "user":
            return TranscriptEntry("user" if message.kind in ("said", "steer") else "treadle", at)
        reply = TranscriptEntry("model", at, model=message.origin, usage=usage)
        self._replying = None if usage else reply
        return reply

    def _account(self, usage: Usage) -> None:
        """A reply with calls is journalled before its usage, and one without them after."""
        if self._replying:
            self._replying.usage, self._replying = usage, None
        else:
            self._unclaimed = usage

    def _finish(self, results: list[ToolResult], at: float) -> None:
        for result in results:
            if use := self._uses.get(result.call_id):
                use.result, use.ended = result, at

    def _rewritten(self, snapshot: Snapshot) -> None:
        kind = snapshot.reason.partition(" ")[0]
        before, after = ({message.id for message in state.messages} for state in (self.state, snapshot.state))
        if kind in ("undo", "redo"):
            for id in (before ^ after) & self._by_id.keys():
                self._by_id[id].undone = id not in after
            self._remark(snapshot.at, f"The user ran {kind}.")
        else:
            new = [m.text for m in snapshot.state.messages if m.kind == "summary" and m.id not in before]
            self._remark(snapshot.at, "\n\n".join([f"The history was rewritten ({snapshot.reason}).", *new]))

    def _report_damage(self, _: str) -> None:
        self._remark(self.entries[-1].at if self.entries else self.created, "A damaged record was skipped here.")

    def _remark(self, at: float, text: str) -> None:
        self.entries.append(TranscriptEntry("treadle", at, text))
