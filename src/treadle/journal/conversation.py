"""The one reader of a journal as a conversation: its turns, steps and messages, and what an undo took back.

Unlike the model's history, a conversation keeps what a compaction replaced. Everything here streams, so that a caller
who needs only the first prompt reads no further.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

from treadle.kernel.errors import ConfigError
from treadle.kernel.messages import Image, Item, Message, Text, ToolCall, ToolResult, subject_of
from treadle.kernel.state import Added, Record, Removed, Snapshot, TurnBegan, UsageRecorded

MAX_QUERY_CHARS = 1_000
MAX_CALL_TITLE_CHARS = 120


class Query:
    """Words to find, in any order and any letter case."""

    def __init__(self, text: str) -> None:
        self.words = [*dict.fromkeys(filter(None, (word.strip("\"'`") for word in text.lower().split())))]
        if not self.words or len(text) > MAX_QUERY_CHARS:
            raise ConfigError(f"Give some words to search for, {MAX_QUERY_CHARS:,} characters at most.")

    def found(self, text: str) -> list[str]:
        lowered = text.lower()
        return [word for word in self.words if word in lowered]

    def excerpt(self, text: str, width: int) -> str:
        """The text around the whole phrase, or failing that around the rarest word."""
        lowered = text.lower()
        phrase = " ".join(self.words)
        word = phrase if phrase in lowered else min(self.found(text), key=lowered.count, default="")
        match = re.search(re.escape(word), text, re.IGNORECASE)
        start = max(0, match.start() - width // 3) if match else 0
        end = start + width
        return f"{'…' if start else ''}{text[start:end]}{'…' if end < len(text) else ''}"


def as_text(message: Message) -> str:
    return "\n".join(filter(None, map(_item_text, message.items)))


def _item_text(item: Item) -> str:
    match item:
        case Text():
            return item.text
        case ToolCall():
            return f"{item.name} {item.arguments}"
        case ToolResult():
            return item.output if item.status == "success" else f"({item.status}) {item.output}"
    return "[image]" if isinstance(item, Image) else ""


def speaker(message: Message) -> str:
    return message.role if message.kind in ("said", "steer") else message.kind


class Located(NamedTuple):
    """A record, with its place in the conversation."""

    record: Record
    turn: int
    step: int
    """The number of the turn's latest reply, or 0 before its first. A reply that makes calls comes in several parts."""
    first_call: ToolCall | None
    """The first call of a reply, from when it is journalled up to and including the record of that reply's usage."""


def locate(records: Iterable[Record]) -> Iterator[Located]:
    """Each record with its place. A reply with calls is journalled before its usage, and one without them after."""
    turn, step, reply_id, first_call = 0, 0, "", None
    for record in records:
        match record:
            case Snapshot():
                turn = record.state.turns
            case TurnBegan():
                turn, step, first_call = turn + 1, 0, None
            case Added(message=message) if message.role == "assistant" and message.id != reply_id:
                step, reply_id, first_call = step + 1, message.id, next(iter(message.calls), None)
        yield Located(record, turn, step, first_call)
        if is_reply_usage(record):
            first_call = None


def is_reply_usage(record: Record) -> bool:
    """Whether it counts a request for the conversation's next reply, as opposed to one for a title or a summary."""
    return isinstance(record, UsageRecorded) and record.purpose in ("step", "interrupted")


def all_messages(records: Iterable[Record]) -> Iterator[Message]:
    """Every message that the thread ever held, undone ones too."""
    return (record.message for record in records if isinstance(record, Added))


def prompts(records: Iterable[Record]) -> Iterator[tuple[int, str]]:
    """The text with which the user began each turn, after that turn's number."""
    for record, turn, _, _ in locate(records):
        if isinstance(record, Added) and record.message.role == "user" and record.message.kind == "said":
            yield turn, record.message.text


def conversation(records: Iterable[Record]) -> list[Message]:
    """The messages that were neither undone nor removed, in order."""
    records = list(records)
    gone = undone_ids(records).union(*(record.message_ids for record in records if isinstance(record, Removed)))
    return [message for message in all_messages(records) if message.id not in gone]


def by_point(records: Iterable[Record]) -> dict[str, list[Message]]:
    """The conversation, under the names of its turns and steps."""
    records, points = list(records), dict[str, list[Message]]()
    live = set(map(id, conversation(records)))
    for record, turn, step, _ in locate(records):
        if isinstance(record, Added) and id(record.message) in live:
            points.setdefault(f"{turn}.{step}" if step else str(turn), []).append(record.message)
    return points


def undone_ids(records: Iterable[Record]) -> set[str]:
    """The ids of the messages that an undo took back, and no redo restored.

    Each message points to the one before it, and an undo or a redo only changes which is the last.
    """
    before: dict[str, str | None] = {}
    last = None
    for record in records:
        messages: Iterable[Message] = ()
        match record:
            case Added():
                messages = [record.message]
            case Snapshot() if record.undo:
                held = {message.id for message in record.state.messages}
                last = next((id for id in reversed(before) if id in held), None)
            case Snapshot():
                messages = record.state.messages
        for message in messages:
            if message.id not in before:
                before[message.id], last = last, message.id
    while last:
        last = before.pop(last)
    return set(before)


def arguments_of(call: ToolCall) -> dict[str, Any]:
    return msgspec.json.decode(call.arguments, type=dict[str, Any])


def title_of(call: ToolCall) -> str:
    """One line that names a saved call: its tool and its subject. It does not need the tool, which may be gone."""
    subject = subject_of(arguments_of(call))[: MAX_CALL_TITLE_CHARS * 2]
    return " ".join(f"{call.name} {subject}".split())[:MAX_CALL_TITLE_CHARS]
