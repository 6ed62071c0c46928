"""Takes out of a reply's text what belongs elsewhere: `<think>` blocks, and tool calls that a server did not parse.

It reads calls in the forms that open models are trained on or slip into.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from treadle.kernel.events import ReasoningDelta, TextDelta
from treadle.kernel.messages import Reasoning, Text, ToolCall
from treadle.kernel.provider import Chunk, NextTextCall, ReplyEnd, ToolSpec

THINK, END_THINK = "<think>", "</think>"
_JSON_CALL = r'(?:<\|?\w{1,20}\|?>\s{0,8})?(?:\[\s{0,8})?\{\s{0,12}"(?:name|tool|function|type|arguments|tool_call)"'
"""How a call in bare JSON begins, perhaps inside a tag or a list."""
_UNDECIDED = r'(?:<(?:invoke \w{0,4}|[\w|]{0,22}>?\s{0,8}))?(?:\[[A-Z_]{0,10}\s{0,8})?(?:\{\s{0,12}(?:"\w{0,9})?)?\Z'
"""An end of the text so far that may yet become the start of a call."""
_MAX_UNDECIDED_CHARS = 80
_NEXT_CALL = r'\} *\n+(?=\{"name":)'
_PIECES_IN_OPENING = 16
"""The most deltas over which `_NEXT_CALL` is looked for."""
MAX_CANDIDATES = 16
"""The most places in one reply at which a call is tried. Each try reads the rest of the reply."""
Tools = Mapping[str, ToolSpec]
Found = tuple[list[ToolCall], int]
"""Calls, and where they end."""

CUT_OFF = "{"
"""The stand-in for arguments that cannot be read. It never runs, and the model is told to send the call again."""
MARKER = r"<\|?(?:tool_?calls?|function_?calls?|tool_use|python_tag)\|?>|\[TOOL_CALLS\]|<function=|<invoke name="
_WRAPPING = r"(?:\s|</?\|?\w+\|?>|\[TOOL_CALLS\])*"
_CLOSING = r"(?:\s|</\w+>)*"
_FUNCTION = r'<(function|invoke)(?:=| name=)"?([\w.-]+)"?>'
_PARAMETER = r'(?s)\s*<parameter(?:=| name=)"?(?P<name>[\w.-]+)"?>(?P<value>.*?)</parameter>'
_KEY_VALUE = r"(?s)\s*<arg_key>(?P<name>[\w.-]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"
_ELEMENT = r"(?s)\s*<(?P<name>\w+)>(?P<value>.*?)</\1>"


class TextCallExtractor:
    """Filters one reply's chunks. Text streams on at once, but what may start a call is held to the reply's end."""

    def __init__(self, tools: Sequence[ToolSpec]) -> None:
        self._tools = {tool.name: tool for tool in tools}
        self._state: Literal["opening", "thinking", "pausing", "speaking"] = "opening"
        self._undecided = ""
        """The last few characters, while it is unclear whether they begin a tag or a call."""
        self._held: list[str] = []
        """The text from where a call seems to begin."""
        self._shown: list[str] = []
        self._context = _MarkdownState()
        self._changed = False
        """Whether anything was taken out, so that the server's own whole text no longer holds."""
        self._reasoned = False

    def extract(self, chunks: list[Chunk]) -> Iterator[Chunk]:
        for chunk in chunks:
            if isinstance(chunk, TextDelta):
                yield from self._feed(self._undecided + chunk.text)
                continue
            if isinstance(chunk, Text | ToolCall | ReplyEnd):
                if isinstance(chunk, ToolCall):  # the server does parse calls, so what is left is only text
                    self._tools = {}
                yield from self._flush(refused=isinstance(chunk, ReplyEnd) and chunk.stop == "refusal")
            self._reasoned |= isinstance(chunk, ReasoningDelta)
            if not (isinstance(chunk, Text) and self._changed):
                yield chunk

    def _feed(self, text: str) -> Iterator[Chunk]:
        self._undecided = ""
        if self._state == "opening":
            if THINK.startswith(start := text.lstrip()):
                self._undecided = text
                return
            self._state = "thinking" if start.startswith(THINK) else "speaking"
            if self._state == "thinking":
                text, self._changed, self._reasoned = start.removeprefix(THINK), True, True
        if self._state == "thinking":
            thought, ended, text = text.partition(END_THINK)
            if ended:
                self._state = "pausing"
            elif (cut := thought.rfind("<", -len(END_THINK))) >= 0:
                thought, self._undecided = thought[:cut], thought[cut:]
            if thought:
                yield ReasoningDelta(thought)
        if self._state == "pausing" and (text := text.lstrip()):
            self._state = "speaking"
        if self._held:
            self._held.append(text)
        elif text:
            yield from self._speak(text)
        if self._held and ":" in text and re.search(_NEXT_CALL, "".join(self._held[-_PIECES_IN_OPENING:])):
            yield from self._release_first_call()

    def _release_first_call(self) -> Iterator[Chunk]:
        """Yield a call in JSON that runs on into another. It is not being talked about, so it need not be held."""
        held = "".join(self._held)
        end = next(found.end() for found in re.finditer(_NEXT_CALL, held))
        calls, rest = read_calls(held[:end].rstrip(), self._tools)
        if calls and not rest and calls[-1].arguments != CUT_OFF:
            self._held, self._changed = [held[end:]], True
            yield from calls
            yield NextTextCall()

    def _speak(self, text: str, skip: int = 0) -> Iterator[Chunk]:
        if self._tools and ("<" in text or "{" in text or "[" in text):
            if (start := self._call_start(text, skip)) is not None:
                text, self._held = text[:start], [text[start:]]
            elif tail := re.compile(_UNDECIDED).search(text, max(0, len(text) - _MAX_UNDECIDED_CHARS)):
                text, self._undecided = text[: tail.start()], tail[0]
        if text:
            self._shown.append(text)
            self._context.unread.append(text)
            yield TextDelta(text)

    def _call_start(self, text: str, skip: int) -> int | None:
        context, read = None, 0
        opening = re.compile(f"({MARKER})|{_JSON_CALL}|<(?:{'|'.join(map(re.escape, self._tools))})>")
        for found in opening.finditer(text, skip):
            context = context or self._context.copy()
            context.read(text[read : (read := found.start())])
            if not context.quoting and (found[1] or not context.line.strip()):
                return found.start()
        return None

    def _read_held(self, calls: list[ToolCall]) -> Iterator[Chunk]:
        found, rest = read_calls("".join(self._held), self._tools)
        calls += found
        self._held = []
        yield from self._speak(rest, 0 if found else 1)

    def _flush(self, *, refused: bool) -> Iterator[Chunk]:
        calls: list[ToolCall] = []
        for _ in range(MAX_CANDIDATES):
            if self._held and self._tools and not refused:
                yield from self._read_held(calls)
        rest, self._undecided = "".join(self._held) + self._undecided, ""
        if rest:
            yield ReasoningDelta(rest) if self._state == "thinking" else TextDelta(rest)
        thought, ended, answer = ("".join(self._shown) + rest).partition(END_THINK)
        self._held, self._shown = [], []
        # Some chat templates open the block themselves, so only its end shows that all this was reasoning.
        if ended and not self._reasoned and THINK not in thought and answer[:1] in ("", "\n"):
            (context := _MarkdownState()).read(thought)
            if not context.quoting:
                yield from (Text(""), Reasoning(thought), Text(answer.lstrip()))
                self._changed = self._reasoned = True
        self._changed |= bool(calls)
        yield from calls


class _MarkdownState:
    """Where a Markdown text stands at its end."""

    def __init__(self, fence: str = "", line: str = "") -> None:
        self.fence, self.line = fence, line
        self.unread: list[str] = []

    @property
    def quoting(self) -> bool:
        """Whether this is in a code block, a quotation or inline code, where a call is only an example."""
        return bool(self.fence or self.line.count("`") % 2 or re.match(r" {4}|\t|\s*(>|~~~)|.*``", self.line))

    def copy(self) -> "_MarkdownState":
        self.read("".join(self.unread))
        self.unread.clear()
        return _MarkdownState(self.fence, self.line)

    def read(self, text: str) -> None:
        lines, _, self.line = (self.line + text).rpartition("\n")
        for before, mark, after in re.findall(r"^([^`~\n]*)(`{3,}|~{3,})(.*)", lines, re.MULTILINE):
            if not self.fence and mark not in after:
                self.fence = mark
            elif self.fence and mark.startswith(self.fence) and not (before + after).strip():
                self.fence = ""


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
    if opening := _match(_FUNCTION, text, body):
        return _arguments(text, opening.end(), opening[2], _PARAMETER, opening[1], tools)
    if marked and (name := _match(r"([\w.-]+)(?:\[ARGS\](?=\{)|(?=\s*<arg_key>))", text, body)):
        return _arguments(text, name.end(), name[1], _KEY_VALUE, "tool_call", tools)
    try:
        value, end = _decode_at(text, body)
    except (ValueError, RecursionError):
        broken = _match(r'\{\s*"name"\s*:\s*"([\w.-]+)"\s*,\s*"(?:arguments|parameters)"', text, body)
        return ([ToolCall("", broken[1], CUT_OFF)], len(text)) if broken else None
    calls = [_from_json(each) for each in (value if isinstance(value, list) else [value])]
    return (list(filter(None, calls)), end) if calls and all(calls) else None


def _arguments(text: str, position: int, name: str, form: str, closing: str, tools: Tools) -> Found:
    """One JSON object, or a run of `form` that `closing` ends."""
    position = _skip(r"\s*", text, position)
    try:
        if text.startswith("{", position):
            arguments, end = _decode_at(text, position)
            whole = arguments.get("name") == name and _from_json(arguments)
            return [whole or ToolCall("", name, json.dumps(arguments))], end
    except (ValueError, RecursionError):
        return [ToolCall("", name, CUT_OFF)], len(text)
    properties = tools[name].schema.get("properties", {}) if name in tools else {}
    arguments = {}
    while found := _match(form, text, position):
        arguments[found["name"]] = _typed(found["value"], properties.get(found["name"], {}))
        position = found.end()
    if not (closed := _match(rf"\s*</{closing}>", text, position)):
        return [ToolCall("", name, CUT_OFF)], len(text)
    return [ToolCall("", name, json.dumps(arguments))], closed.end()


def _typed(value: str, schema: Any) -> Any:
    """An argument's value in its type. XML has only text, so the schema says whether `10` is a number."""
    value = value.removeprefix("\n").removesuffix("\n")
    kinds = [each.get("type") for each in (schema, *schema.get("anyOf", ()))] if isinstance(schema, dict) else []
    if not any(kinds) or any("string" in kind for kind in kinds if kind):
        return value
    bare = value.strip()
    try:
        typed, end = _decode_at(bare.lower() if bare in ("True", "False") else bare, 0)
    except (ValueError, RecursionError):
        return value
    return typed if end == len(bare) else value


def _from_json(value: Any) -> ToolCall | None:
    if not isinstance(value, dict):
        return None
    if inner := _from_json(value.get("function") or value.get("tool_call")):
        return inner
    name = next((value[key] for key in ("name", "tool", "function") if isinstance(value.get(key), str)), None)
    arguments = next((value[key] for key in ("arguments", "parameters", "args", "input") if key in value), None)
    if not name or arguments is None or "description" in value:  # with a description, it defines a tool
        return None
    return ToolCall("", name, arguments if isinstance(arguments, str) else json.dumps(arguments))


def _decode_at(text: str, position: int) -> tuple[Any, int]:
    """The JSON value at `position`, and its end. Models write raw newlines in strings, so those are allowed."""
    return json.JSONDecoder(strict=False).raw_decode(text, position)


def _match(pattern: str, text: str, position: int) -> re.Match[str] | None:
    return re.compile(pattern).match(text, position)


def _skip(pattern: str, text: str, position: int) -> int:
    return found.end() if (found := _match(pattern, text, position)) else position
