"""Keeps each result within its share of the window, and the whole of it where the model can read it later."""

import os
from collections import deque
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from treadle.base.config.folders import private_folder
from treadle.kernel.errors import TreadleError
from treadle.kernel.hooks import Proceed
from treadle.kernel.messages import ToolResult, new_id
from treadle.kernel.tool import Call
from treadle.kernel.turn import Turn
from treadle.runtime.confinement import Sandbox
from treadle.runtime.thread import Feature, ThreadContext

KEPT_EACH = 32 << 20
"""The bytes that are kept of one output."""
KEPT_IN_ALL = 256 << 20
"""The bytes that are kept for one thread. The oldest outputs go first."""
LASTING_EACH = 4 << 20
"""An output of up to this many bytes is also kept beside the journal, for after a resume."""
LASTING_IN_ALL = 16 << 20


class Transcript:
    """One whole output, in a file that the sandbox can read, and a `copy`. Failing to write costs only the file."""

    def __init__(self, path: Path | None, copy: Path | None = None) -> None:
        self.path = path
        self.size = 0
        self.whole = True
        self._copy = copy

    def add(self, text: str) -> None:
        if self.path and self.whole:
            data = text.encode(errors="replace")
            part = data[: KEPT_EACH - self.size]
            written = _append(self.path, part)
            self.size += len(part) if written else 0
            self.whole = written and len(part) == len(data)
            if self._copy and not (self.whole and self.size <= LASTING_EACH and _append(self._copy, data)):
                _remove(self._copy)
                self._copy = None

    def __str__(self) -> str:
        if not self.size:
            return "It could not be saved."
        return f"{'All of it is' if self.whole else f'Its first {self.size:,} bytes are'} in {self.path}"


class Truncation(Feature):
    def __init__(self, scope: ThreadContext) -> None:
        super().__init__(scope)
        self._transcripts: deque[Transcript] = deque()
        self._lasting = scope.journal_path and scope.journal_path.with_suffix(".outputs")
        self._resumed = bool(scope.engine.state.messages)

    def before_turn(self, turn: Turn) -> None:
        """The folder that earlier results name ended with the process that made it."""
        resumed, self._resumed = self._resumed, False
        if resumed and self._lasting and self._lasting.is_dir():
            from shutil import copytree

            with suppress(OSError, TreadleError):
                spool = self.scope.feature(Sandbox).spool
                copytree(self._lasting, spool, dirs_exist_ok=True)
                turn.note(f"The saved outputs that earlier results name are now in {spool}, except for the largest.")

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
            _remove(oldest.path)
        name = f"output-{new_id()}.txt"
        try:
            transcript = Transcript(self.scope.feature(Sandbox).spool / name, self._room_to_last(name))
        except (OSError, TreadleError):
            return Transcript(None)
        self._transcripts.append(transcript)
        return transcript

    def _room_to_last(self, name: str) -> Path | None:
        """Where its copy goes, once the oldest copies have made room."""
        if not self._lasting:
            return None
        with suppress(OSError):
            room = LASTING_IN_ALL - LASTING_EACH
            for file in sorted(private_folder(self._lasting).iterdir(), key=os.path.getmtime, reverse=True):
                if (room := room - file.stat().st_size) < 0:
                    _remove(file)
        return self._lasting / name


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


def _append(file: Path, data: bytes) -> bool:
    try:
        with open(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "wb") as stream:
            stream.write(data)
    except OSError:
        return False
    return True


def _remove(file: Path | None) -> None:
    with suppress(OSError):
        os.unlink(file or "")
