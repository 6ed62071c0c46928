"""A thread in the form that any chat template can render. Many templates drop tool calls, so those travel as text."""

import json
from collections.abc import Iterator
from itertools import groupby

from treadle.kernel.messages import Message
from treadle.models.local.link import Ask
from treadle.models.protocols.writer import output_of

OPEN, CLOSE = "<tool_call>\n", "\n</tool_call>"
CALL_FORM = "<args-json-object>"
"""Found in the templates that themselves teach a model to call tools in this form."""
HOW_TO_CALL = (
    "These are your tools:\n{tools}\n\nTo call one, write:\n"
    f'{OPEN}{{{{"name": NAME, "arguments": {{{{...}}}}}}}}{CLOSE}'
)


def transcript(ask: Ask, *, template_has_tools: bool) -> list[dict[str, str]]:
    system = ask.system
    if ask.tools and not template_has_tools:
        tools = [{"name": tool.name, "description": tool.description, "parameters": tool.schema} for tool in ask.tools]
        system += "\n\n" + HOW_TO_CALL.format(tools="\n".join(map(json.dumps, tools)))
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
