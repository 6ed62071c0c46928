"""The server's side of each protocol: the rules that it holds a request to, and how it streams a reply."""

import json
import os
import re
import struct
import zlib
from base64 import b64encode
from itertools import pairwise

from treadle.kernel.events import ReasoningDelta
from treadle.kernel.messages import Reasoning, ToolCall


class Refused(Exception):
    pass


def require(condition, problem):
    if not condition:
        raise Refused(problem)


def sse(*events):
    return "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()


def is_object(text):
    try:
        return isinstance(json.loads(text), dict)
    except ValueError:
        return False


def check_pairs(steps, id_form):
    """`steps` holds ("call", id), ("result", id) and ("other", None), in order."""
    seen, waiting, answering = set(), [], False
    for kind, id in steps:
        if kind == "call":
            require(re.fullmatch(id_form, id) and id not in seen, f"The call id {id!r} is malformed or repeated.")
            require(not (answering and waiting), f"The calls {waiting} have no result.")
            seen.add(id)
            waiting.append(id)
        elif kind == "result":
            require(id in waiting, f"The result {id} has no call.")
            waiting.remove(id)
        else:
            require(not waiting, f"The calls {waiting} have no result.")
        answering = kind == "result"
    require(not waiting, f"The calls {waiting} have no result.")


class Wire:
    """An instance streams one reply."""

    history = "messages"
    content_type = "text/event-stream"
    calls = 0

    def part(self, part):
        if isinstance(part, ToolCall):
            self.calls += 1
            return self.call(part.id or f"call_{os.urandom(6).hex()}", part.name, part.arguments)
        if isinstance(part, Reasoning | ReasoningDelta):
            return self.reasoning(part.text)
        return self.text(part if isinstance(part, str) else part.text)

    def error(self, body):
        return sse({"type": "error", **body})


class Chat(Wire):
    path = "/chat/completions"

    @staticmethod
    def check(body):
        messages, steps = body["messages"], []
        roles = [message["role"] for message in messages]
        require(not {"system", "developer"} & set(roles[1:]), "A system message must come first.")
        require(roles[-1] in ("user", "tool"), "The last message must be the user's or a result.")
        if body["model"] == "m":  # stands for a model with a strict chat template
            require(("user", "user") not in pairwise(roles), "Conversation roles must alternate.")
        if mistral := "stral" in body["model"]:
            require(("tool", "user") not in pairwise(roles), "A user's message cannot follow a result.")
        for message in messages:
            require(message.get("content") or message.get("tool_calls"), "A message is empty.")
            steps.append(("result", message["tool_call_id"]) if message["role"] == "tool" else ("other", None))
            for call in message.get("tool_calls", ()):
                require(is_object(call["function"]["arguments"]), "Arguments must be a JSON object.")
                steps.append(("call", call["id"]))
        check_pairs(steps, "[A-Za-z0-9]{9}" if mistral else ".{1,40}")

    @staticmethod
    def results(messages):
        return [message["content"] for message in messages if message["role"] == "tool"]

    @staticmethod
    def delta(finish=None, **delta):
        return sse({"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]})

    def text(self, text):
        return self.delta(content=text)

    def reasoning(self, text):
        return self.delta(reasoning_content=text)

    def call(self, id, name, arguments):
        function = {"name": name, "arguments": arguments}
        return self.delta(tool_calls=[{"index": self.calls - 1, "id": id, "type": "function", "function": function}])

    def end(self, stop, usage):
        reasons = {"max_tokens": "length", "refusal": "content_filter"}
        counts = {
            "prompt_tokens": usage.input_tokens,
            "completion_tokens": usage.output_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "cost": usage.cost,
        }
        finish = self.delta(reasons.get(stop, "tool_calls" if self.calls else "stop"))
        return finish + sse({"choices": [], "usage": counts}) + b"data: [DONE]\n\n"


def _turns(messages, role):
    require(messages and messages[0]["role"] == messages[-1]["role"] == role, "The user must speak first and last.")


class Anthropic(Wire):
    path = "/messages"
    blocks = 0

    @staticmethod
    def check(body):
        _turns([message for message in body["messages"] if message["role"] != "system"], "user")
        for before, message, after in zip(*(([*body["messages"], {}])[at:] for at in range(3)), strict=False):
            placed = before["role"] == "user" and after.get("role", "assistant") == "assistant"
            adds = message["role"] == "system" and message["content"]
            require(placed or not adds, "Tools can be added only just before a reply.")
        require(body.get("thinking", {}).get("budget_tokens", 0) < body["max_tokens"], "Too much thinking.")
        model = body.get("model", "")
        require("speed" not in body or "opus" in model, f"'{model}' does not support the `speed` parameter.")
        steps = []
        for message in body["messages"]:
            require(
                message["content"] or (message["role"] == "system" and "output_config" in message),
                "A message is empty.",
            )
            for block in message["content"]:
                require(block.get("text", "-").strip(), "A text block is blank.")
                require(block["type"] != "thinking" or block.get("signature") == "anthropic", "Invalid signature.")
                if block["type"] == "tool_use":
                    require(isinstance(block["input"], dict), "Arguments must be a JSON object.")
                    steps.append(("call", block["id"]))
                elif block["type"] == "tool_result":
                    only_text = isinstance(block["content"], str) or all("text" in part for part in block["content"])
                    require(only_text or not block["is_error"], "all content must be type `text` if `is_error` is true")
                    steps.append(("result", block["tool_use_id"]))
                elif message["role"] == "user":
                    steps.append(("other", None))
            if message["role"] == "user":
                steps.append(("other", None))
        check_pairs(steps, "[A-Za-z0-9_-]{1,64}")

    @staticmethod
    def results(messages):
        return [block["content"] for message in messages for block in message["content"] if "tool_use_id" in block]

    def block(self, start, *deltas):
        index, self.blocks = self.blocks, self.blocks + 1
        return sse(
            {"type": "content_block_start", "index": index, "content_block": start},
            *({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas),
            {"type": "content_block_stop", "index": index},
        )

    def text(self, text):
        return self.block({"type": "text", "text": ""}, {"type": "text_delta", "text": text})

    def reasoning(self, text):
        signature = {"type": "signature_delta", "signature": "anthropic"}
        return self.block({"type": "thinking", "thinking": ""}, {"type": "thinking_delta", "thinking": text}, signature)

    def call(self, id, name, arguments):
        start = {"type": "tool_use", "id": id, "name": name, "input": {}}
        return self.block(start, {"type": "input_json_delta", "partial_json": arguments})

    def end(self, stop, usage):
        counts = {
            "input_tokens": usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens,
            "cache_creation_input_tokens": usage.cache_write_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "output_tokens": usage.output_tokens,
        }
        return sse({"type": "message_delta", "delta": {"stop_reason": stop}, "usage": counts}, {"type": "message_stop"})


class OnVertex(Anthropic):
    path = ":streamRawPredict"

    @staticmethod
    def check(body):
        require("anthropic_version" in body and not {"model", "cache_control"} & set(body), "Extra inputs.")
        Anthropic.check(body)


class OnBedrock(Anthropic):
    path = "/invoke-with-response-stream"
    content_type = "application/vnd.amazon.eventstream"

    @staticmethod
    def check(body):
        require("stream" not in body, "Extra inputs.")
        OnVertex.check(body)

    @staticmethod
    def frame(payload, **headers):
        pairs = ((f":{name.replace('_', '-')}".encode(), value.encode()) for name, value in headers.items())
        head = b"".join(bytes([len(name)]) + name + struct.pack(">BH", 7, len(value)) + value for name, value in pairs)
        data = json.dumps(payload).encode()
        message = struct.pack(">II", 16 + len(head) + len(data), len(head))
        message += struct.pack(">I", zlib.crc32(message)) + head + data
        return message + struct.pack(">I", zlib.crc32(message))

    def framed(self, events):
        chunks = ({"bytes": b64encode(line[6:]).decode()} for line in events.split(b"\n\n") if line)
        return b"".join(self.frame(chunk, message_type="event", event_type="chunk") for chunk in chunks)

    def part(self, part):
        return self.framed(super().part(part))

    def end(self, stop, usage):
        return self.framed(super().end(stop, usage))

    def error(self, body):
        return self.frame(body, message_type="exception", exception_type="throttlingException")


class Responses(Wire):
    path = "/responses"
    history = "input"
    items = 0

    @staticmethod
    def check(body):
        steps, items = [], body["input"]
        for item, following in pairwise([*items, {}]):
            if item.get("type") == "reasoning":
                require(item.get("encrypted_content") == "responses", "The encrypted content cannot be read.")
                require("id" in following, "An item of type 'reasoning' lacks its following item.")
            elif item.get("type") == "function_call":
                require(is_object(item["arguments"]), "Arguments must be a JSON object.")
                steps.append(("call", item["call_id"]))
            elif item.get("type") == "custom_tool_call":
                steps.append(("call", f"{item['call_id']}!"))
            elif item.get("type") == "custom_tool_call_output":
                steps.append(("result", f"{item['call_id']}!"))
            elif item.get("type") == "function_call_output":
                steps.append(("result", item["call_id"]))
            elif item.get("type") != "configuration_update" and item["role"] == "user":
                steps.append(("other", None))
        check_pairs(steps, ".{1,64}")

    @staticmethod
    def results(items):
        return [item["output"] for item in items if "output" in item]

    def item(self, kind, delta, **item):
        index, self.items = self.items, self.items + 1
        item["id"] = f"item_{os.urandom(6).hex()}"
        return sse(
            {"type": "response.output_item.added", "output_index": index, "item": item | {"arguments": ""}},
            {"type": f"response.{kind}.delta", "output_index": index, "delta": delta},
            {"type": "response.output_item.done", "output_index": index, "item": item},
        )

    def text(self, text):
        return self.item("output_text", text, type="message", phase="commentary")

    def reasoning(self, text):
        summary = [{"type": "summary_text", "text": text}]
        return self.item(
            "reasoning_summary_text", text, type="reasoning", summary=summary, encrypted_content="responses"
        )

    def call(self, id, name, arguments):
        fields = {"type": "function_call", "call_id": id, "name": name, "arguments": arguments}
        return self.item("function_call_arguments", arguments, **fields)

    def end(self, stop, usage):
        counts = {"input_tokens": usage.input_tokens, "output_tokens": usage.output_tokens}
        reason = {"max_tokens": "max_output_tokens", "refusal": "content_filter"}.get(stop)
        response = {
            "usage": counts | {"input_tokens_details": {"cached_tokens": usage.cached_tokens}},
            "incomplete_details": reason and {"reason": reason},
        }
        return sse({"type": "response.incomplete" if reason else "response.completed", "response": response})


class Gemini(Wire):
    path = ":streamGenerateContent"
    history = "contents"
    SIGNATURES = ("Z2VtaW5p", "skip_thought_signature_validator")

    @classmethod
    def check(cls, body):
        contents, early = body["contents"], "thinkingBudget" in body["generationConfig"].get("thinkingConfig", ())
        _turns(contents, "user")
        for content, following in pairwise([{"parts": [{}]}, *contents, {"parts": []}]):
            require(content["parts"], "A turn is empty.")
            calls = [part for part in content["parts"] if "functionCall" in part]
            answered = [part["functionResponse"]["name"] for part in following["parts"] if "functionResponse" in part]
            require([part["functionCall"]["name"] for part in calls] == answered, "Calls and responses differ.")
            require(early or not calls or "thoughtSignature" in calls[0], "The first call has no signature.")
            signatures = {part["thoughtSignature"] for part in content["parts"] if "thoughtSignature" in part}
            require(signatures <= set(cls.SIGNATURES), "Invalid signature.")

    @staticmethod
    def results(contents):
        parts = (part for content in contents for part in content["parts"] if "functionResponse" in part)
        return [text for part in parts for text in part["functionResponse"]["response"].values()]

    @staticmethod
    def parts(*parts):
        return sse({"candidates": [{"content": {"role": "model", "parts": parts}}]})

    def text(self, text):
        return self.parts({"text": text})

    def reasoning(self, text):
        return self.parts({"text": text, "thought": True})

    def call(self, id, name, arguments):
        signed = {"thoughtSignature": self.SIGNATURES[0]} if self.calls == 1 else {}
        return self.parts({"functionCall": {"name": name, "args": json.loads(arguments)}, **signed})

    def end(self, stop, usage):
        reason = {"max_tokens": "MAX_TOKENS", "refusal": "SAFETY"}.get(stop, "STOP")
        counts = {
            "promptTokenCount": usage.input_tokens,
            "candidatesTokenCount": usage.output_tokens,
            "cachedContentTokenCount": usage.cached_tokens,
        }
        return sse({"candidates": [{"finishReason": reason}], "usageMetadata": counts})


class Ollama(Wire):
    path = "/api/chat"
    results = staticmethod(Chat.results)

    @staticmethod
    def check(body):
        steps = []
        for message in body["messages"]:
            steps.append(("result", message["tool_call_id"]) if message["role"] == "tool" else ("other", None))
            for call in message.get("tool_calls", ()):
                require(isinstance(call["function"]["arguments"], dict), "Arguments must be a JSON object.")
                steps.append(("call", call["id"]))
        check_pairs(steps, ".+")

    @staticmethod
    def line(**fields):
        return json.dumps(fields).encode() + b"\n"

    def error(self, body):
        return self.line(**body)

    def text(self, text):
        return self.line(message={"role": "assistant", "content": text}, done=False)

    def reasoning(self, text):
        return self.line(message={"role": "assistant", "thinking": text}, done=False)

    def call(self, id, name, arguments):
        return self.line(message={"tool_calls": [{"function": {"name": name, "arguments": json.loads(arguments)}}]})

    def end(self, stop, usage):
        counts = {"prompt_eval_count": usage.input_tokens, "eval_count": usage.output_tokens}
        return self.line(done=True, done_reason="length" if stop == "max_tokens" else "stop", **counts)


def wire_for(path):
    return next(
        (kind for kind in (*Wire.__subclasses__(), OnVertex, OnBedrock) if path.partition("?")[0].endswith(kind.path)),
        None,
    )
