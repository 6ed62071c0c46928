"""The real command in a pty, seen through a screen emulator."""

import fcntl
import os
import re
import select
import struct
import subprocess
import sys
import termios
import time

import pyte

from support.project import TREADLE

ENTER, ESC, TAB, BACKSPACE, SHIFT_TAB = "\r", "\x1b", "\t", "\x7f", "\x1b[Z"
UP, DOWN, RIGHT, LEFT = "\x1b[A", "\x1b[B", "\x1b[C", "\x1b[D"
FRAME_END = b"\x1b[?2026l"
PATIENCE = 45


def treadle_after(code):
    """The command, in a process that has first run `code`."""
    return sys.executable, "-P", "-c", f"{code}\nfrom treadle.frontends.cli.main import main\nraise SystemExit(main())"


HASTY = treadle_after("from treadle.frontends.terminal import app, input; app.LONG_TURN = input.prompts.SETTLE = 0")
"""For tests that need not sit through a long turn, or through the moment before a prompt listens."""


def ctrl(letter):
    return chr(ord(letter.upper()) - 64)


def pasted(text):
    return f"\x1b[200~{text}\x1b[201~"


class Emulator(pyte.Screen):
    """Keeps what scrolls off the top."""

    def __init__(self, columns, lines):
        self.scrollback = []
        super().__init__(columns, lines)

    def row(self, number):
        line = self.buffer[number]
        return "".join(line[column].data for column in range(min(max(line, default=0) + 1, self.columns))).rstrip()

    def set_mode(self, *modes, **kwargs):
        if 1049 in modes:  # the other screen
            self._main = dict(self.buffer), self.cursor.x, self.cursor.y
            self.buffer.clear()
            self.dirty.update(range(self.lines))
        super().set_mode(*modes, **kwargs)

    def reset_mode(self, *modes, **kwargs):
        if 1049 in modes:
            rows, self.cursor.x, self.cursor.y = self._main
            self.buffer.clear()
            self.buffer.update(rows)
            self.dirty.update(range(self.lines))
        super().reset_mode(*modes, **kwargs)

    def index(self):
        if self.cursor.y == self.lines - 1:
            self.scrollback.append(self.row(0))
        super().index()


class Terminal:
    def __init__(self, cwd, *words, columns=80, rows=24, env=None, command=(TREADLE,)):
        self.screen = Emulator(columns, rows)
        self.raw = b""
        self._stream = pyte.ByteStream(self.screen)
        self._fed = 0
        self._rows = None
        self.master, self._slave = os.openpty()
        self._set_size()
        self.modes_before = self.modes
        self.process = subprocess.Popen(
            [*command, *map(str, words)],
            cwd=cwd,
            env={**os.environ, "TERM": "xterm-256color", **(env or {})},
            stdin=self._slave,
            stdout=self._slave,
            stderr=self._slave,
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )

    @property
    def modes(self):
        return termios.tcgetattr(self.master)

    @property
    def rows(self):
        if self.screen.dirty or not self._rows:
            self.screen.dirty.clear()
            self._rows = [self.screen.row(number) for number in range(self.screen.lines)]
        return self._rows

    @property
    def lines(self):
        return self.screen.scrollback + self.rows

    @property
    def text(self):
        return "\n".join(self.lines)

    @property
    def caret_row(self):
        return self.screen.row(self.screen.cursor.y)

    def cell(self, text):
        """The first cell of `text` on the screen, with its colours."""
        number, row = next((number, row) for number, row in enumerate(self.rows) if text in row)
        return self.screen.buffer[number][row.index(text)]

    def type(self, keys):
        data = keys if isinstance(keys, bytes) else keys.encode()
        while data:
            readable, writable, _ = select.select([self.master], [self.master], [], 0.05)
            if readable:
                self._read()
            elif writable:
                data = data[os.write(self.master, data[:512]) :]

    def send(self, text):
        self.type(text + ENTER)

    def until(self, condition):
        """Read whole frames until `condition` holds."""
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline, f"It never happened. The terminal shows:\n{self.text}"
            if select.select([self.master], [], [], 0.01)[0]:
                self._read()

    def sees(self, *texts):
        self.until(lambda: all(text in self.text for text in texts))

    def writing(self, text):
        self.until(lambda: self.caret_row == f"› {text}".rstrip())

    def at_rest(self):
        footer = "workspace|read-only|no sandbox|no model|esc again"  # after an interrupt, the hint takes its place
        self.until(lambda: re.search(rf"Describe a task.*\n\n.*({footer})", "\n".join(self.rows)))

    def resize(self, columns):
        self.screen.resize(self.screen.lines, columns)
        self._set_size()

    def exit_code(self):
        self.until(lambda: self.process.poll() is not None and not select.select([self.master], [], [], 0)[0])
        return self.process.returncode

    def hang_up(self):
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), self.master)

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self.master)
        os.close(self._slave)

    def _set_size(self):
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("HHHH", self.screen.lines, self.screen.columns, 0, 0))

    def _read(self):
        """As a terminal with synchronised output does, hold a frame back until it is whole."""
        self.raw += os.read(self.master, 65_536)
        opened = self.raw.rfind(b"\x1b[?2026h")  # a read may have ended within it
        end = max(opened, self._fed) if opened > self.raw.rfind(FRAME_END) else len(self.raw)
        self._stream.feed(self.raw[self._fed : end])
        self._fed = end
