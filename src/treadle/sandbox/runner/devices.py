"""The devices that the broker opens under Landlock, where the sandbox shares `/dev` with the user."""

import errno
import fcntl
import os
import sys

from . import family
from .broker import fail
from .pin import PathHandle

PLAIN = tuple(f"/dev/{name}" for name in ("null", "zero", "full", "random", "urandom"))
_MASTERS = ("/dev/ptmx", "/dev/pts/ptmx")
_NUMBER_OF_TERMINAL = 0x80045430  # TIOCGPTN


class Devices:
    def __init__(self) -> None:
        self._terminals: dict[str, PathHandle] = {}
        """Those that commands have made. All others are the user's."""

    def open(self, device: PathHandle, flags: int, caller: int) -> int:
        if device.real == "/dev/tty":
            device = self._controlling(caller)
        elif device.real not in (*PLAIN, *_MASTERS) and not self.is_own_terminal(device):
            raise fail(errno.EACCES)
        fd = os.open(device.handle, flags | os.O_NOCTTY)
        if device.real in _MASTERS:
            number = int.from_bytes(fcntl.ioctl(fd, _NUMBER_OF_TERMINAL, bytes(4)), sys.byteorder)
            terminal = PathHandle(f"/dev/pts/{number}")
            self._terminals[terminal.real] = terminal
        return fd

    def is_own_terminal(self, device: PathHandle) -> bool:
        """A closed terminal's number is used again, perhaps by the user, but its own inode then has no name."""
        return device.real in self._terminals and os.fstat(self._terminals[device.real].fd).st_nlink > 0

    def _controlling(self, caller: int) -> PathHandle:
        number = family.terminal_of(caller)
        for terminal in self._terminals.values():
            if os.fstat(terminal.fd).st_rdev == number:
                return terminal
        raise fail(errno.ENXIO)
