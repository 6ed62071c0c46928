"""Keeps each result within its share of the window, and the whole of it where the model can read it later."""

import os
from collections import deque
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from treadle.kernel.errors import TreadleError
from treadle.kernel.hooks import Proceed
from treadle.kernel.messages import ToolResult, new_id
from treadle.kernel.tool import Call
from treadle.sandbox.feature import Sandbox
from treadle.scope import Feature, Scope

KEPT_EACH = 32 << 20
"""The bytes that are kept of one output."""
KEPT_IN_ALL = 256 << 20
"""The bytes that are kept for one thread. The oldest outputs go first."""


class Transcript:
    """One whole output, in a file. Failing to write it costs only the file."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.size = 0
        self.whole = True

    def add(self, text: str) -> None:
        if self.path and self.whole:
            data = text.encode(errors="replace")
            self.whole = self.size + len(data) <= KEPT_EACH
            try:
                with open(os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "wb") as stream:
                    self.size += stream.write(data[: KEPT_EACH - self.size])
            except OSError:
                self.whole = False

    def __str__(self) -> str:
        if not self.size:
            return "It could not be saved."
        return f"{'All of it is' if self.whole else f'Its first {self.size:,} bytes are'} in {self.path}"


class Truncation(Feature):
    def __init__(self, scope: Scope) -> None:
        super().__init__(scope)
        self._transcripts: deque[Transcript] = deque()

    def around_call(self, call: Call, proceed: Proceed) -> ToolResult:
        result = proceed(call)
        # A file's name can hold bytes that are not text, and then so can a tool's words.
        text = result.output if result.output.isascii() else result.output.encode(errors="replace").decode()
        if len(text) > (limit := self.scope.output_limit):
            transcript = self.transcript()
            transcript.add(text)
            text = excerpt(text, text, len(text), limit, transcript)
        return replace(result, output=text)

    def transcript(self) -> Transcript:
        while sum(kept.size for kept in tuple(self._transcripts)) > KEPT_IN_ALL - KEPT_EACH:
            oldest = self._transcripts.popleft()
            oldest.size, oldest.whole = 0, False
            with suppress(OSError):
                os.unlink(oldest.path or "")
        try:
            transcript = Transcript(self.scope.feature(Sandbox).spool / f"output-{new_id()}.txt")
        except (OSError, TreadleError):
            return Transcript(None)
        self._transcripts.append(transcript)
        return transcript


def excerpt(start: str, end: str, length: int, limit: int, transcript: Transcript) -> str:
    """At most `limit` characters of a text of `length`, which begins as `start` does and finishes as `end` does."""
    gap = "\n[{:,} characters of output left out. {}]\n".format
    room = max(2, limit - len(gap(length, transcript)))
    # The end gets more, because that is where a command says what went wrong.
    head, tail = start[: room * 2 // 5], end[-(room * 3 // 5) :]
    if (cut := head.rfind("\n", len(head) // 2)) >= 0:
        head = head[:cut]
    tail = tail[tail.find("\n", 0, len(tail) // 2) + 1 :]
    return head + gap(length - len(head) - len(tail), transcript) + tail
