"""A journal as a reader wants it: whole replies, each call beside its result, and when everything happened."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from treadle.journal.conversation import arguments_of, locate, title_of, undone_ids
from treadle.journal.file import read_header, read_records
from treadle.journal.tail import has_rewind
from treadle.journal.threads import descendants, describe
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
    WarningRecorded,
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
        return arguments_of(self.call)

    @property
    def title(self) -> str:
        return title_of(self.call)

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
    note: bool = False
    """Whether it is Treadle's note to the model, rather than an event."""


class Transcript:
    """Everything that a thread ever held, whatever compaction has since dropped. Reading it takes no lock."""

    def __init__(self, journal: str | os.PathLike[str], start: int | None = None, end: int | None = None) -> None:
        """Read a journal, or the one in a folder such as a saved replay: all of it, or a range of its bytes."""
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
        self._early_usage: Usage | None = None
        """The usage of a reply without calls, which is journalled before that reply."""
        for record, _, _, first_call in locate(read_records(journal, self._report_damage, start, end)):
            self._take(record, first_call)
            self.state = apply(self.state, record)
        if not start or has_rewind(journal, start):
            for id in undone_ids(read_records(journal)) & self._by_id.keys():
                self._by_id[id].undone = True

    @property
    def uses(self) -> list[ToolUse]:
        return [use for entry in self.entries for use in entry.uses]

    @property
    def usage(self) -> Usage:
        return sum((request.usage for request in self.requests), Usage())

    def sub_agents(self) -> Iterator["Transcript"]:
        """Its own sub-agents, and theirs, whose journals lie in `agents/` beside it."""
        return map(Transcript, descendants(self.id, self.journal.parent.glob("agents/*.jsonl")))

    def _take(self, record: Record, first_call: ToolCall | None) -> None:
        match record:
            case Added():
                self._add(record.message, record.at)
            case CallBegan() if use := self._uses.get(record.call_id):
                use.began = use.ended = record.at
            case UsageRecorded():
                self.requests.append(record)
                if record.purpose == "step" and first_call:
                    next(entry for entry in reversed(self.entries) if entry.uses).usage = record.usage
                elif record.purpose == "step":
                    self._early_usage = record.usage
            case Epoch() if not self.model:
                self.system, self.model, self.tools = record.system, record.model, record.tools
                self.profile = record.variant.partition(" ")[0]
            case Snapshot():
                self._remark(record.at, self._describe(record))
            case Removed():
                self._remark(record.at, "Treadle took a message out of the history.")
            case Resumed():
                self._remark(record.at, "The turn was cut short by a crash, and the thread was resumed.")
            case TurnEnded() if record.stop != "end_turn":
                self._remark(record.at, f"The turn stopped ({record.stop}). {record.error}".strip())
            case WarningRecorded():
                self._remark(record.at, f"Warning: {record.message}")
            case StateSet(key="passed"):
                self._remark(record.at, f"The check passed: {record.value}")

    def _add(self, message: Message, at: float) -> None:
        if message.role == "tool":
            for result in message.results:
                if use := self._uses.get(result.call_id):
                    use.result, use.ended = result, at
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
        usage, self._early_usage = self._early_usage, None
        if message.role == "user":
            said = message.kind in ("said", "steer")
            return TranscriptEntry("user" if said else "treadle", at, note=not said)
        return TranscriptEntry("model", at, model=message.origin, usage=usage)

    def _describe(self, snapshot: Snapshot) -> str:
        if snapshot.undo:
            return f"The user ran {snapshot.reason}."
        before = {message.id for message in self.state.messages}
        summaries = [m.text for m in snapshot.state.messages if m.kind == "summary" and m.id not in before]
        return "\n\n".join([f"The history was rewritten ({snapshot.reason}).", *summaries])

    def _report_damage(self, _: str) -> None:
        self._remark(self.entries[-1].at if self.entries else self.created, "A damaged record was skipped here.")

    def _remark(self, at: float, text: str) -> None:
        self.entries.append(TranscriptEntry("treadle", at, text))
