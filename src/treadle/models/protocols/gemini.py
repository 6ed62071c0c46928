"""Gemini's `streamGenerateContent`."""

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
from treadle.models.endpoint import Endpoint
from treadle.models.protocols import reader, writer
from treadle.models.protocols.reader import LONG_PATIENCE, at, count, entries
from treadle.models.protocols.writer import Json, Round, base64, declared, output_of, present, tool_name

FOREIGN_CALL = "skip_thought_signature_validator"
_BUDGETS = {"none": 0, "low": 2048, "medium": 8192, "high": 24_576}
_BLOCKED = ("SAFETY", "RECITATION", "PROHIBITED_CONTENT", "BLOCKLIST", "SPII", "LANGUAGE", "ESCALATION", "MODEL_ARMOR")
_MALFORMED = ("MALFORMED_FUNCTION_CALL", "MALFORMED_RESPONSE", "UNEXPECTED_TOOL_CALL", "TOO_MANY_TOOL_CALLS")


class Writer(writer.Writer):
    _tiers = {"default": "standard", "flex": "flex", "priority": "priority", "fast": "priority"}

    def __init__(self, endpoint: Endpoint, model: str, facts: ModelSettings) -> None:
        super().__init__(endpoint, model.removeprefix("models/"), facts)
        self._early = self._model.startswith(("gemini-1", "gemini-2"))
        self._images_in_results = not self._early
        stop = ("none",) if self._early and "pro" not in self._model else ()
        deepest = () if self._early or self._model.startswith("gemini-3") else ("xhigh",)
        self._efforts = (*stop, "low", "medium", "high", *deepest)

    @property
    def url(self) -> str:
        version = "" if re.search(r"/v\d\w*(/|$)", self._endpoint.preset.url) else "/v1beta"
        return self._endpoint.url_of(f"{version}/models/{quote(self._model)}:streamGenerateContent?alt=sse")

    def _body(self, request: Request, history: writer.History) -> Json:
        tools = [declared(tool, "parametersJsonSchema") for tool in request.tools]
        functions = [{"functionDeclarations": tools}] if tools else None
        generation = {
            "maxOutputTokens": self._limit(request),
            "thinkingConfig": None if self._facts.reasoning is False else self._thinking(request),
            "responseMimeType": "application/json" if request.output_schema else None,
            "responseJsonSchema": request.output_schema,
        }
        return {
            "tools": [{"googleSearch": {}}] if request.web_search else functions,
            "systemInstruction": {"parts": [{"text": request.system}]} if request.system else None,
            "contents": history,
            "generationConfig": present(generation),
            "serviceTier": self.tier(request),
        }

    def _thinking(self, request: Request) -> Json:
        if not (effort := self._effort(request)):
            return {"includeThoughts": True}
        depth = {"thinkingBudget": _BUDGETS[effort]} if self._early else {"thinkingLevel": effort.upper()}
        return {"includeThoughts": effort != "none", **depth}

    def _encode(self, messages: Round) -> Iterator[Json]:
        results = [result for message in messages for result in message.results]
        for message in messages:
            if message.role == "tool" or not (parts := list(filter(None, map(_part, message.items)))):
                continue
            if message.calls and not self._early:
                next(part for part in parts if "functionCall" in part).setdefault("thoughtSignature", FOREIGN_CALL)
            yield {"role": "user" if message.role == "user" else "model", "parts": parts}
            if calls := message.calls:
                yield {"role": "user", "parts": list(map(self._response, calls, results))}

    def _response(self, call: ToolCall, result: ToolResult) -> Json:
        response = {
            "id": (call.native or {}).get("id"),
            "name": tool_name(call.name),
            "response": {"output" if result.status == "success" else "error": output_of(result)},
            "parts": list(map(_part, result.images)) or None if self._images_in_results else None,
        }
        return {"functionResponse": present(response)}


def _part(item: Item) -> Json | None:
    if isinstance(item, Image):
        return {"inlineData": {"mimeType": item.media_type, "data": base64(item)}}
    assert not isinstance(item, ToolResult)
    native = item.native or {}
    signed = present({"thoughtSignature": native.get("signature")})
    if isinstance(item, ToolCall):
        call = {"id": native.get("id"), "name": tool_name(item.name), "args": msgspec.Raw(item.arguments)}
        return {"functionCall": present(call), **signed}
    if isinstance(item, Reasoning):
        return {"text": item.text, "thought": True, **signed} if signed else None
    return {"text": item.text, **signed}


class _Call(Struct):
    name: str = ""
    args: Json | None = None
    id: str | None = None


class _Part(Struct, rename="camel", gc=False):
    text: str = ""
    thought: bool = False
    thought_signature: str | None = None
    function_call: _Call | None = None


class _Content(Struct, gc=False):
    parts: list[_Part] = []


class _Candidate(Struct, rename="camel", gc=False):
    content: _Content | None = None
    finish_reason: str | None = None
    finish_message: str = ""
    continuation_token: str = ""
    grounding_metadata: Any = None


class _Event(reader.Event, rename="camel"):
    candidates: list[_Candidate] = []
    usage_metadata: Any = None
    prompt_feedback: Any = None


class Reader(reader.Reader[_Event]):
    event = _Event
    patience = LONG_PATIENCE
    _token = ""

    def _read(self, event: _Event) -> None:
        if blocked := at(event.prompt_feedback, "blockReason"):
            self.complete = True
            self._refuse(at(event.prompt_feedback, "blockReasonMessage"), blocked)
        for candidate in event.candidates:
            self._token = candidate.continuation_token or self._token
            if found := candidate.grounding_metadata:
                self._sources += entries([chunk.get("web") for chunk in entries(found, "groundingChunks")])
                self.searches = max(self.searches, len(at(found, "webSearchQueries") or ()))
            for part in (candidate.content or _Content()).parts:
                self._read_part(part)
            if candidate.finish_reason and candidate.finish_reason != "FINISH_REASON_UNSPECIFIED":
                self._end(candidate.finish_reason, candidate.finish_message)
        if given := count(usage := event.usage_metadata, "promptTokenCount"):
            thoughts, cached = count(usage, "thoughtsTokenCount"), count(usage, "cachedContentTokenCount")
            self.usage = Usage(given, count(usage, "candidatesTokenCount") + thoughts, cached, 0, thoughts)
            self.tier = at(usage, "serviceTier")

    def _read_part(self, part: _Part) -> None:
        if call := part.function_call:
            native = present({"signature": part.thought_signature, "id": call.id}) or None
            self._whole_call(call.id or "", call.name, call.args or {}, native)
            return
        kind = Reasoning if part.thought else Text
        self._extend(kind, part.text)
        if part.thought_signature:
            self._sign(kind, {"signature": part.thought_signature})

    def _end(self, reason: str, message: str) -> None:
        self.complete = True
        if reason in ("MAX_TOKENS", "CONTINUATION"):
            self.stop = "max_tokens"
            self.continuation = {"continuationToken": self._token} if reason == "CONTINUATION" and self._token else {}
        elif reason.removeprefix("IMAGE_") in _BLOCKED:
            self._refuse(message, reason)
        elif reason != "STOP":
            problem = f"The model stopped with {reason}. {message[:300]}".strip()
            if reason in _MALFORMED:
                raise ProviderError(problem, "malformed_call")
            raise ProviderError(problem, "transient" if reason == "OTHER" else "rejected")
