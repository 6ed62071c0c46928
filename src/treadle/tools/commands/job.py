"""One background job."""

from __future__ import annotations

import os
import threading
from typing import TYPE_CHECKING

from treadle.base.access import Access
from treadle.base.tokens import with_footer
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import ToolError
from treadle.runtime.tool import Call
from treadle.runtime.truncation import Output

if TYPE_CHECKING:
    from treadle.sandbox.process import Process

WRITE_TIMEOUT = 5


class Job:
    """A command that outlives its call. A worker of its own reads its output, so that it never stalls."""

    def __init__(self, id: int, command: str, process: Process, output: Output, access: Access) -> None:
        self.id = id
        self.command = command
        self.access = access
        self.code: int | None = None
        """The command's exit code, once it has one and its output has been read."""
        self.running = True
        """Whether the command, or anything that it left behind, still runs."""
        self.reported = False
        """Whether the model knows how it ended."""
        self.process, self._output = process, output
        self._killed = False
        self._waiters: set[threading.Event] = set()
        self._reader = threading.Thread(target=self._read, name=f"job {id}", daemon=True)
        self._reader.start()

    @property
    def status(self) -> str:
        if self.running and self.code is None:
            ports = ", ".join(map(str, self.process.ports))
            return f"running, on port {ports}" if ports else "running"
        if self._killed:
            return "killed"
        return describe_exit(self.code or 0).lower() + (", but what it started still runs" if self.running else "")

    def report(self) -> str:
        """New output, and the status."""
        ended, status = self.code is not None, self.status
        self.reported = ended
        usage = "" if ended else f'. Use the job tool: job(id={self.id}, action="wait"|"read"|"write"|"kill", text?)'
        return with_footer(self._output.take(), f"Job {self.id}: {status}{usage}")

    def wait(self, call: Call, seconds: float, until: str = "", quiet: float | None = None) -> None:
        """Block until it ends, prints `until`, or has printed something and then nothing for `quiet` seconds."""
        clock, changed = call.turn.engine.clock, threading.Event()
        deadline = clock.now() + seconds
        outlived = self.reported and self.code is not None  # then the wait is for what it left behind
        self._waiters.add(changed)
        try:
            with self._output.shown(call.update):
                while self.running and (self.code is None or outlived) and (left := deadline - clock.now()) > 0:
                    unread = self._output.peek() if until or quiet else ""
                    if until and until in unread:
                        return
                    if not clock.wait(changed, min(left, quiet) if quiet and unread else left, call.cancel):
                        return
                    changed.clear()
        finally:
            self._waiters.discard(changed)

    def write(self, text: str, cancel: CancelToken) -> None:
        """Without a terminal, a final Ctrl-D closes the input all the same."""
        data = text.encode(errors="replace")
        try:
            if self.process.stdin is not None and not os.isatty(self.process.stdin) and data.endswith(b"\x04"):
                self.process.write(data[:-1], cancel, WRITE_TIMEOUT)
                self.process.close_input()
            else:
                self.process.write(data, cancel, WRITE_TIMEOUT)
        except TimeoutError:
            raise ToolError(f"Job {self.id} is not reading its input. It may have got part of the text.") from None
        except OSError:
            raise ToolError(f"Job {self.id} takes no input ({self.status}).") from None

    def kill(self) -> None:
        """Returns once it and its descendants are gone."""
        self._killed = self._killed or self.running
        self.process.stop()
        self._reader.join()

    def _read(self) -> None:
        with self.process as process:
            for data in process.output():
                self._take(data)
            if process.alive:
                self.code = process.code
                self._wake()
                for data in process.leftovers():
                    self._take(data)
            for data in process.output():
                self._take(data)
            self._output.end()
            code = process.code
        self.code, self.running = code, False
        self._wake()

    def _take(self, data: bytes) -> None:
        self._output.feed(data)
        self._wake()

    def _wake(self) -> None:
        for waiter in tuple(self._waiters):
            waiter.set()


def describe_exit(code: int) -> str:
    return f"Exit code {code}" if code >= 0 else f"Ended by signal {-code}"
