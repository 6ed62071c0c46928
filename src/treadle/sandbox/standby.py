"""Starts the next command's shell while the last one runs: starting bash is most of what a quick command costs."""

import os
import socket
import threading
from collections.abc import Mapping
from contextlib import suppress

from treadle.kernel.errors import ToolError
from treadle.sandbox.link import Runner
from treadle.sandbox.process import Command, Process, shell

LONGEST_LINE = 4096
"""Bash reads its line a byte at a time, so a longer one is quicker as an argument."""
# Without the closing NUL, as when Treadle has died, nothing runs.
_AWAIT_LINE = (
    'IFS= read -rd "" -u3 BASH_EXECUTION_STRING || exit; exec 3<&-; SECONDS=0; eval -- "$BASH_EXECUTION_STRING"'
)


class WaitingShell(Process):
    """A shell that has started, and has not been told its line."""

    def __init__(self, runner: Runner, cwd: str, env: Mapping[str, str]) -> None:
        super().__init__(runner, runner.borrow())
        self.place = _place(runner, cwd, env)
        # A socket, since a command could open another's pipe through /proc.
        self._orders, theirs = socket.socketpair()
        self.at_close.callback(self._orders.close)
        self.request([shell(), "-c", _AWAIT_LINE], cwd, env, extra=[theirs.detach()])

    def discard(self) -> None:
        self.abandon()
        self._release()

    def run(self, line: str) -> None:
        self.command = line
        with suppress(OSError), self._orders:  # if it has just been killed, its exit code says so
            self._orders.sendall(os.fsencode(line) + b"\0")


class Standby:
    """Keeps at most one shell waiting. It is used only for a command that would have got the very same shell."""

    def __init__(self) -> None:
        self._waiting: WaitingShell | None = None
        self._closed = False
        self._lock = threading.Lock()

    @staticmethod
    def suits(command: Command) -> bool:
        return isinstance(command, str) and len(command) <= LONGEST_LINE and "\0" not in command and "bash" in shell()

    def take(self, runner: Runner, cwd: str, env: Mapping[str, str]) -> WaitingShell:
        """The waiting shell if it fits, and otherwise a new one."""
        if waiting := self._swap(None):
            with suppress(OSError, ToolError):
                waiting.confirm()
                if waiting.place == _place(runner, cwd, env) and waiting.alive:
                    return waiting
                waiting.discard()
        fresh = WaitingShell(runner, cwd, env)
        fresh.confirm()
        return fresh

    def prepare(self, runner: Runner, cwd: str, env: Mapping[str, str]) -> None:
        with suppress(OSError, ToolError):  # the next command meets the same failure, and reports it
            if spare := self._swap(WaitingShell(runner, cwd, env)):
                spare.discard()

    def close(self) -> None:
        if waiting := self._swap(None, closing=True):
            waiting.discard()

    def _swap(self, new: WaitingShell | None, *, closing: bool = False) -> WaitingShell | None:
        """Returns the shell that is left over."""
        with self._lock:
            if self._closed:
                return new
            old, self._waiting, self._closed = self._waiting, new, closing
            return old


def _place(runner: Runner, cwd: str, env: Mapping[str, str]) -> object:
    """The inode tells a folder from one that has since taken its name."""
    try:
        return runner, cwd, os.stat(cwd).st_ino, env
    except OSError:
        return object()
