"""A llama.cpp grammar under which a reply is words, one well-formed call of an offered tool, or words and then one."""

import json
from collections.abc import Sequence
from typing import Any

from treadle.kernel.messages import Message
from treadle.kernel.provider import ToolSpec
from treadle.models.local.link import Ask
from treadle.models.local.transcript import CLOSE, OPEN

_JSON = r"""
string ::= "\"" ([^"\\\x00-\x1f] | "\\" (["\\/bfnrt] | "u" [0-9a-fA-F]{4}))* "\""
integer ::= "-"? ("0" | [1-9] [0-9]{0,15})
number ::= integer ("." [0-9]{1,16})?
boolean ::= "true" | "false"
null ::= "null"
array ::= "[" (value ("," " "? value)*)? "]"
member ::= string ":" " "? value
object ::= "{" (member ("," " "? member)*)? "}"
value ::= string | number | boolean | null | array | object
"""
_TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")


def reply_grammar(ask: Ask) -> str:
    if not ask.tools:
        return "root ::= .*"
    call = f"call ::= {_literal(OPEN)} ({' | '.join(map(_call, ask.tools))}) {_literal(CLOSE)}{_JSON}"
    if _was_sent_back(ask.messages) and not ask.wants_json:
        return f"root ::= call\n{call}"
    tag = OPEN[:7]
    # Whatever begins like the tag can only go on as a call.
    word = " | ".join(["[^<]", *(f'"<"+ {_literal(tag[1:end])} [^<{tag[end]}]' for end in range(1, len(tag)))])
    # A reply that would open with bare JSON, or with a tag of the model's own making, is steered into a call.
    openings = ["[^< \\n]" if ask.wants_json else "[^<{[ \\n]", *(['"<think>"'] if ask.thinking else [])]
    return f"root ::= call | ({' | '.join(openings)}) ({word})* call?\n{call}"


def _was_sent_back(messages: Sequence[Message]) -> bool:
    """Whether Treadle objected to the model's answer. Left free, a small model would only answer again."""
    return len(messages) > 1 and messages[-2].role == "assistant" and messages[-1].kind == "note"


def _call(tool: ToolSpec) -> str:
    opening = f'{{"name": {json.dumps(tool.name)}, "arguments": '
    return f'{_literal(opening)} {_arguments(tool.schema)} "}}"'


def _arguments(schema: dict[str, Any]) -> str:
    properties, required = schema.get("properties", {}), schema.get("required", ())
    members = {name: f"{_literal(json.dumps(name) + ': ')} ({_value(each)})" for name, each in properties.items()}
    needed = [member for name, member in members.items() if name in required]
    optional = [member for name, member in members.items() if name not in required]
    if not needed:
        return "object"
    return " ".join(['"{"', ' ", " '.join(needed), *(f'(", " {member})?' for member in optional), '"}"'])


def _value(schema: Any) -> str:
    """Only the outermost type is held to. The tool's own validation sees to the rest."""
    if not isinstance(schema, dict):
        return "value"
    if choices := schema.get("enum"):
        return " | ".join(_literal(json.dumps(choice)) for choice in choices)
    if alternatives := schema.get("anyOf"):
        return " | ".join(map(_value, alternatives))
    return str(schema["type"]) if schema.get("type") in _TYPES else "value"


def _literal(text: str) -> str:
    return json.dumps(text)
