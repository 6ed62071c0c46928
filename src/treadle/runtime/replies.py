"""Redacts what the model itself says, before it is shown or kept."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import Any

import msgspec
from msgspec.structs import replace

from treadle.base.redactor import RedactedStream, Redactor
from treadle.kernel.cancel import CancelToken
from treadle.kernel.events import ReasoningDelta, TextDelta
from treadle.kernel.messages import Reasoning, Text, ToolCall
from treadle.kernel.provider import ArgumentsDelta, Chunk, Provider, Request


class RedactedReply:
    """A provider for one reply. The call that runs must get the real arguments, so it keeps them for `restored`."""

    def __init__(self, provider: Provider, redactor: Redactor) -> None:
        self._provider, self._redactor = provider, redactor
        self._prose = RedactedStream(redactor)
        self._kind: type[TextDelta | ReasoningDelta] = TextDelta
        self._drafts: defaultdict[str, RedactedStream] = defaultdict(lambda: RedactedStream(redactor))
        self._originals: dict[str, str] = {}
        self._changed = False
        """Whether a finished part of the reply has been redacted."""

    def stream(self, request: Request, cancel: CancelToken) -> Generator[Chunk, None, None]:
        with closing(self._provider.stream(request, cancel)) as chunks:
            for chunk in chunks:
                yield from self._redacted(chunk)
        yield from self._held_back()

    def restored(self, value: Any) -> Any:
        """A call's arguments as the model sent them."""
        return _map_strings(value, lambda text: self._originals.get(text, text)) if self._originals else value

    def _redacted(self, chunk: Chunk) -> Iterator[Chunk]:
        if type(chunk) is not self._kind:
            yield from self._held_back()
        match chunk:
            case TextDelta() | ReasoningDelta():
                self._kind = type(chunk)
                if text := self._prose.feed(chunk.text):
                    yield self._kind(text)
            case ArgumentsDelta():
                yield replace(chunk, text=self._drafts[chunk.id].feed(chunk.text))
            case Reasoning():
                yield self._reasoning(chunk)
            case Text():
                yield replace(chunk, text=self._clean(chunk.text))
            case ToolCall():
                yield replace(chunk, arguments=self._arguments(chunk.arguments))
            case _:
                yield chunk

    def _held_back(self) -> Iterator[Chunk]:
        if text := self._prose.end():
            yield self._kind(text)

    def _reasoning(self, thought: Reasoning) -> Reasoning:
        """A signature covers its text and all before it, so from the first change on, reasoning goes unsigned."""
        text, native = _map_strings([thought.text, thought.native], self._clean)  # some providers repeat the text there
        if self._changed and native:
            native = {"field": native["field"]} if "field" in native else None  # it only says where the text goes back
        return Reasoning(text, native)

    def _arguments(self, json: str) -> str:
        try:
            sent = msgspec.json.decode(json)
            clean = _map_strings(sent, self._hide)
        except (ValueError, RecursionError):
            return self._clean(json)
        return json if clean == sent else msgspec.json.encode(clean).decode()

    def _hide(self, text: str) -> str:
        if (clean := self._clean(text)) != text:
            self._originals[clean] = text
        return clean

    def _clean(self, text: str) -> str:
        clean = self._redactor.redact(text)
        self._changed |= clean != text
        return clean


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    match value:
        case str():
            return change(value)
        case list():
            return [_map_strings(item, change) for item in value]
        case dict():
            return {key: _map_strings(item, change) for key, item in value.items()}
    return value
