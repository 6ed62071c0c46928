"""Anthropic Messages."""

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

import msgspec
from msgspec import Struct

from treadle.base.config.settings import ModelSettings
from treadle.kernel.errors import ProviderError
from treadle.kernel.messages import Image, Item, Reasoning, Text, ToolCall, ToolResult, Usage
from treadle.kernel.provider import Request
from treadle.models.endpoint import Dialect, Endpoint
from treadle.models.protocols import reader, writer
from treadle.models.protocols.reader import LONG_PATIENCE, at, count, entries
from treadle.models.protocols.writer import Json, Round, base64, declared, output_of, present, tool_name

MIN_THINKING_TOKENS = 1024
_CACHE = {"type": "ephemeral"}
_ON_CLOUDS: dict[str, Json] = {
    "bedrock": {"anthropic_version": "bedrock-2023-05-31"},
    "vertex": {"anthropic_version": "vertex-2023-10-16", "stream": True},
}
"""What takes the place of the model's name, where that is in the URL."""
_SEARCH = {"type": "web_search_20250305", "name": "web_search", "max_uses": 3}
_RESERVED = {"name": "reserved", "input_schema": {"type": "object"}, "defer_loading": True}
"""A tool that the model never sees. With it, the prompt is ready for added tools, so the first one keeps the cache."""
_ALWAYS_THINKING = {"fable": (0, 0), "mythos": (0, 0), "opus": (5, 5), "sonnet": (5, 5)}
"""The version from which a family rejects `{"type": "disabled"}`."""
_ADAPTIVE = (4, 6)
"""The version from which thinking takes an effort, and no budget."""
_BUDGETS = {"none": 0, "low": 2048, "medium": 8192, "high": 16_384, "max": 31_000}


class Writer(writer.Writer):
    _tiers = {"auto": "auto", "priority": "auto", "default": "standard_only", "fast": "fast"}

    def __init__(self, endpoint: Endpoint, model: str, facts: ModelSettings) -> None:
        super().__init__(endpoint, model, facts)
        found = re.search(r"claude-([a-z]+)-(\d+)(?:[-.](\d)(?!\d))?", model)
        family, version = (found[1], (int(found[2]), int(found[3] or 0))) if found else ("", (0, 0))
        self._adaptive, self._updates_effort = version >= _ADAPTIVE, version >= (4, 8)
        stop = ("none",) if version < _ALWAYS_THINKING.get(family, (6, 0)) else ()
        self._efforts = (*stop, "low", "medium", "high", *(("xhigh",) if version > _ADAPTIVE else ()), "max")
        self._can_add_tools = version >= {"opus": (4, 8), "fable": (5, 0)}.get(family, (5, 5))
        self._cloud = endpoint.preset.account if endpoint.preset.account in _ON_CLOUDS else ""
        if endpoint.preset.account:
            self._tiers = {}
        elif family != "opus" or version < _ADAPTIVE:
            self._tiers = {tier: name for tier, name in self._tiers.items() if tier != "fast"}

    @property
    def url(self) -> str:
        if self._cloud == "bedrock":
            return self._endpoint.url_of(f"/model/{quote(self._model, ':')}/invoke-with-response-stream")
        if self._cloud == "vertex":
            return self._endpoint.url_of(f"/models/{quote(self._model, '@')}:streamRawPredict")
        return self._endpoint.url_of("/messages", "/v1")

    def headers(self, request: Request) -> dict[str, str]:
        beta = "fast-mode-2026-02-01" if self.tier(request) == "fast" else None
        updates = "mid-conversation-output-config-2026-07-01" if self._sent(request).updated else None
        betas = ",".join(filter(None, (beta, updates, "inline-tools-2026-09-15" if self._adds_tools else None)))
        return present({"anthropic-version": "2023-06-01", "anthropic-beta": betas or None})

    def _history(self, request: Request) -> writer.History:
        """On a cloud, which has no mark that moves by itself, the last block is marked for the cache."""
        history = super()._history(request)
        if not (self._cloud and history and request.cache_key):
            return history
        mark = msgspec.json.encode(self._mark(request))
        last = bytes(history[-1]).removesuffix(b"}]}") + b',"cache_control":%s}]}' % mark
        return *history[:-1], msgspec.Raw(last)

    def _mark(self, request: Request) -> Json:
        return _CACHE | self._extra("ttl", request.long_cache and "1h")

    def _effort_update(self, level: str) -> Json | None:
        update = {"role": "system", "content": [], "output_config": {"effort": level}}
        return update if self._updates_effort and not self._cloud else None

    def _body(self, request: Request, history: writer.History) -> Json:
        limit = self._limit(request) or min(writer.MODEST_OUTPUT, request.model.window // 2)
        thinking, effort = self._thinking(request, limit)
        answer = request.output_schema and {"type": "json_schema", "schema": request.output_schema}
        # Without this the server holds each argument back until it is whole, and is silent while a file is written.
        eager = self._extra("eager_input_streaming", True)
        tools = [declared(tool, "input_schema") | eager for tool in request.tools]
        if tools and self._adds_tools:
            tools.append(_RESERVED)
        tier, mark = self.tier(request), self._mark(request)
        return {
            **_ON_CLOUDS.get(self._cloud, {"model": self._model, "stream": True}),
            "tools": [_SEARCH] if request.web_search else tools or None,
            # This mark outlives a compaction and serves other threads. The top-level one moves with the last block.
            "system": [{"type": "text", "text": request.system, "cache_control": mark}] if request.system else None,
            "messages": history,
            "cache_control": mark if request.cache_key and not self._cloud else None,
            "max_tokens": limit,
            "thinking": thinking,
            "output_config": present({"effort": effort, "format": answer}) or None,
            "speed" if tier == "fast" else "service_tier": tier,
        }

    def _thinking(self, request: Request, limit: int) -> tuple[Json | None, str | None]:
        """The values of `thinking` and `output_config.effort`."""
        if self._facts.reasoning is False:
            return None, None
        effort = self._effort(request)
        if not self._adaptive:
            budget = min(_BUDGETS[effort or "none"], limit * 3 // 4)
            if request.purpose == "warming" and 0 < budget < MIN_THINKING_TOKENS:
                raise ProviderError("A short reply needs another thinking budget, which would miss the cache.")
            return {"type": "enabled", "budget_tokens": budget} if budget >= MIN_THINKING_TOKENS else None, None
        if effort == "none":
            return {"type": "disabled"}, None
        return {"type": "adaptive", "display": "summarized"}, effort

    def _encode(self, messages: Round) -> Iterator[Json]:
        """The round's messages. All of a reply's results stand in the one message that follows it."""
        results = [result for message in messages for result in message.results]
        # A failed result may hold only text, so its images follow the results.
        apart = [image for result in results if result.status != "success" for image in result.images]
        for message in messages:
            if message.role != "tool" and (blocks := list(filter(None, map(self._block, message.items)))):
                yield {"role": message.role, "content": blocks}
            if message.calls:
                yield {"role": "user", "content": [*map(self._block, results), *map(self._block, apart)]}
        if found := [
            {"type": "tool_definition", "definition": declared(t, "input_schema")} for t in self._found(messages)
        ]:
            yield {"role": "system", "content": [{"type": "tool_addition", "tool": tool} for tool in found]}

    def _block(self, item: Item) -> Json | None:
        match item:
            case Text():
                return {"type": "text", "text": item.text} if item.text.strip() else None
            case Reasoning(native={"redacted": data}):
                return {"type": "redacted_thinking", "data": data}
            case Reasoning():
                return item.native and {"type": "thinking", "thinking": item.text, **item.native}
            case Image():
                source = {"type": "base64", "media_type": item.media_type, "data": base64(item)}
                return {"type": "image", "source": source}
            case ToolCall():
                id, name = self._call_id(item.id), tool_name(item.name)
                return {"type": "tool_use", "id": id, "name": name, "input": msgspec.Raw(item.arguments)}
            case ToolResult():
                text, images = output_of(item), item.images if item.status == "success" else ()
                return {
                    "type": "tool_result",
                    "tool_use_id": self._call_id(item.call_id),
                    "content": [self._block(Text(text)), *map(self._block, images)] if images else text,
                    "is_error": item.status != "success",
                }


class _Block(Struct):
    type: str
    id: str | None = None
    name: str | None = None
    input: Json | str | None = None
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    data: str | None = None
    content: Any = None


class _Delta(Struct, gc=False):
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    partial_json: str | None = None
    stop_reason: str | None = None
    stop_details: Any = None


class _Event(reader.Event):
    index: int = 0
    delta: _Delta | None = None
    content_block: _Block | None = None
    message: Any = None
    usage: Any = None


class Reader(reader.Reader[_Event]):
    event = _Event

    def __init__(self, dialect: Dialect) -> None:
        super().__init__(dialect)
        self._signatures: dict[int, str] = {}
        self._counts: Json = {}

    def _read(self, event: _Event) -> None:
        if event.type == "content_block_delta" and event.delta:
            self._read_delta(event.index, event.delta)
        elif event.type == "content_block_start" and event.content_block:
            self._start(event.index, event.content_block)
        elif event.type == "content_block_stop" and event.index in self._signatures:
            self._sign(Reasoning, {"signature": self._signatures.pop(event.index)})
        elif event.type == "message_start":
            self._count(at(event.message, "usage"))
        elif event.type == "message_delta" and event.delta:
            self._count(event.usage)
            self._end(event.delta.stop_reason, event.delta.stop_details)
        elif event.type == "message_stop":
            self.complete = self.over = True

    def _as_events(self, reply: Json) -> Iterator[Json]:
        for index, block in enumerate(entries(reply, "content")):
            yield {"type": "content_block_start", "index": index, "content_block": block}
            yield {"type": "content_block_stop", "index": index}
        if "content" in reply:
            yield {"type": "message_delta", "delta": reply, "usage": reply.get("usage")}
            yield {"type": "message_stop"}

    def _start(self, index: int, block: _Block) -> None:
        self.patience = 1 if block.type == "text" else LONG_PATIENCE
        for call in self._open.values():  # one that has no arguments has no JSON to close
            call.closed |= not call.pieces
        if block.type == "tool_use":
            self._open[index] = self._open_call(block.id or "", block.name or "")
            if block.input:
                self._open[index].add(block.input)
        elif block.type == "thinking":
            self._signatures[index] = block.signature or ""
            self._extend(Reasoning, block.thinking)
        elif block.type == "redacted_thinking":
            self._sign(Reasoning, {"redacted": block.data})
        elif block.type == "web_search_tool_result":
            self._sources += entries(block.content)
        elif block.type == "text":
            self._extend(Text, block.text)

    def _read_delta(self, index: int, delta: _Delta) -> None:
        if delta.text:
            self._extend(Text, delta.text)
        elif delta.thinking:
            self._extend(Reasoning, delta.thinking)
        elif delta.partial_json and index in self._open:
            self._open[index].pieces.append(delta.partial_json)
        elif delta.signature and index in self._signatures:
            self._signatures[index] += delta.signature

    def _end(self, reason: str | None, details: Any) -> None:
        if reason in ("max_tokens", "model_context_window_exceeded"):
            self.stop = "max_tokens"
        elif reason == "refusal":
            self._refuse(at(details, "explanation"), at(details, "category"))
        elif reason == "schema_enforcement_failed":
            raise ProviderError("The model's reply did not fit its schema.", "malformed_call")

    def _count(self, usage: Any) -> None:
        """Lay a report over the earlier ones, since each may leave counts out."""
        self._counts = total = self._counts | present(usage if isinstance(usage, dict) else {})
        read, written = count(total, "cache_read_input_tokens"), count(total, "cache_creation_input_tokens")
        given, made = count(total, "input_tokens") + read + written, count(total, "output_tokens")
        self.usage = Usage(given, made, read, written, count(total, "output_tokens_details", "thinking_tokens"))
        self.tier, self.searches = total.get("speed"), count(total, "server_tool_use", "web_search_requests")
