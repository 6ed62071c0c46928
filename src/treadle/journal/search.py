"""What a search of messages looks for, and the text in which it looks."""

import re

from treadle.kernel.errors import ConfigError
from treadle.kernel.messages import Image, Item, Message, Text, ToolCall, ToolResult

MAX_QUERY_CHARS = 1_000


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
