"""Takes the terminal over, and gives it back as it was."""

import os
import signal
import sys
import termios
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Self

MODES_ON = "\x1b[?2004h\x1b[?1004h"  # bracketed paste, and reports of focus
MODES_OFF = "\x1b[?2004l\x1b[?1004l\x1b[0m\x1b[?7h\x1b[?25h\x1b[?2026l"
ASK_BACKGROUND = "\x1b]11;?\x1b\\"


class Tty:
    def __init__(self) -> None:
        self.input = sys.stdin.fileno()
        self._as_found = termios.tcgetattr(self.input)

    @property
    def size(self) -> os.terminal_size:
        columns = lines = 0
        with suppress(OSError):
            columns, lines = os.get_terminal_size(self.input)
        return os.terminal_size((max(columns or 80, 10), max(lines or 24, 3)))

    def write(self, text: str) -> None:
        """If the window is gone, nothing happens here: the loop learns of that, and ends the app."""
        data = memoryview(text.encode(errors="replace"))
        with suppress(OSError):
            while data:
                data = data[os.write(sys.stdout.fileno(), data) :]

    def take(self) -> None:
        inputs, outputs, control, local, *speeds, characters = self._as_found
        inputs &= ~(termios.IXON | termios.ICRNL | termios.INLCR | termios.IGNCR)
        local &= ~(termios.ECHO | termios.ICANON | termios.IEXTEN | termios.ISIG)
        characters = [*characters]
        characters[termios.VMIN], characters[termios.VTIME] = 1, 0
        # At once and without a flush, so that keys typed during the launch stay in the queue.
        with suppress(termios.error):
            termios.tcsetattr(self.input, termios.TCSANOW, [inputs, outputs, control, local, *speeds, characters])
        self.write(MODES_ON)

    def release(self) -> None:
        self.write(MODES_OFF)
        with suppress(termios.error):
            termios.tcsetattr(self.input, termios.TCSANOW, self._as_found)

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Let another program use the terminal. A Ctrl-C there is not meant for us."""
        self.release()
        handler = signal.signal(signal.SIGINT, lambda *_: None)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, handler)
            self.take()

    def suspend(self) -> None:
        with self.lent():
            os.killpg(0, signal.SIGTSTP)

    def notify(self, text: str) -> None:
        """Ring, and raise a desktop notification where the terminal can. `text` must be Treadle's own."""
        self.write(f"\x1b]9;{text}\x1b\\\a")

    def __enter__(self) -> Self:
        self.take()
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
