"""The most tokens that a prompt can take, whichever tokenizer reads it. A token is at least one byte."""

from collections.abc import Sequence

import msgspec

from treadle.kernel.messages import Image, Message, ToolResult
from treadle.kernel.provider import Request, ToolSpec

MAX_IMAGE_TOKENS = 5000
FRAMING = 64
"""What a chat template may put around an item or a tool."""


class TokenUpperBound:
    """The bound for one thread. What its provider has counted stands at that count, the rest at its size in bytes."""

    def __init__(self) -> None:
        self._uncounted_replies = 1
        """Since the last count. The last reply of a resumed thread may have broken off."""
        self._counted_tools: Sequence[ToolSpec] | None = None

    def of(self, request: Request, counted: int) -> int:
        """The bound for a request. `counted` is the provider's last count of this thread's prompt and reply, or 0."""
        fresh = self._since_count(request.messages) if counted else request.messages
        system = "" if counted else request.system
        tools = () if counted and self._counted_tools in (None, request.tools) else request.tools
        parts = [system, request.output_schema, *tools, *(item for message in fresh for item in message.items)]
        return counted + sum(FRAMING + _most(part) for part in parts if part)

    def replied(self, request: Request, *, counted: bool) -> None:
        """Call it for each step that got a reply, or a part of one."""
        if counted:
            self._uncounted_replies, self._counted_tools = 0, request.tools
        else:
            self._uncounted_replies += 1

    def _since_count(self, messages: Sequence[Message]) -> Sequence[Message]:
        replies = 0
        for at in reversed(range(len(messages))):
            replies += messages[at].role == "assistant"
            if replies > self._uncounted_replies:
                return messages[at + 1 :]
        return messages


def _most(part: object) -> int:
    """Text is measured as JSON, since some templates show a model that, escapes and all."""
    if isinstance(part, Image):
        return MAX_IMAGE_TOKENS
    if isinstance(part, ToolResult):
        return _most((part.call_id, part.output)) + MAX_IMAGE_TOKENS * len(part.images)
    return len(msgspec.json.encode(part))
