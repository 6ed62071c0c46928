"""How much of the window things take, and how to make text fit. No tokenizer is loaded: a token is about 4 bytes."""

from collections.abc import Iterable
from itertools import takewhile

import msgspec

from treadle.kernel.messages import Image, Item, Message, ToolCall, ToolResult
from treadle.kernel.state import Epoch, State

BYTES_A_TOKEN = 4
IMAGE_TOKENS = 1_200
FRAMING_TOKENS = 10


class TokenCounter:
    """The size of a thread's prompt, from step to step. It measures each message once."""

    def __init__(self) -> None:
        self.fixed = 0
        """The system prompt and tools of the latest epoch."""
        self._epoch: Epoch | None = None
        self._last: Message | None = None
        self._count = self._history = 0

    def read(self, state: State) -> int:
        """The size in tokens. Call it between steps, when no message is still growing."""
        messages = state.messages
        if state.epoch is not self._epoch or self._last not in messages[self._count - 1 : self._count]:
            self._count = self._history = 0
        if state.epoch and state.epoch is not self._epoch:
            self.fixed = sum(epoch_tokens(state.epoch))
        self._history += tokens(messages[self._count :])
        self._epoch, self._count, self._last = state.epoch, len(messages), messages[-1] if messages else None
        # Some servers count nothing, or only what was left after they cut the prompt.
        return max(self.fixed + self._history, _as_counted(state))


def _as_counted(state: State) -> int:
    """The provider's count at the last reply, and an estimate of what has come since."""
    since = takewhile(lambda message: message.role != "assistant", reversed(state.messages))
    return state.context_tokens + tokens(since) if state.context_tokens else 0


def epoch_tokens(epoch: Epoch) -> tuple[int, int]:
    """The size of the system prompt, and that of the tools."""
    return text_tokens(epoch.system), len(msgspec.json.encode(epoch.tools)) // BYTES_A_TOKEN


def tokens(messages: Iterable[Message]) -> int:
    return sum(FRAMING_TOKENS + _item_tokens(item) for message in messages for item in message.items)


def text_tokens(text: str) -> int:
    return byte_length(text) // BYTES_A_TOKEN


def byte_length(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


def _item_tokens(item: Item) -> int:
    match item:
        case Image():
            return IMAGE_TOKENS
        case ToolCall():
            return text_tokens(item.name) + text_tokens(item.arguments)
        case ToolResult():
            copies = 2 if item.tools else 1  # the tools that it describes may be declared too
            return text_tokens(item.output) * copies + IMAGE_TOKENS * len(item.images)
    return text_tokens(item.text)


def fair_share(sizes: Iterable[int], budget: int) -> int:
    """The highest cap under which `sizes` fit in `budget`. The small stay whole, and the large share the rest."""
    ascending = sorted(sizes)
    left = max(budget, 0)
    for index, size in enumerate(ascending):
        if size > (share := left // (len(ascending) - index)):
            return share
        left -= size
    return max(budget, 0)


def first_bytes(text: str, count: int) -> str:
    return text[:count].encode(errors="replace")[:count].decode(errors="ignore")


def clipped(start: str, end: str, length: int, limit: int, where: object = "") -> str:
    """At most `limit` characters of a text of `length`, which begins as `start` does and finishes as `end` does.

    `where` tells the reader where to find the rest.
    """

    def gap(size: int) -> str:
        return "\n[" + f"{size:,} characters of output left out. {where}".strip() + "]\n"

    if length <= limit:
        return end
    room = max(2, limit - len(gap(length)))
    # The end gets more, because that is where a command says what went wrong.
    head, tail = start[: room * 2 // 5], end[-(room * 3 // 5) :]
    if (cut := head.rfind("\n", len(head) // 2)) >= 0:
        head = head[:cut]
    tail = tail[tail.find("\n", 0, len(tail) // 2) + 1 :]
    return head + gap(length - len(head) - len(tail)) + tail


def with_footer(output: str, remark: str) -> str:
    """The output with Treadle's own words after it, in brackets on a line of their own."""
    return f"{output}[{remark}]" if output.endswith("\n") or not output else f"{output}\n[{remark}]"
