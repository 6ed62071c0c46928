"""The server's side of each protocol: the rules that it holds a request to, and how it streams a reply."""

import json
import os
import re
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


def wire_for(path):
    return next((kind for kind in Wire.__subclasses__() if path.endswith(kind.path)), None)
