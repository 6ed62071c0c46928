"""What every protocol's reader shares: framing, merged deltas, calls that arrive in pieces, and the end of a reply."""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, Generic, Literal, Protocol, TypeVar

import msgspec

from treadle.kernel.errors import ProviderError
from treadle.kernel.events import ReasoningDelta, TextDelta
from treadle.kernel.messages import Arguments, Native, Reasoning, Text, ToolCall, Usage, new_id
from treadle.kernel.provider import ArgumentsDelta, Chunk, ToolSpec
from treadle.models.endpoint import Dialect

Json = dict[str, Any]
MAX_LINE_BYTES = 64 << 20
LONG_PATIENCE = 5
"""The patience for a server that is silent while its model reasons, or writes a call that then arrives whole."""


class Framing(Protocol):
    def feed(self, data: bytes) -> list[bytes]: ...


class Lines:
    """Cuts newline-delimited JSON into lines, however it arrives. Feed it `b""` at the end of the stream."""

    def __init__(self) -> None:
        self._open = bytearray()
        self._after_return = False

    def feed(self, data: bytes) -> list[bytes]:
        return [line for line in self._lines(data) if line.strip()]

    def _lines(self, data: bytes) -> list[bytes]:
        data = data or b"\n\n\n"  # enough to end a last line and its event, even after a lone "\r"
        if self._after_return:
            data = data.removeprefix(b"\n")
        self._after_return = data.endswith(b"\r")
        lines = data.splitlines()
        unended = lines.pop() if lines and not data.endswith((b"\n", b"\r")) else b""
        if lines:
            lines[0] = (bytes(self._open) + lines[0]).removeprefix(b"\xef\xbb\xbf")
            self._open.clear()
        self._open += unended
        if len(self._open) > MAX_LINE_BYTES:
            raise ProviderError(f"The server sent a line of more than {MAX_LINE_BYTES >> 20} MB.")
        return lines


class ServerSentEvents(Lines):
    """Cuts an event stream into each event's data. Every protocol repeats the name there, so names are not kept."""

    def __init__(self) -> None:
        super().__init__()
        self._data: list[bytes] = []

    def feed(self, data: bytes) -> list[bytes]:
        payloads, gathered = [], self._data
        for line in self._lines(data):
            if line.startswith(b"data:"):
                gathered.append(line[5:])
            elif line.startswith(b"error:"):  # older versions of llama.cpp
                gathered.append(b'{"error":%s}' % line[6:])
            elif gathered and not line:
                if payload := b"\n".join(gathered).strip():
                    payloads.append(payload)
                gathered.clear()
        return payloads


class ErrorBody(Exception):
    """A failure that the server reported, perhaps after a 200. The argument is what it said, as bytes."""


class OpenCall:
    """A call that is arriving. It follows the nesting of its JSON, so each piece is looked at once."""

    def __init__(self, id: str, name: str) -> None:
        self.id, self.name = id or f"call_{new_id()}", name
        self.native: Native = None
        self.pieces: list[str] = []
        self.closed = False
        self._seen = self._depth = self._in_string = 0
        self._escape = ""

    def add(self, arguments: str | Arguments) -> None:
        self.pieces.append(arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode())

    def news(self) -> str:
        """What has been added to `pieces` since the last time. It sets `closed` when the outermost brace closes."""
        text, self._seen = "".join(self.pieces[self._seen :]), len(self.pieces)
        bare = (self._escape + text).replace("\\\\", "").replace('\\"', "")
        self._escape = "\\" if bare.endswith("\\") else ""
        parts = bare.split('"')
        outside = "".join(parts[self._in_string :: 2])
        self._in_string ^= (len(parts) - 1) % 2
        self._depth += outside.count("{") - outside.count("}")
        self.closed |= "}" in outside and self._depth == 0
        return text


class Event(msgspec.Struct, gc=False):
    """One payload of a stream. Servers mark a failure in any of these fields."""

    type: Any = ""
    object: Any = ""
    error: Any = None


E = TypeVar("E", bound=Event)


class Reader(Generic[E]):
    """Reads one reply. A subclass implements `_read`, and reports what it finds through the other methods."""

    event: type[E]
    ends_with_done = False
    """Whether `[DONE]` is a terminal signal. Elsewhere it is only a gateway's habit."""
    framing: type[Lines] = ServerSentEvents
    tools: Sequence[ToolSpec] = ()
    patience = 1
    """How many idle timeouts a silence may last at this point of the reply."""

    def __init__(self, dialect: Dialect) -> None:
        self.stop: Literal["end_turn", "max_tokens", "refusal"] = "end_turn"
        self.usage = Usage()
        self.tier: Any = None
        """The service tier that the server says it used."""
        self.explanation, self.searches = "", 0
        self._sources: list[Json] = []
        """The pages that the provider's own search has found."""
        self.continuation: Json = {}
        """The fields to add to the request, if the reply goes on in another."""
        self.complete = False
        """Whether the terminal signal has come, so the reply is whole even if the connection now breaks."""
        self.over = False
        """Whether nothing more will come."""
        self._dialect = dialect
        self.frames: Framing = self.framing()
        self._unframed: bytearray | None = bytearray()
        """The body, for as long as it may be one JSON value and no stream."""
        self._chunks: list[Chunk] = []
        self._kind: type[Text | Reasoning] = Text
        self._block: list[str] = []
        self._shown = 0
        self._calls: deque[OpenCall] = deque()
        self._open: dict[int | str | None, OpenCall] = {}

    def feed(self, data: bytes) -> None:
        """Read more of the body, or `b""` at its end."""
        try:
            for payload in self.frames.feed(data):
                self._unframed = None
                if payload == b"[DONE]":
                    self.complete = self.over = self.complete or self.ends_with_done
                else:
                    self._read_payload(payload)
            if self._unframed is not None:
                self._unframed += data
                if not data and self._unframed.lstrip().startswith((b"{", b"[")):
                    self._read_whole(bytes(self._unframed))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            if not self.complete:
                raise ProviderError(f"The model's stream cannot be read: {error}.", "transient") from None

    def take(self) -> list[Chunk]:
        """The chunks since the last time."""
        self._show()
        self._release_calls()
        chunks, self._chunks = self._chunks, []
        return chunks

    def finish(self) -> None:
        """Let go of what was held back, now that the reply is complete."""
        if pages := {str(page.get("url") or page.get("uri")): page.get("title") or "" for page in self._sources}:
            self._extend(Text, "\n\nSources:" + "".join(f"\n{url} {title}" for url, title in pages.items()))
        for call in self._calls:
            call.closed = True
            if self.stop != "end_turn" and not "".join(call.pieces).strip():
                call.pieces.append("{")  # cut off before its arguments, which is not the same as having none
        if self.stop == "refusal":
            self._calls.clear()

    def _read_payload(self, payload: bytes) -> None:
        event = msgspec.json.decode(payload, type=self.event)
        if event.error or "error" in (event.type, event.object):
            raise ErrorBody(payload)
        self._read(event)

    def _read_whole(self, body: bytes) -> None:
        """Read the answer of a gateway that does not stream."""
        replies = msgspec.json.decode(body, type=Json | list[Json])
        for reply in replies if isinstance(replies, list) else [replies]:
            failed = reply.get("error") or reply.get("object") == "error"
            for event in [reply] if failed else self._as_events(reply):
                self._read_payload(msgspec.json.encode(event))

    def _read(self, event: E) -> None:
        raise NotImplementedError

    def _as_events(self, reply: Json) -> Iterable[Json]:
        """The events in which a whole reply would have been streamed."""
        return [reply]

    def _refuse(self, *reasons: object) -> None:
        self.stop = "refusal"
        self.explanation += next((reason for reason in reasons if reason and isinstance(reason, str)), "")

    def _extend(self, kind: type[Text | Reasoning], text: str | None) -> None:
        if text:
            if self._calls:
                self._release_calls()
            if kind is not self._kind:
                self._end_block()
                self._kind = kind
            self._block.append(text)

    def _sign(self, kind: type[Text | Reasoning], native: Native) -> None:
        """End the text or reasoning that is open, or else add an empty one, with what only its model can read."""
        self._release_calls()
        text = "".join(self._block) if kind is self._kind else ""
        self._end_block()
        self._chunks.append(kind(text, native))

    def _open_call(self, id: str, name: str) -> OpenCall:
        self._calls.append(call := OpenCall(id, name))
        return call

    def _whole_call(self, id: str, name: str, arguments: Arguments, native: Native = None) -> None:
        call = self._open_call(id, name)
        call.add(arguments)
        call.native, call.closed = native, True
        self._release_calls()

    def _release_calls(self) -> None:
        """Pass on the calls that have closed, in order, so that one never starts before an earlier one."""
        while self._calls and ((call := self._calls[0]).name or call.closed):
            self._show()
            news = "" if call.closed else call.news()
            if not call.closed:
                if news:
                    self._chunks.append(ArgumentsDelta(call.id, call.name, news))
                return
            self._end_block()
            self._chunks.append(ToolCall(call.id, call.name, "".join(call.pieces), call.native))
            self._calls.popleft()

    def _show(self) -> None:
        if text := "".join(self._block[self._shown :]):
            self._shown = len(self._block)
            self._chunks.append(TextDelta(text) if self._kind is Text else ReasoningDelta(text))

    def _end_block(self) -> None:
        self._show()
        self._block, self._shown = [], 0


def at(data: Any, *path: str | int) -> Any:
    """What lies at `path` in loosely shaped JSON, or None."""
    try:
        for step in path:
            data = data[step]
    except (LookupError, TypeError):
        return None
    return data


def entries(data: Any, *path: str | int) -> list[Json]:
    return [each for each in found if isinstance(each, dict)] if isinstance(found := at(data, *path), list) else []


def count(data: Any, *path: str | int) -> int:
    return value if isinstance(value := at(data, *path), int) and value > 0 else 0
