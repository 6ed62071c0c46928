"""Searches everything that a thread ever held, whatever compaction has since dropped."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from treadle.journal.file import read_records
from treadle.journal.listing import ThreadInfo, describe
from treadle.kernel.errors import ConfigError, JournalError
from treadle.kernel.messages import Image, Item, Message, Text, ToolCall, ToolResult
from treadle.kernel.state import Added, Record, TurnBegan

LONGEST_QUERY = 1_000


class Query:
    """Words to find, in any order and any letter case."""

    def __init__(self, text: str) -> None:
        self.words = [*dict.fromkeys(filter(None, (word.strip("\"'`") for word in text.lower().split())))]
        if not self.words or len(text) > LONGEST_QUERY:
            raise ConfigError(f"Give some words to search for, {LONGEST_QUERY:,} characters at most.")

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
        return "…" * (start > 0) + text[start : start + width] + "…" * (start + width < len(text))


def journalled(records: Iterable[Record]) -> Iterator[tuple[int, Message]]:
    """Each message with the number of its turn. A reply that made calls may come in several parts."""
    turn = 0
    for record in records:
        turn += isinstance(record, TurnBegan)
        if isinstance(record, Added):
            yield turn, record.message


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


def first_match(journal: Path, query: Query) -> ThreadInfo | None:
    if not (info := describe(journal)) or query.found(info.title) == query.words:
        return info
    with suppress(JournalError):  # another process has deleted it
        for _, message in journalled(read_records(journal)):
            if message.kind != "note" and query.found(text := as_text(message)) == query.words:
                return info._replace(excerpt=" ".join(query.excerpt(text, 100).split()))
    return None
