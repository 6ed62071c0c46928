"""OpenAI Responses, used without server-side state."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import msgspec
from msgspec import Struct

from treadle.base.config.settings import ModelSettings
from treadle.kernel.messages import Image, Message, Reasoning, Text, ToolCall, Usage
from treadle.kernel.provider import Request, ToolSpec
from treadle.models.endpoint import Endpoint
from treadle.models.protocols import reader, writer
from treadle.models.protocols.reader import LONG_PATIENCE, ErrorBody, OpenCall, at, count, entries
from treadle.models.protocols.writer import Json, Round, data_url, declared, images_of, output_of, present, tool_name

_SEARCH = {"type": "web_search", "external_web_access": False}
"""It reads only OpenAI's index, since opening a live page would get around the rules for the network."""


class Writer(writer.Writer):
    _route = "/responses"

    def __init__(self, endpoint: Endpoint, model: str, facts: ModelSettings) -> None:
        super().__init__(endpoint, model, facts)
        found = re.search(r"gpt-(\d+)(?:\.(\d+))?", model)
        self._version = (int(found[1]), int(found[2] or 0)) if found and facts.reasoning else (0, 0)
        self._can_add_tools = self._version >= (5, 6)

    def _tool(self, tool: ToolSpec) -> Json:
        if tool.grammar and self._version >= (5, 0) and "free form" not in self._rejected:
            form = {"type": "grammar", "syntax": "lark", "definition": tool.grammar}
            return {"type": "custom", "name": tool.name, "description": tool.description, "format": form}
        return {"type": "function", **declared(tool, "parameters"), "strict": False}

    def _body(self, request: Request, history: writer.History) -> Json:
        effort = self._effort(request)
        tools = list(map(self._tool, request.tools))
        if tools and self._dialect.plan:
            tools = [{"type": "namespace", "name": "treadle", "description": "The agent's tools.", "tools": tools}]
        reasoning = present({"effort": effort}) | self._extra("summary", "auto")
        answer = {"type": "json_schema", "name": "answer", "schema": request.output_schema, "strict": False}
        return {
            "model": self._model,
            "stream": True,
            "store": False,
            "include": None if self._facts.reasoning is False else ["reasoning.encrypted_content"],
            "tools": [_SEARCH] if request.web_search else tools or None,
            "instructions": request.system or None,
            "input": history,
            "max_output_tokens": None if self._dialect.plan else self._limit(request),
            "reasoning": reasoning if reasoning and (effort or self._facts.reasoning) else None,
            "service_tier": self.tier(request),
            **self._extra("prompt_cache_key", request.cache_key),
            "text": {"format": answer} if request.output_schema else None,
        }

    def _effort_update(self, level: str) -> Json | None:
        update = {"type": "configuration_update", "reasoning": {"effort": level}}
        return update if re.match(r"gpt-[6-9](?!.*pro)", self._model) else None

    def _encode(self, messages: Round) -> Iterator[Json]:
        kinds = {call.id: _kind(call) for call in messages[0].calls}
        for message in messages:
            if message.role == "assistant":
                yield from self._reply(message)
            elif message.role == "user":
                yield {"role": "user", "content": _content(message.text, images_of(message))}
            for result in message.results:
                output = _content(output_of(result), list(result.images))
                kind = kinds[result.call_id]
                yield {"type": f"{kind}_output", "call_id": self._call_id(result.call_id), "output": output}
        if found := self._found(messages):
            yield {"type": "additional_tools", "role": "developer", "tools": list(map(self._tool, found))}

    def _reply(self, message: Message) -> Iterator[Json]:
        """A reply's items. Reasoning needs the item after it, and an id its reasoning, so all go back or none."""
        items = [item for item in message.items if isinstance(item, Text | Reasoning | ToolCall)]
        while items and isinstance(items[-1], Reasoning):
            items.pop()
        linked = all(item.native and then.native for item, then in pairwise(items) if isinstance(item, Reasoning))
        said = {"type": "message", "role": "assistant"}
        for item in items:
            native = item.native or {}
            own = {"id": native["id"]} if linked and "id" in native else {}
            if isinstance(item, ToolCall):
                call = {"type": _kind(item), "call_id": self._call_id(item.id), "name": tool_name(item.name), **own}
                if name := native.get("free_form"):
                    call["input"] = msgspec.json.decode(item.arguments).get(name, "")
                else:
                    call["arguments"] = item.arguments
                yield present(call | {"namespace": native.get("namespace")})
            elif isinstance(item, Reasoning):
                if linked:
                    yield {"type": "reasoning", **native}
            elif own:
                content = [{"type": "output_text", "text": item.text, "annotations": []}]
                yield {**said, "status": "completed", "content": content, **native}
            elif item.text:
                yield present({**said, "content": item.text, "phase": native.get("phase")})


def _kind(call: ToolCall) -> str:
    return "custom_tool_call" if "free_form" in (call.native or {}) else "function_call"


def _content(text: str, images: list[Image]) -> str | list[Json]:
    parts = [{"type": "input_image", "image_url": data_url(image), "detail": "auto"} for image in images]
    return [*([{"type": "input_text", "text": text}] if text else []), *parts] if parts else text


class _Item(Struct):
    type: str = ""
    id: str | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | Json | None = None
    input: str | None = None
    namespace: str | None = None
    status: str | None = None
    phase: str | None = None
    summary: list[Json] | None = None
    content: list[Json] | None = None
    encrypted_content: str | None = None


class _Event(reader.Event):
    delta: Any = ""
    """Text, except in events that are not read here."""
    item_id: str | None = None
    output_index: int | None = None
    item: _Item | None = None
    response: Any = None


class Reader(reader.Reader[_Event]):
    event = _Event
    _spoke = False

    def _read(self, event: _Event) -> None:
        match event.type:
            case "response.output_text.delta":
                self._spoke = True
                self._extend(Text, _string(event.delta))
            case "response.function_call_arguments.delta":
                if call := self._open.get(_place(event)):
                    call.pieces.append(_string(event.delta))
            case "response.custom_tool_call_input.delta":
                if call := self._open.get(_place(event)):
                    self._add_text(call, _string(event.delta))
            case "response.reasoning_summary_text.delta" | "response.reasoning_text.delta" | "response.reasoning.delta":
                self._extend(Reasoning, _string(event.delta))
            case "response.refusal.delta":
                self._spoke, self.stop = True, "refusal"
                self._extend(Text, _string(event.delta))
            case "response.output_item.added" if event.item:
                self.patience = LONG_PATIENCE if event.item.type in ("reasoning", "web_search_call") else 1
                if event.item.type in ("function_call", "custom_tool_call"):
                    self._call_for(event, event.item)
            case "response.output_item.done" if event.item:
                self._close(event, event.item)
            case "response.completed" | "response.incomplete" | "response.failed":
                self._end(event.type.removeprefix("response."), event.response)

    def _as_events(self, reply: Json) -> Iterator[Json]:
        for index, item in enumerate(entries(reply, "output")):
            yield {"type": "response.output_item.done", "output_index": index, "item": item}
        if "output" in reply:
            yield {"type": "response.completed", "response": reply}

    def _call_for(self, event: _Event, item: _Item) -> OpenCall:
        if not (call := self._open.get(place := _place(event))):
            call = self._open[place] = self._open_call(item.call_id or "", item.name or "")
            native = {"id": item.id, "namespace": item.namespace}
            if item.type == "custom_tool_call":
                schema = next((tool.schema for tool in self.tools if tool.name == item.name), {})
                native["free_form"] = next(iter(schema.get("properties", ())), "input")
            call.native = present(native) or None
        return call

    def _add_text(self, call: OpenCall, text: str) -> None:
        """Add to a free-form call, as the JSON that it would have been."""
        if not call.pieces:
            call.add(f'{{"{at(call.native, "free_form")}":"')
        call.add(msgspec.json.encode(text).decode()[1:-1])

    def _close(self, event: _Event, item: _Item) -> None:
        if item.type == "function_call":
            call = self._call_for(event, item)
            call.name = call.name or item.name or ""
            if item.arguments and not call.pieces:
                call.add(item.arguments)
            call.closed |= item.status != "incomplete"
        elif item.type == "custom_tool_call":
            call = self._call_for(event, item)
            self._add_text(call, "" if call.pieces else item.input or "")
            call.add("" if item.status == "incomplete" else '"}')
        elif item.type == "web_search_call":
            self.searches += 1
        elif item.type == "reasoning":
            kept = {"id": item.id, "content": item.content or None, "encrypted_content": item.encrypted_content}
            readable = item.encrypted_content or item.content
            self._sign(Reasoning, present(kept | {"summary": item.summary or []}) if readable else None)
        elif item.type == "message":
            for part in item.content or ():
                self._sources += [note for note in entries(part, "annotations") if "url" in note]
                if not self._spoke:
                    self._extend(Text, _string(part.get("text") or part.get("refusal")))
                if part.get("refusal"):
                    self._refuse(part["refusal"])
            self._spoke = False
            self._sign(Text, present({"id": item.id, "phase": item.phase}) or None)

    def _end(self, ending: str, response: Any) -> None:
        """Read how the reply ended. Some servers end every reply with `response.completed`, whatever its status."""
        endings, usage = (ending, at(response, "status")), at(response, "usage")
        if "failed" in endings:
            raise ErrorBody(msgspec.json.encode({"error": at(response, "error") or "The response failed"}))
        self.complete = self.over = True
        self.tier = at(response, "service_tier")
        if "incomplete" in endings:
            self.stop = "refusal" if at(response, "incomplete_details", "reason") == "content_filter" else "max_tokens"
        read, written = (count(usage, "input_tokens_details", f"{kind}_tokens") for kind in ("cached", "cache_write"))
        reasoning = count(usage, "output_tokens_details", "reasoning_tokens")
        given = count(usage, "input_tokens")
        made = max(count(usage, "output_tokens"), count(usage, "total_tokens") - given)
        self.usage = Usage(given, made, read, written, reasoning)


def _string(value: object) -> str:
    return value if isinstance(value, str) else msgspec.convert(value or "", str)


def _place(event: _Event) -> int | str | None:
    """The key of the item that an event is about. llama.cpp sends no `output_index`."""
    if event.output_index is not None:
        return event.output_index
    return (event.item.id or event.item.call_id) if event.item else event.item_id
