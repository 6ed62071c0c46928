"""Takes out of a reply's text what belongs elsewhere: `<think>` blocks, and tool calls that a server did not parse."""

import re
from collections.abc import Iterator, Sequence
from typing import Literal

from treadle.kernel.events import ReasoningDelta, TextDelta
from treadle.kernel.messages import Reasoning, Text, ToolCall
from treadle.kernel.provider import Chunk, NextTextCall, ReplyEnd, ToolSpec

THINK, END_THINK = "<think>", "</think>"
_JSON_CALL = r'(?:<\|?\w{1,20}\|?>\s{0,8})?(?:\[\s{0,8})?\{\s{0,12}"(?:name|tool|function|type|arguments|tool_call)"'
"""How a call in bare JSON begins, perhaps inside a tag or a list."""
_UNDECIDED = r'(?:<(?:invoke \w{0,4}|[\w|]{0,22}>?\s{0,8}))?(?:\[[A-Z_]{0,10}\s{0,8})?(?:\{\s{0,12}(?:"\w{0,9})?)?\Z'
"""An end of the text so far that may yet become the start of a call."""
_LONGEST_UNDECIDED = 80
_NEXT_CALL = r'\} *\n+(?=\{"name":)'
_PIECES_IN_OPENING = 16
"""The most deltas over which `_NEXT_CALL` is looked for."""
MOST_CANDIDATES = 16
"""The most places in one reply at which a call is tried. Each try reads the rest of the reply."""


class TextCallExtractor:
    """For one reply. Text streams on at once, unless it may be the start of a call: that is held to the reply's end."""

    def __init__(self, tools: Sequence[ToolSpec]) -> None:
        self._tools = {tool.name: tool for tool in tools}
        self._state: Literal["opening", "thinking", "pausing", "speaking"] = "opening"
        self._undecided = ""
        """The last few characters, while it is unclear whether they begin a tag or a call."""
        self._held: list[str] = []
        """The text from where a call seems to begin."""
        self._shown: list[str] = []
        self._context = _Context()
        self._changed = False
        """Whether anything was taken out, so that the server's own whole text no longer holds."""
        self._reasoned = False

    def sift(self, chunks: list[Chunk]) -> Iterator[Chunk]:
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
        """JSON that runs on into another call is not being talked about, so it need not wait for the reply's end."""
        from treadle.models.text_calls import CUT_OFF, read_calls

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
            elif tail := re.compile(_UNDECIDED).search(text, max(0, len(text) - _LONGEST_UNDECIDED)):
                text, self._undecided = text[: tail.start()], tail[0]
        if text:
            self._shown.append(text)
            self._context.unread.append(text)
            yield TextDelta(text)

    def _call_start(self, text: str, skip: int) -> int | None:
        from treadle.models.text_calls import MARKER

        context, read = None, 0
        opening = re.compile(f"({MARKER})|{_JSON_CALL}|<(?:{'|'.join(map(re.escape, self._tools))})>")
        for found in opening.finditer(text, skip):
            context = context or self._context.copy()
            context.read(text[read : (read := found.start())])
            if not context.quoting and (found[1] or not context.line.strip()):
                return found.start()
        return None

    def _read_held(self, calls: list[ToolCall]) -> Iterator[Chunk]:
        from treadle.models.text_calls import read_calls

        found, rest = read_calls("".join(self._held), self._tools)
        calls += found
        self._held = []
        yield from self._speak(rest, 0 if found else 1)

    def _flush(self, *, refused: bool) -> Iterator[Chunk]:
        calls: list[ToolCall] = []
        for _ in range(MOST_CANDIDATES if self._tools and not refused else 0):
            if self._held:
                yield from self._read_held(calls)
        rest, self._undecided = "".join(self._held) + self._undecided, ""
        if rest:
            yield ReasoningDelta(rest) if self._state == "thinking" else TextDelta(rest)
        thought, ended, answer = ("".join(self._shown) + rest).partition(END_THINK)
        self._held, self._shown = [], []
        # Some chat templates open the block themselves, so only its end shows that all this was reasoning.
        if ended and not self._reasoned and THINK not in thought and answer[:1] in ("", "\n"):
            (context := _Context()).read(thought)
            if not context.quoting:
                yield from (Text(""), Reasoning(thought), Text(answer.lstrip()))
                self._changed = self._reasoned = True
        self._changed |= bool(calls)
        yield from calls


class _Context:
    """Where a Markdown text stands at its end."""

    def __init__(self, fence: str = "", line: str = "") -> None:
        self.fence, self.line = fence, line
        self.unread: list[str] = []

    @property
    def quoting(self) -> bool:
        """In a fenced or indented block, a quotation or inline code, a call is only an example."""
        return bool(self.fence or self.line.count("`") % 2 or re.match(r" {4}|\t|\s*(>|~~~)|.*``", self.line))

    def copy(self) -> "_Context":
        self.read("".join(self.unread))
        self.unread.clear()
        return _Context(self.fence, self.line)

    def read(self, text: str) -> None:
        lines, _, self.line = (self.line + text).rpartition("\n")
        for before, mark, after in re.findall(r"^([^`~\n]*)(`{3,}|~{3,})(.*)", lines, re.MULTILINE):
            if not self.fence and mark not in after:
                self.fence = mark
            elif self.fence and mark.startswith(self.fence) and not (before + after).strip():
                self.fence = ""
