"""Turns any amount of any bytes from a command into clean, redacted text, in bounded memory."""

import codecs
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from treadle.base.redactor import RedactedStream
from treadle.base.tokens import clipped
from treadle.runtime.thread import ThreadContext
from treadle.runtime.truncation import MAX_OUTPUT_BYTES, SavedOutput, Truncation

FOOTER = 500
"""Characters of a result that are left for what follows the output."""
BACKLOG = 256 << 10
LIVE_CHARACTERS = 16_384
LIVE_INTERVAL = 0.05
_ESCAPE = r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]{0,2000}(?:\x07|\x1b\\)|[ -/]*[0-Z\\^-~])"
_UNFINISHED_ESCAPE = r"\x1b(?:\[[0-?]{0,64}|\][^\x07\x1b\n]{0,2000}\x1b?|[ -/]?)\Z"

Show = Callable[[str], object]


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
        self._head = self._tail = ""
        self._unread = 0
        self._live = ""
        self._show: Show | None = None
        self._show_due = 0.0
        self._timer: threading.Timer | None = None
        self._lock = threading.RLock()

    def feed(self, data: bytes) -> None:
        with self._lock:
            self._received += len(data)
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
            return self._tail

    def take(self) -> str:
        """What has come since the last `take`: all of it, or its start and end."""
        with self._lock:
            text = self.peek()
            if self._saved and self._unread > self._limit:
                text = clipped(self._head, self._tail, self._unread, self._limit, self._saved)
            self._head, self._tail, self._unread = "", "", 0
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
        self._unread += len(text)
        self._head += text[: self._limit - len(self._head)]
        self._tail = (self._tail + text)[-self._limit :]
        self._live = (self._live + text)[-LIVE_CHARACTERS:]
        if self._saved:
            self._saved.add(text)
        elif len(early := self._early + text) > self._limit or self._skipped:
            self._saved, self._early = self._new_file(), ""
            self._saved.add(early)
        else:
            self._early = early
