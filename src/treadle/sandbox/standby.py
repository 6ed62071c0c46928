"""Starts the next command's shell while the last one runs: starting bash is most of what a quick command costs."""

import os
import re
import socket
import threading
from collections.abc import Mapping
from contextlib import suppress

from treadle.kernel.errors import ToolError
from treadle.sandbox.process import Command, Process, shell
from treadle.sandbox.runner_client import Runner

LONGEST_LINE = 4096
"""Bash reads its line a byte at a time, so a longer one is quicker as an argument."""
# The line becomes an alias, which bash parses as it would the argument of `-c`. With `eval` it would fork the last
# program, so that a signal became an exit code, and its messages and traces would differ.
# The space after it keeps bash inside the alias at the last word, so that a syntax error there quotes the whole line.
_AWAIT_LINE = (
    'IFS= read -rd "" -u3 BASH_EXECUTION_STRING || exit; '  # If Treadle has died there is no NUL, and nothing runs.
    'exec 3<&-; SECONDS=0; shopt -s expand_aliases; alias line_as_alias="$BASH_EXECUTION_STRING "; '
    '{ : "$0"; } 2>&$((LINENO = 0, 2))\n'  # Resets `$_`, and `$LINENO`, which only a redirection can set for good.
    "line_as_alias"
)
_NOTICES_THE_ALIAS = re.compile(r"alias|shopt|BASH|source|(^|[;&|({]|then|else|do) *\. |<<|=\(|[\\(<>]&? *$")
"""Lines that could see it or run more lines, and those whose end bash reads differently in an alias.

Also those that assign an array: in an alias, a syntax error there crashes bash 5.2.
"""
_ACT_AT_START = frozenset(("BASH_ENV", "BASHOPTS", "SHELLOPTS", "POSIXLY_CORRECT", "TMOUT"))


class WaitingShell(Process):
    """A shell that has started, and has not been told its line."""

    def __init__(self, runner: Runner, cwd: str, env: Mapping[str, str]) -> None:
        super().__init__(runner, runner.borrow(spare=True))
        self._place = _place(runner, cwd, env)
        # A socket, since a command could open another's pipe through /proc.
        self._orders, theirs = socket.socketpair()
        self.at_close.callback(self._orders.close)
        self.request([shell(), "-c", _AWAIT_LINE], cwd, env, extra=[theirs.detach()])

    def claim(self, runner: Runner, cwd: str, env: Mapping[str, str]) -> bool:
        """Whether it is the very shell that a command would get now. If not, it is discarded."""
        try:
            self.confirm()
        except (OSError, ToolError):
            return False
        if self._place == _place(runner, cwd, env) and runner.claim(self._line) and self.alive:
            return True
        self.discard()
        return False

    def discard(self) -> None:
        self.abandon()
        self._release()

    def run(self, line: str) -> None:
        self.command = line
        with suppress(OSError), self._orders:  # if it has just been killed, its exit code says so
            self._orders.sendall(os.fsencode(line) + b"\0")


class Standby:
    """Keeps at most one shell waiting."""

    def __init__(self) -> None:
        self._waiting: WaitingShell | None = None
        self._closed = False
        self._lock = threading.Lock()

    def take(self, runner: Runner, cwd: str, env: Mapping[str, str]) -> WaitingShell | None:
        waiting = self._swap(None)
        return waiting if waiting and waiting.claim(runner, cwd, env) else None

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


def suits(command: Command, env: Mapping[str, str]) -> bool:
    """Whether a shell that starts early would run `command` as a new one does."""
    return (
        isinstance(command, str)
        and len(command) <= LONGEST_LINE
        and command.isascii()
        and command.isprintable()
        and not _NOTICES_THE_ALIAS.search(command)
        and _ACT_AT_START.isdisjoint(env)
        and "bash" in shell()
    )


def _place(runner: Runner, cwd: str, env: Mapping[str, str]) -> object:
    """The device and inode tell a folder from one that has since taken its name, or been mounted over it."""
    try:
        folder = os.stat(cwd)
    except OSError:
        return object()
    return runner, cwd, folder.st_dev, folder.st_ino, env
