"""The stage that keeps each result within its share of the window, and the whole where the model can read it."""

import codecs
import os
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from treadle.base.config.folders import private_folder
from treadle.base.secrets import RedactedStream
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

FOOTER = 500
"""Characters of a result that are left for what follows the output."""
BACKLOG = 256 << 10
LIVE_CHARACTERS = 16_384
MAX_REDRAWN_CHARACTERS = 8_192
LIVE_INTERVAL = 0.05
_ESCAPE = r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]{0,2000}(?:\x07|\x1b\\)|[ -/]*[0-Z\\^-~])"
_UNFINISHED_ESCAPE = r"\x1b(?:\[[0-?]{0,64}|\][^\x07\x1b\n]{0,2000}\x1b?|[ -/]?)\Z"

Show = Callable[[str], object]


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

    @property
    def file(self) -> str:
        """Where a person finds it, for as long as possible."""
        return str(self._copy or self.path or "")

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

    def fitted(self, result: ToolResult, details: dict[str, object]) -> ToolResult:
        if len(text := result.output) <= (limit := self._thread.output_limit):
            return result
        saved = self.new_file()
        saved.add(text)
        details |= {"lines": text.count("\n") + (text[-1] != "\n"), "whole_output": saved.file} | details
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


def _last_states(text: str) -> str:
    """The text with only the last state of each line that was redrawn. One carriage return alone may be data."""

    def last(line: re.Match[str]) -> str:
        states = [state for state in line[0].split("\r") if state.strip()]
        return f"[redrawn] {states[-1]}" if len(states) > 2 else line[0]

    return re.sub(r"(?m)^[^\r\n]*\r[^\n]+", last, text) if "\r" in text else text


class Output:
    """One command's output. It is redacted as it comes, since it is cut and saved before the call has a result."""

    def __init__(self, thread: ThreadContext, truncation: Truncation, *, tty: bool = False) -> None:
        self._limit = thread.output_limit - FOOTER
        self._tty = tty
        self._new_file = truncation.new_file
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unfinished = ""
        self._stream = RedactedStream(thread.secrets.redactor)
        self._received = 0
        self._backlog: deque[bytes] = deque()
        self._backlog_size = self._skipped = 0
        self._early = ""
        """All the text, until there is enough to need a file."""
        self._saved: SavedOutput | None = None
        self._line = ""
        """The line that has not ended, and so may yet be redrawn."""
        self._head = self._tail = ""
        self._unread = self._newlines = 0
        self._live = self.last = ""
        self._show: Show | None = None
        self._show_due = 0.0
        self._timer: threading.Timer | None = None
        self._lock = threading.RLock()

    def feed(self, data: bytes) -> None:
        with self._lock:
            self._received += len(data)
            self._newlines += data.count(b"\n")
            if self._received <= MAX_OUTPUT_BYTES:
                self._add(self._text(data))
            else:
                self._defer(data)
            if self._show and not self._timer:
                self._show_soon()

    def end(self) -> None:
        with self._lock:
            self._catch_up()
            self._add(self._stream.feed(self._unfinished + self._decoder.decode(b"", True)) + self._stream.end())
            self._unfinished = ""

    def peek(self) -> str:
        """The end of what has not been taken."""
        with self._lock:
            self._catch_up()
            return self._tail + _last_states(self._line)

    def take(self, details: dict[str, object] | None = None) -> str:
        """What has come since the last `take`: all of it, or its start and end. A call's `details` learn the rest."""
        with self._lock:
            self._catch_up()
            self._keep(_last_states(self._line))
            self._line, text, details = "", self._tail, {} if details is None else details
            details["lines"] = self._newlines + (text[-1:] not in ("", "\n"))
            if self._saved and self._unread > self._limit:
                text = clipped(self._head, self._tail, self._unread, self._limit, self._saved)
                details["whole_output"] = self._saved.file
            self._head, self._tail, self._unread, self._newlines = "", "", 0, 0
            return text

    @contextmanager
    def shown(self, show: Show) -> Iterator[None]:
        """Pass new text to `show` during the block. Of a flood, that is only the latest, 20 times a second."""
        with self._lock:
            self._show, self._live = show, self.peek()[-LIVE_CHARACTERS:]
            self._flush()
        try:
            yield
        finally:
            with self._lock:
                if self._timer:
                    self._timer.cancel()
                self._flush()
                self._show = None

    def _show_soon(self) -> None:
        if (wait := self._show_due - time.monotonic()) <= 0:
            self._flush()
        else:
            self._timer = threading.Timer(wait, self._flush)
            self._timer.daemon = True
            self._timer.start()

    def _flush(self) -> None:
        with self._lock:
            self._catch_up()
            self._timer = None
            if self._show and self._live:
                self._show(self._live)
                self._live, self._show_due = "", time.monotonic() + LIVE_INTERVAL

    def _defer(self, data: bytes) -> None:
        """Past what is kept, only the end matters. So the rest is dropped unread, as fast as the pipe delivers it."""
        self._backlog.append(data)
        self._backlog_size += len(data)
        while self._backlog_size - len(self._backlog[0]) >= BACKLOG:
            dropped = len(self._backlog.popleft())
            self._backlog_size -= dropped
            self._skipped += dropped

    def _catch_up(self) -> None:
        if not self._backlog:
            return
        if self._saved:
            self._saved.whole = False
        data = b"".join(self._backlog)
        if self._skipped:
            self._stream, self._unfinished = RedactedStream(self._stream.redactor), ""
            self._unread += self._skipped
        # After a gap, the first characters may be the end of a secret.
        self._add(self._text(data)[self._stream.redactor.longest if self._skipped else 0 :])
        self._backlog.clear()
        self._backlog_size = self._skipped = 0

    def _text(self, data: bytes) -> str:
        """Colours go before redaction, since `grep --color` puts them inside a secret."""
        text, self._unfinished = self._unfinished + self._decoder.decode(data), ""
        if "\x1b" in text:
            if found := re.search(_UNFINISHED_ESCAPE, text[-2100:]):
                text, self._unfinished = text[: -len(found[0])], found[0]
            text = re.sub(_ESCAPE, "", text)
        if self._tty:
            text = text.replace("\r\n", "\n")
        return self._stream.feed(text.replace("\0", "\ufffd"))

    def _add(self, text: str) -> None:
        self._live = (self._live + text)[-LIVE_CHARACTERS:]
        self.last = (self.last + text)[-LIVE_CHARACTERS:]
        lines, newline, line = (self._line + text).rpartition("\n")
        if len(line) > MAX_REDRAWN_CHARACTERS:  # the last few states are enough to tell that it was redrawn
            line = "\r".join(line.split("\r")[-8:])
        self._line, overlong = (line, "") if len(line) <= MAX_REDRAWN_CHARACTERS else ("", line)
        self._keep(_last_states(lines + newline + overlong))

    def _keep(self, text: str) -> None:
        self._unread += len(text)
        self._head += text[: self._limit - len(self._head)]
        self._tail = (self._tail + text)[-self._limit :]
        if self._saved:
            self._saved.add(text)
        elif len(early := self._early + text) > self._limit or self._skipped:
            self._saved, self._early = self._new_file(), ""
            self._saved.add(early)
        else:
            self._early = early
