"""A terminal app in a pty, and the person at its keyboard."""

import fcntl
import os
import select
import signal
import statistics
import struct
import subprocess
import sys
import termios
import time
from pathlib import Path

from harness.model import NAME
from treadle import Background

PROBES = "жщюяфц"
"""Letters that no app prints by itself."""
ANSWERS = {
    b"\x1b[6n": b"\x1b[1;1R",
    b"\x1b[c": b"\x1b[?62;22c",
    b"\x1b]10;?": b"\x1b]10;rgb:dddd/dddd/dddd\x1b\\",
    b"\x1b]11;?": b"\x1b]11;rgb:1111/1111/1111\x1b\\",
}
"""An app that asks the terminal something must not be left waiting."""


class Pty:
    def __init__(self, command, cwd):
        self.master, slave = os.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("HHHH", 40, 120, 0, 0))
        self.output = b""
        self._threads = Background(cwd)
        self.named_model = None
        """When the model's name first showed."""
        self.began = time.perf_counter()
        self.process = subprocess.Popen(
            command,
            cwd=cwd,
            stdin=slave,
            stdout=slave,
            stderr=slave,
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        os.close(slave)

    def type(self, keys):
        self.output = b""
        os.write(self.master, keys.encode())

    def shows(self, text, seconds):
        """Read for up to `seconds`, and say whether `text` came."""
        deadline = time.perf_counter() + seconds
        while text.encode() not in self.output:
            left = deadline - time.perf_counter()
            if left <= 0 or not select.select([self.master], [], [], left)[0]:
                return False
            data = os.read(self.master, 1 << 16)
            self.output = self.output[-4096:] + data
            if not self.named_model and NAME.encode() in self.output:
                self.named_model = time.perf_counter()
            os.write(self.master, b"".join(answer for asked, answer in ANSWERS.items() if asked in data))
        return True

    def wait_for(self, text):
        if not self.shows(text, 120):
            sys.exit(f"{self.process.args[0]} never showed {text!r}. Its last output:\n{self.output[-2000:]!r}")

    def rest(self, seconds):
        self.shows("\0never", seconds)

    def seconds_to_show(self, keys):
        """From the launch until the app itself shows the last of `keys`. The terminal's own echo does not count."""
        while termios.tcgetattr(self.master)[3] & termios.ECHO:
            self.rest(0.001)
        while time.perf_counter() - self.began < 60:  # some apps drop what is typed too early
            self.type(keys)
            if self.shows(keys[-1], 0.02):
                return time.perf_counter() - self.began
        sys.exit(f"{self.process.args[0]} never accepted typing.")

    def seconds_to_name_model(self):
        if not self.named_model:
            self.wait_for(NAME)
        return self.named_model - self.began

    def cpu_seconds(self, pid=None):
        """Of the process, the hosts of Treadle's threads, and all of their descendants."""
        if not pid:
            return sum(map(self.cpu_seconds, {self.process.pid, *(it.pid for it in self._threads.active() if it.pid)}))
        folder = Path("/proc", str(pid))
        ticks = sum(map(int, (folder / "stat").read_text().rpartition(")")[2].split()[11:15]))
        children = (child for file in folder.glob("task/*/children") for child in file.read_text().split())
        return ticks / os.sysconf("SC_CLK_TCK") + sum(map(self.cpu_seconds, children))

    def echo_seconds(self, keys):
        times = []
        for number in range(keys):
            began = time.perf_counter()
            self.type(letter := PROBES[number % len(PROBES)])
            self.wait_for(letter)
            times.append(time.perf_counter() - began)
            self.rest(0.05)
            self.type("\x7f")
            self.rest(0.05)
        return statistics.median(times)

    def send(self, prompt):
        self.type(f"\x1b[200~{prompt}\x1b[201~\r")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        os.close(self.master)
