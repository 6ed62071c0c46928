"""A scripted model and saved threads, for testing programs that use Treadle. Everything else stays real."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any

import msgspec

from treadle.automation.replay import replay
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import ProviderError
from treadle.kernel.events import TextDelta
from treadle.kernel.messages import ToolCall, ToolResult, Usage
from treadle.kernel.provider import Chunk, ReplyEnd, Request

Part = str | Chunk | ProviderError | threading.Event
"""Text, a chunk such as a `call`, a failure, or an event that the stream waits for."""
Scripted = Part | Iterable[Part] | Callable[[Request], Part | Iterable[Part]]


def call(name: str, /, **arguments: Any) -> ToolCall:
    return ToolCall("", name, msgspec.json.encode(arguments).decode())


def shell(command: str, **arguments: Any) -> ToolCall:
    return call("shell", command=command, **arguments)


class ScriptedModel:
    """Gives its replies in order, and keeps each request. Use it as `Agent(**model.options)`."""

    def __init__(self, *replies: Scripted) -> None:
        self.requests: list[Request] = []
        self._replies = deque(replies)

    @property
    def options(self) -> dict[str, Any]:
        return {"model": "scripted/model", "custom_providers": {"scripted": self}}

    @property
    def results(self) -> list[ToolResult]:
        """The tool results in the latest request, oldest first."""
        return [result for message in self.requests[-1].messages for result in message.results]

    def replies(self, *replies: Scripted) -> None:
        """Add replies. Each is one part, several, or a function that makes them from the request."""
        self._replies.extend(replies)

    def stream(self, request: Request, cancel: CancelToken) -> Generator[Chunk, None, None]:
        self.requests.append(request)
        if not self._replies:
            raise ProviderError(f"The scripted model has no reply left for request {len(self.requests)}.")
        scripted = self._replies.popleft()
        reply = scripted(request) if callable(scripted) else scripted
        for part in reply if isinstance(reply, Iterable) and not isinstance(reply, str) else [reply]:
            if isinstance(part, ProviderError):
                raise part
            if isinstance(part, threading.Event):
                cancel.wait(part)
                continue
            yield TextDelta(part) if isinstance(part, str) else part
            if isinstance(part, ReplyEnd):
                return
        size = len(msgspec.json.encode([request.system, request.tools, request.messages]))
        yield ReplyEnd(usage=Usage(size // 4, 10))


def assert_replays(saved: str | os.PathLike[str], *, ignore: Sequence[str] = (), **options: Any) -> None:
    """Run a saved thread's replies again, and fail if a tool now gives another result.

    `saved` is a folder that `treadle replay --save` wrote, or a journal. Text that matches a regular expression in
    `ignore` may differ. `options` are those of `Agent`, such as `tools`.
    """
    report = replay(saved, ignore=ignore, **options)
    if report.differences:
        raise AssertionError(report.describe())
