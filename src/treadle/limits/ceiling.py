"""The most tokens that messages can be expected to take, whichever tokenizer reads them."""

import zlib
from collections.abc import Iterable

from treadle.context.size import FRAMING_TOKENS
from treadle.kernel.messages import Image, Item, Message, ToolCall, ToolResult

LARGEST_IMAGE = 5000
LETTERS_A_TOKEN = 3
_LETTERS = bytes([*range(ord("A"), ord("Z") + 1), *range(ord("a"), ord("z") + 1)])


def most_tokens(messages: Iterable[Message]) -> int:
    return sum(FRAMING_TOKENS + _item(item) for message in messages for item in message.items)


def _item(item: Item) -> int:
    match item:
        case Image():
            return LARGEST_IMAGE
        case ToolCall():
            return _text(item.name + item.arguments)
        case ToolResult():
            return _text(item.output) + LARGEST_IMAGE * len(item.images)
    return _text(item.text)


def _text(text: str) -> int:
    """Any byte but a letter may be a token by itself. Letters that form no words show by not compressing."""
    data = text.encode(errors="replace")
    others = len(data.translate(None, _LETTERS))
    return max(others + (len(data) - others) // LETTERS_A_TOKEN, len(zlib.compress(data, 1)))
