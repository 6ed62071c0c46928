"""Finds and stops every descendant of this process."""

import _signal as signal  # type: ignore[import-not-found]
import os
import sys

from .libc import PR_SET_CHILD_SUBREAPER, children_on_macos, prctl

PARENT, GROUP, TERMINAL = 1, 2, 4


def adopt_orphans() -> None:
    """Become the parent of any descendant that loses its own, so that `setsid` and a double fork hide nothing."""
    if sys.platform == "linux":
        prctl(PR_SET_CHILD_SUBREAPER, 1)


def watch_children() -> int:
    """A descriptor that can be read whenever a child has ended or stopped.

    The signal must interrupt nothing. Any call that waits for the broker could otherwise fail, and Python does not
    try a call such as `kill` or `listdir` again.
    """
    changes, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.siginterrupt(signal.SIGCHLD, False)
    return changes


def lineage(pid: int) -> list[int]:
    """`pid` and its ancestors, as far as this process's child. Empty if it does not descend from this process."""
    found = []
    while pid > 1 and pid != os.getpid():
        found.append(pid)
        pid = stat_field(pid, PARENT)
    return found if pid == os.getpid() else []


def descendants(of: int = 0, spare: int = 0) -> list[int]:
    """The processes below `of`, or else below this one, parents first. `spare` and those below it are left out."""
    found, table = [of or os.getpid()], dict[int, list[int]]()
    for pid in map(int, filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" else ())):
        table.setdefault(stat_field(pid, PARENT), []).append(pid)
    for pid in found:
        children = table.pop(pid, []) if sys.platform == "linux" else children_on_macos(pid)
        found += (child for child in children if child != spare)
    return found[1:]


def signal_all(pids: list[int], number: int) -> None:
    for pid in pids:
        try:
            os.kill(pid, number)
        except OSError:
            continue


def stat_field(pid: int, field: int) -> int:
    """A process's `PARENT`, `GROUP` or `TERMINAL` (a device number), or 0 if it is gone."""
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as stat:
            return int(stat.read(512).rpartition(b")")[2].split()[field])
    except (OSError, IndexError):
        return 0
