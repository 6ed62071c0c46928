"""Ollama's own `/api/chat`. Its compatible endpoint cannot set the window, and silently cuts the prompt to fit."""

from collections.abc import Iterator

import msgspec
from msgspec import Struct

from treadle.kernel.messages import Reasoning, Text, Usage
from treadle.kernel.provider import Request
from treadle.models.protocols import reader, writer
from treadle.models.protocols.chat import function_tool
from treadle.models.protocols.reader import LONG_PATIENCE, Lines
from treadle.models.protocols.writer import Json, Round, base64, images_of, output_of, present


class Writer(writer.Writer):
    _images_in_results = False
    _efforts = ("none", "low", "medium", "high")
    _tiers = {}

    @property
    def url(self) -> str:
        return self._endpoint.url_of("/chat", "/api")

    def _body(self, request: Request, history: writer.History) -> Json:
        effort = self._effort(request)
        graded = "gpt-oss" in self._model and effort != "none"
        limit = self._limit(request)
        return {
            "model": self._model,
            "stream": True,
            "tools": [function_tool(tool) for tool in request.tools] or None,
            "messages": [{"role": "system", "content": request.system}, *history] if request.system else history,
            "options": present({"num_ctx": request.model.window, "num_predict": limit}),
            "truncate": False,
            "shift": False,
            "think": effort if graded or not effort else effort != "none",
            "format": request.output_schema,
        }

    def _encode(self, messages: Round) -> Iterator[Json]:
        names = {call.id: call.name for call in messages[0].calls}
        for message in messages:
            for result in message.results:
                call = {"tool_name": names[result.call_id], "tool_call_id": result.call_id}
                yield {"role": "tool", "content": output_of(result), **call}
            if message.role != "tool":
                calls = [
                    {"id": call.id, "function": {"name": call.name, "arguments": msgspec.Raw(call.arguments)}}
                    for call in message.calls
                ]
                thinking = "".join(item.text for item in message.items if isinstance(item, Reasoning))
                extras = {"thinking": thinking, "images": list(map(base64, images_of(message))), "tool_calls": calls}
                yield {"role": message.role, "content": message.text} | {k: v for k, v in extras.items() if v}


class _Function(Struct):
    name: str = ""
    arguments: Json | None = None


class _Call(Struct):
    function: _Function
    id: str = ""


class _Message(Struct, gc=False):
    content: str = ""
    thinking: str = ""
    tool_calls: list[_Call] | None = None


class _Event(reader.Event):
    message: _Message | None = None
    done: bool = False
    done_reason: str = ""
    prompt_eval_count: int = 0
    prompt_eval_cached_count: int = 0
    eval_count: int = 0


class Reader(reader.Reader[_Event]):
    event = _Event
    framing = Lines
    patience = LONG_PATIENCE

    def _read(self, event: _Event) -> None:
        if message := event.message:
            self._extend(Reasoning, message.thinking)
            self._extend(Text, message.content)
            for call in message.tool_calls or ():
                self._whole_call(call.id, call.function.name, call.function.arguments or {})
        if event.done:
            self.complete = self.over = True
            self.stop = "max_tokens" if event.done_reason == "length" else "end_turn"
            self.usage = Usage(event.prompt_eval_count, event.eval_count, event.prompt_eval_cached_count)
