"""Chat Completions, in all of its dialects."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct

from treadle.kernel.messages import Message, Reasoning, Text, ToolCall, Usage
from treadle.kernel.provider import Request, ToolSpec
from treadle.models.endpoint import Dialect
from treadle.models.protocols import reader, writer
from treadle.models.protocols.reader import ErrorBody, at, count, entries
from treadle.models.protocols.writer import Json, Round, data_url, declared, images_of, output_of, present, tool_name

_CACHE = {"cache_control": {"type": "ephemeral"}}
_CUT_SHORT = ("length", "model_length", "model_context_window_exceeded")
_BLOCKED = ("content_filter", "sensitive")
_OLDER_CACHE_COUNTS = ("prompt_cache_hit_tokens", "cached_tokens")
_FAILED = ("error", "insufficient_system_resource", "network_error")


class Writer(writer.Writer):
    _route = "/chat/completions"
    _images_in_results = False

    def _body(self, request: Request, history: writer.History) -> Json:
        dialect, effort = self._dialect, self._effort(request)
        marked = dialect.cache_marks and "claude" in self._model
        system = [{"type": "text", "text": request.system, **_CACHE}] if marked else request.system
        # OpenAI's reasoning models reject the older name on any server, and other models ignore the newer one.
        by_openai = self._model.startswith(("gpt-", "o1", "o3", "o4")) and "oss" not in self._model
        body: Json = {
            "model": self._model,
            "stream": True,
            **self._extra("stream_options", dialect.usage_option and {"include_usage": True}),
            "tools": [function_tool(tool) for tool in request.tools] or None,
            "messages": [{"role": "system", "content": system}, *history] if request.system else history,
            "max_completion_tokens" if by_openai else "max_tokens": self._limit(request),
            "service_tier": self.tier(request),
            **self._extra(dialect.cache_key, dialect.cache_key and request.cache_key),
            **(_CACHE if marked else {}),
        }
        if request.effort == "none" and dialect.reasoning_required:
            body["thinking"] = {"type": "disabled"}
        elif effort:
            body |= {"reasoning": {"effort": effort}} if dialect.nested_effort else {"reasoning_effort": effort}
        if request.output_schema and dialect.json_schema:
            schema = {"name": "answer", "schema": request.output_schema}
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        return body

    def _encode(self, messages: Round) -> Iterator[Json]:
        for message in messages:
            if message.role == "assistant":
                yield self._reply(message)
            elif message.role == "tool":
                for result in message.results:
                    yield {"role": "tool", "tool_call_id": self._call_id(result.call_id), "content": output_of(result)}
            elif images := [{"type": "image_url", "image_url": {"url": data_url(i)}} for i in images_of(message)]:
                words = [{"type": "text", "text": message.text}] if message.text else []
                yield {"role": "user", "content": [*words, *images]}
            else:
                yield {"role": "user", "content": message.text}

    def _reply(self, message: Message) -> Json:
        reply: Json = {"role": "assistant", "content": message.text}
        thoughts = [item for item in message.items if isinstance(item, Reasoning)]
        native = {key: value for thought in thoughts for key, value in (thought.native or {}).items()}
        reasoning = "".join(thought.text for thought in thoughts)
        field = native.get("field", self._dialect.reasoning_field)
        if details := native.get("details"):
            reply["reasoning_details"] = details
        elif reasoning and field == "content":
            parts = [{"type": "text", "text": reasoning}]
            thinking = present({"type": "thinking", "thinking": parts, "signature": native.get("signature")})
            reply["content"] = [thinking, *([{"type": "text", "text": message.text}] if message.text else [])]
        elif reasoning or self._dialect.reasoning_required:
            reply[field] = reasoning
        return present(reply | {"tool_calls": [self._call(call) for call in message.calls] or None})

    def _call(self, call: ToolCall) -> Json:
        function = {"name": tool_name(call.name), "arguments": call.arguments}
        return {"id": self._call_id(call.id), "type": "function", "function": function, **(call.native or {})}


def function_tool(tool: ToolSpec) -> Json:
    return {"type": "function", "function": declared(tool, "parameters")}


class _Function(Struct):
    name: str | None = None
    arguments: str | Json | None = None


class _CallPiece(Struct):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None
    extra_content: Json | None = None


class _Part(Struct):
    text: str | None = None
    thinking: "list[_Part] | str | None" = None
    signature: str | None = None


class _Delta(Struct, gc=False):
    content: str | list[_Part] | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    reasoning_details: list[Json] | None = None
    tool_calls: list[_CallPiece] | None = None


class _Choice(Struct, gc=False):
    delta: _Delta | None = None
    finish_reason: str | None = None
    usage: Any = None
    error: Any = None


class _Event(reader.Event):
    choices: list[_Choice] | None = None
    usage: Any = None
    x_groq: Any = None
    service_tier: Any = None


class Reader(reader.Reader[_Event]):
    event = _Event
    ends_with_done = True

    def __init__(self, dialect: Dialect) -> None:
        super().__init__(dialect)
        self._field = dialect.reasoning_field
        """Where the reasoning came. It goes back the same way."""
        self._details: list[Json] = []
        self._signature: str | None = None
        self._unsigned = False
        """Whether one of those three has changed since it was last attached to the reasoning."""

    def finish(self) -> None:
        self._sign_reasoning()
        super().finish()

    def _read(self, event: _Event) -> None:
        if usage := event.usage or at(event.x_groq, "usage") or (event.choices and event.choices[0].usage):
            self._count(usage)
        self.tier = event.service_tier or self.tier
        if error := at(event.x_groq, "error"):
            raise ErrorBody(msgspec.json.encode({"error": error}))
        for choice in event.choices or ():
            if choice.error or choice.finish_reason in _FAILED:
                raise ErrorBody(msgspec.json.encode({"error": choice.error or choice.finish_reason}))
            if choice.delta:
                self._read_delta(choice.delta)
            if choice.finish_reason:
                self.complete = True
                if choice.finish_reason in _CUT_SHORT:
                    self.stop = "max_tokens"
                elif choice.finish_reason in _BLOCKED:
                    self.stop = "refusal"

    def _as_events(self, reply: Json) -> Iterator[Json]:
        for choice in entries(reply, "choices"):
            choice |= {"delta": choice.get("message"), "finish_reason": choice.get("finish_reason") or "stop"}
        yield reply

    def _read_delta(self, delta: _Delta) -> None:
        if delta.reasoning_content:
            self._reason_in("reasoning_content", delta.reasoning_content)
        elif delta.reasoning:
            self._reason_in("reasoning", delta.reasoning)
        for detail in delta.reasoning_details or ():
            msgspec.convert([detail.get("text"), detail.get("summary")], list[str | None])  # they are joined later
            self._details.append(detail)
            self._unsigned = True
        if isinstance(delta.content, list):
            for part in delta.content:
                self._read_part(part)
        else:
            self._answer(delta.content or delta.refusal)
        if delta.refusal:
            self._refuse(delta.refusal)
        for piece in delta.tool_calls or ():
            self._sign_reasoning()
            self._read_call(piece)

    def _read_part(self, part: _Part) -> None:
        thoughts = part.thinking if isinstance(part.thinking, list) else [_Part(part.thinking)]
        if thought := "".join(each.text or "" for each in thoughts):
            self._reason_in("content", thought)
        if part.signature:
            self._signature, self._unsigned = part.signature, True
        self._answer(part.text)

    def _answer(self, text: str | None) -> None:
        if text:
            if self._unsigned:
                self._sign_reasoning()
            self._extend(Text, text)

    def _reason_in(self, field: str, text: str) -> None:
        self._unsigned |= field != self._field
        self._field = field
        self._extend(Reasoning, text)

    def _sign_reasoning(self) -> None:
        if self._unsigned:
            self._unsigned = False
            native = {"field": self._field, "details": _joined(self._details) or None, "signature": self._signature}
            self._sign(Reasoning, present(native))

    def _read_call(self, piece: _CallPiece) -> None:
        """Add a piece to its call. Servers leave out ids and indexes, number every call 0, and repeat ids and names."""
        function = piece.function or _Function()
        call = self._open.get(piece.index)
        if call and function.name and not piece.id:
            self._release_calls()  # to learn whether it has closed, in which case this is another
        renamed = call and piece.id and piece.id != call.id and function.name
        if not call or renamed or (call.closed and function.name and not piece.id and function.arguments):
            call = self._open[piece.index] = self._open_call(piece.id or "", "")
        call.name = call.name or function.name or ""
        if piece.extra_content:
            call.native = {"extra_content": piece.extra_content}
        if function.arguments:
            call.add(function.arguments)

    def _count(self, usage: Any) -> None:
        given, prompt = count(usage, "prompt_tokens"), at(usage, "prompt_tokens_details")
        reasoning = count(usage, "completion_tokens_details", "reasoning_tokens")
        made = count(usage, "completion_tokens") + (reasoning if self._dialect.reasoning_apart else 0)
        made = max(made, count(usage, "total_tokens") - given)  # some count their reasoning only in the total
        read = count(prompt, "cached_tokens") or max(count(usage, name) for name in _OLDER_CACHE_COUNTS)
        self.usage = Usage(given, made, read, count(prompt, "cache_write_tokens"), reasoning, _cost(usage))


def _cost(usage: Any) -> float | None:
    """The reported cost. With the user's own key for the upstream provider, OpenRouter's `cost` is only its fee."""
    parts = [at(usage, "cost"), (at(usage, "is_byok") and at(usage, "cost_details", "upstream_inference_cost")) or 0]
    return sum(parts) if all(isinstance(part, int | float) for part in parts) else None


def _joined(details: list[Json]) -> list[Json]:
    """The blocks of reasoning, whole. OpenRouter streams each in pieces, and wants it back in one."""
    blocks: list[list[Json]] = []
    for detail in details:
        kind = detail.get("type"), detail.get("index")
        if blocks and "data" not in detail and kind == (blocks[-1][0].get("type"), blocks[-1][0].get("index")):
            blocks[-1].append(detail)
        else:
            blocks.append([detail])
    return [
        {key: value for piece in block for key, value in piece.items() if value not in (None, "")}
        | {key: "".join(piece.get(key) or "" for piece in block) for key in ("text", "summary") if key in block[0]}
        for block in blocks
    ]
