"""Enters the network namespace that is open as standard output, then runs its arguments."""

import fcntl
import os
import sys

from .libc import call

_NS_GET_USERNS = 0xB701


def enter() -> None:
    """Enter the namespace that is open as standard output, by way of the user namespace that owns it."""
    owner = fcntl.ioctl(1, _NS_GET_USERNS)
    if not os.path.samestat(os.fstat(owner), os.stat("/proc/self/ns/user")):
        call("setns", owner, 0)
    call("setns", 1, 0)


def main() -> None:
    enter()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.execv(sys.argv[1], sys.argv[1:])
