"""Reads tool calls that a model wrote as text, in the forms that open models are trained on or slip into."""

import json
import re
from collections.abc import Mapping
from typing import Any

from treadle.kernel.messages import ToolCall
from treadle.kernel.provider import ToolSpec

Tools = Mapping[str, ToolSpec]
Found = tuple[list[ToolCall], int]
"""Calls, and where they end."""

CUT_OFF = "{"
"""Stands for arguments that cannot be read. It never runs, and the model is told to send the call again."""
MARKER = r"<\|?(?:tool_?calls?|function_?calls?|tool_use|python_tag)\|?>|\[TOOL_CALLS\]|<function=|<invoke name="
_JSON = json.JSONDecoder(strict=False)
_WRAPPING = re.compile(r"(?:\s|</?\|?\w+\|?>|\[TOOL_CALLS\])*")
_CLOSING = re.compile(r"(?:\s|</\w+>)*")
_FUNCTION = re.compile(r'<(function|invoke)(?:=| name=)"?([\w.-]+)"?>')
_PARAMETER = re.compile(r'\s*<parameter(?:=| name=)"?(?P<name>[\w.-]+)"?>(?P<value>.*?)</parameter>', re.DOTALL)
_KEY_VALUE = re.compile(r"\s*<arg_key>(?P<name>[\w.-]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>", re.DOTALL)
_ELEMENT = re.compile(r"\s*<(?P<name>\w+)>(?P<value>.*?)</\1>", re.DOTALL)


def read_calls(text: str, tools: Tools) -> tuple[list[ToolCall], str]:
    """The calls with which `text` begins, and what is left of it.

    Without a marker such as `<tool_call>`, they must name offered tools and be all of the text, since JSON with
    words after it is being talked about.
    """
    marked = bool(re.match(MARKER, text))
    calls: list[ToolCall] = []
    position = 0
    while found := _next(text, position, tools, marked=marked):
        calls += found[0]
        position = _skip(_CLOSING, text, found[1])
    rest = text[position:]
    # A call that cannot be read is worth a correction only if it at least ends like one.
    if marked or (not rest and text.rstrip().endswith(("}", "]", ">")) and all(call.name in tools for call in calls)):
        return calls, rest
    return [], text


def _next(text: str, start: int, tools: Tools, *, marked: bool) -> Found | None:
    body = _skip(_WRAPPING, text, start)
    if tag := next((tag for tag in re.compile(r"<(\w+)>").finditer(text, start, body) if tag[1] in tools), None):
        return _arguments(text, tag.end(), tag[1], _ELEMENT, tag[1], tools)
    if opening := _FUNCTION.match(text, body):
        return _arguments(text, opening.end(), opening[2], _PARAMETER, opening[1], tools)
    if marked and (name := re.compile(r"([\w.-]+)(?:\[ARGS\](?=\{)|(?=\s*<arg_key>))").match(text, body)):
        return _arguments(text, name.end(), name[1], _KEY_VALUE, "tool_call", tools)
    try:
        value, end = _JSON.raw_decode(text, body)
    except (ValueError, RecursionError):
        broken = re.compile(r'\{\s*"name"\s*:\s*"([\w.-]+)"\s*,\s*"(?:arguments|parameters)"').match(text, body)
        return ([ToolCall("", broken[1], CUT_OFF)], len(text)) if broken else None
    calls = [_from_json(each) for each in (value if isinstance(value, list) else [value])]
    return (list(filter(None, calls)), end) if calls and all(calls) else None


def _arguments(text: str, position: int, name: str, form: re.Pattern[str], closing: str, tools: Tools) -> Found:
    """One JSON object, or a run of `form` that `closing` ends."""
    position = _skip(re.compile(r"\s*"), text, position)
    try:
        if text.startswith("{", position):
            arguments, end = _JSON.raw_decode(text, position)
            return [(arguments.get("name") == name and _from_json(arguments)) or _call(name, arguments)], end
    except (ValueError, RecursionError):
        return [ToolCall("", name, CUT_OFF)], len(text)
    properties = tools[name].schema.get("properties", {}) if name in tools else {}
    arguments = {}
    while found := form.match(text, position):
        arguments[found["name"]] = _typed(found["value"], properties.get(found["name"], {}))
        position = found.end()
    if not (closed := re.compile(rf"\s*</{closing}>").match(text, position)):
        return [ToolCall("", name, CUT_OFF)], len(text)
    return [_call(name, arguments)], closed.end()


def _typed(value: str, schema: Any) -> Any:
    """XML has only text, so the schema says whether `10` is a number."""
    value = value.removeprefix("\n").removesuffix("\n")
    kinds = [each.get("type") for each in (schema, *schema.get("anyOf", ()))] if isinstance(schema, dict) else []
    if not any(kinds) or any("string" in kind for kind in kinds if kind):
        return value
    try:
        return _JSON.decode(value.lower() if value.strip() in ("True", "False") else value)
    except (ValueError, RecursionError):
        return value


def _from_json(value: Any) -> ToolCall | None:
    if not isinstance(value, dict):
        return None
    if inner := _from_json(value.get("function") or value.get("tool_call")):
        return inner
    name = next((value[key] for key in ("name", "tool", "function") if isinstance(value.get(key), str)), None)
    arguments = next((value[key] for key in ("arguments", "parameters", "args", "input") if key in value), None)
    if not name or arguments is None or "description" in value:  # with a description, it defines a tool
        return None
    return ToolCall("", name, arguments) if isinstance(arguments, str) else _call(name, arguments)


def _call(name: str, arguments: Any) -> ToolCall:
    return ToolCall("", name, json.dumps(arguments))


def _skip(pattern: re.Pattern[str], text: str, position: int) -> int:
    return found.end() if (found := pattern.match(text, position)) else position
