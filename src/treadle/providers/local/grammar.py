"""A llama.cpp grammar under which a reply is words, one well-formed call of an offered tool, or words and then one."""

import json
from collections.abc import Sequence
from typing import Any

from treadle.kernel.provider import ToolSpec
from treadle.providers.local.transcript import CLOSE, OPEN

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


def reply_grammar(tools: Sequence[ToolSpec], *, thinking: bool = False) -> str:
    tag = OPEN[:7]
    # Whatever begins like the tag can only go on as a call.
    word = " | ".join(["[^<]", *(f'"<"+ {_literal(tag[1:end])} [^<{tag[end]}]' for end in range(1, len(tag)))])
    # A reply that would open with bare JSON, or with a tag of the model's own making, is steered into a call.
    opening = '("<think>" | [^<{[ \\n])' if thinking else "[^<{[ \\n]"
    return (
        f"root ::= call | {opening} ({word})* call?\n"
        f"call ::= {_literal(OPEN)} ({' | '.join(map(_call, tools))}) {_literal(CLOSE)}{_JSON}"
    )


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
