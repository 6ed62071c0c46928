"""What the local model is given: a transcript that any chat template can render, and a grammar for its reply."""

import json
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from treadle.kernel.messages import Message
from treadle.kernel.provider import ToolSpec
from treadle.models.local.link import EngineRequest
from treadle.models.protocols.writer import declared, output_of

OPEN, CLOSE = "<tool_call>\n", "\n</tool_call>"
CALL_FORM = "<args-json-object>"
"""The text that marks the templates that themselves teach a model to call tools in this form."""
HOW_TO_CALL = (
    "These are your tools:\n{tools}\n\nTo call one, write:\n"
    f'{OPEN}{{{{"name": NAME, "arguments": {{{{...}}}}}}}}{CLOSE}'
)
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


def transcript(ask: EngineRequest, *, template_has_tools: bool) -> list[dict[str, str]]:
    """The thread as a template's messages. Many templates drop tool calls, so those travel as text."""
    system = ask.system
    if ask.tools and not template_has_tools:
        system += "\n\n" + HOW_TO_CALL.format(tools="\n".join(json.dumps(declared(t, "parameters")) for t in ask.tools))
    turns = [("system", system)] if system else []
    for message in ask.messages:
        role = "user" if message.role == "tool" and not template_has_tools else message.role
        turns.append((role, "\n".join(_parts(message))))
    # Some templates demand that the roles take turns.
    merged = groupby(turns, key=lambda turn: turn[0])
    return [{"role": role, "content": "\n\n".join(text for _, text in run)} for role, run in merged]


def _parts(message: Message) -> Iterator[str]:
    if text := message.text.strip() if message.calls else message.text:
        yield text
    for call in message.calls:
        written = json.dumps({"name": call.name, "arguments": json.loads(call.arguments)}, ensure_ascii=False)
        yield f"{OPEN}{written}{CLOSE}"
    yield from map(output_of, message.results)


def reply_grammar(ask: EngineRequest) -> str:
    """The grammar under which a reply is words, one well-formed call of an offered tool, or words and then one."""
    if not ask.tools:
        return "root ::= .*"
    call = f"call ::= {json.dumps(OPEN)} ({' | '.join(map(_call, ask.tools))}) {json.dumps(CLOSE)}{_JSON}"
    if _was_sent_back(ask.messages) and not ask.wants_json:
        return f"root ::= call\n{call}"
    tag = OPEN[:7]
    # Whatever begins like the tag can only go on as a call.
    word = " | ".join(["[^<]", *(f'"<"+ {json.dumps(tag[1:end])} [^<{tag[end]}]' for end in range(1, len(tag)))])
    # A reply that would open with bare JSON, or with a tag of the model's own making, is steered into a call.
    openings = ["[^< \\n]" if ask.wants_json else "[^<{[ \\n]", *(['"<think>"'] if ask.thinking else [])]
    return f"root ::= call | ({' | '.join(openings)}) ({word})* call?\n{call}"


def _was_sent_back(messages: Sequence[Message]) -> bool:
    """Whether Treadle objected to the model's answer. Left free, a small model would only answer again."""
    return len(messages) > 1 and messages[-2].role == "assistant" and messages[-1].kind == "note"


def _call(tool: ToolSpec) -> str:
    opening = f'{{"name": {json.dumps(tool.name)}, "arguments": '
    return f'{json.dumps(opening)} {_arguments(tool.schema)} "}}"'


def _arguments(schema: dict[str, Any]) -> str:
    properties, required = schema.get("properties", {}), schema.get("required", ())
    members = {name: f"{json.dumps(json.dumps(name) + ': ')} ({_value(each)})" for name, each in properties.items()}
    needed = [member for name, member in members.items() if name in required]
    optional = [member for name, member in members.items() if name not in required]
    if not needed:
        return "object"
    return " ".join(['"{"', ' ", " '.join(needed), *(f'(", " {member})?' for member in optional), '"}"'])


def _value(schema: Any) -> str:
    """The rule for a value, which holds only its outermost type. The tool's own validation sees to the rest."""
    if not isinstance(schema, dict):
        return "value"
    if choices := schema.get("enum"):
        return " | ".join(json.dumps(json.dumps(choice)) for choice in choices)
    if alternatives := schema.get("anyOf"):
        return " | ".join(map(_value, alternatives))
    return str(schema["type"]) if schema.get("type") in _TYPES else "value"
