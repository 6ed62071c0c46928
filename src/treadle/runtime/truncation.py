"""The stage that keeps each result within its share of the window, and the whole where the model can read it."""

import os
from collections import deque
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from treadle.base.config.folders import private_folder
from treadle.base.tokens import clipped
from treadle.kernel.errors import TreadleError
from treadle.kernel.hooks import TurnHooks
from treadle.kernel.messages import ToolResult, new_id
from treadle.kernel.turn import Turn
from treadle.runtime.sandbox import ThreadSandbox
from treadle.runtime.thread import ThreadContext

MAX_OUTPUT_BYTES = 32 << 20
"""The bytes that are kept of one output."""
MAX_THREAD_BYTES = 256 << 20
"""The bytes that are kept for one thread. The oldest outputs go first."""
LASTING_EACH = 4 << 20
"""An output of up to this many bytes is also kept beside the journal, for after a resume."""
LASTING_IN_ALL = 16 << 20


class SavedOutput:
    """One whole output, in a file that the sandbox can read, and a `copy`. Failing to write costs only the file."""

    def __init__(self, path: Path | None, copy: Path | None = None) -> None:
        self.path = path
        self.size = 0
        self.whole = True
        self._copy = copy

    def add(self, text: str) -> None:
        if self.path and self.whole:
            data = text.encode(errors="replace")
            part = data[: MAX_OUTPUT_BYTES - self.size]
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


class Truncation(TurnHooks):
    def __init__(self, thread: ThreadContext, sandbox: ThreadSandbox) -> None:
        self._thread, self._sandbox = thread, sandbox
        self._saved: deque[SavedOutput] = deque()
        self._lasting = thread.journal_path and thread.journal_path.with_suffix(".outputs")
        self._resumed = bool(thread.engine.state.messages)

    def before_turn(self, turn: Turn) -> None:
        """Bring back the saved outputs. The folder that earlier results name ended with the process that made it."""
        resumed, self._resumed = self._resumed, False
        if resumed and self._lasting and self._lasting.is_dir():
            from shutil import copytree  # noqa: PLC0415

            with suppress(OSError, TreadleError):
                spool = self._sandbox.open().spool
                copytree(self._lasting, spool, dirs_exist_ok=True)
                turn.note(f"The saved outputs that earlier results name are now in {spool}, except for the largest.")

    def fitted(self, result: ToolResult) -> ToolResult:
        if len(text := result.output) <= (limit := self._thread.output_limit):
            return result
        saved = self.new_file()
        saved.add(text)
        return replace(result, output=clipped(text, text, len(text), limit, saved))

    def new_file(self) -> SavedOutput:
        while sum(kept.size for kept in tuple(self._saved)) > MAX_THREAD_BYTES - MAX_OUTPUT_BYTES:
            oldest = self._saved.popleft()
            oldest.size, oldest.whole = 0, False
            _remove(oldest.path)
        name = f"output-{new_id()}.txt"
        try:
            saved = SavedOutput(self._sandbox.open().spool / name, self._room_to_last(name))
        except (OSError, TreadleError):
            return SavedOutput(None)
        self._saved.append(saved)
        return saved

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
