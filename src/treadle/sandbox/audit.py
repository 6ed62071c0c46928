"""Sees what a program's own Python code writes, such as its tools and hooks, which no sandbox confines."""

import os
import stat
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from traceback import walk_stack
from typing import Any

from treadle.base import inotify
from treadle.base.access import Claims

_CHANGES = {
    "open": (0,), "os.truncate": (0,), "os.chmod": (0,), "os.remove": (0,), "os.rmdir": (0,), "shutil.rmtree": (0,),
    "os.rename": (0, 1), "os.link": (1,), "os.symlink": (1,), "os.utime": (0,),
}  # fmt: skip
"""Each audit event that changes paths, and which of its arguments those are."""
_STARTS = frozenset(("subprocess.Popen", "os.system", "os.posix_spawn", "os.spawn", "os.fork", "os.forkpty"))
_EVENTS = _STARTS | _CHANGES.keys()
_HARMLESS = ("treadle.sandbox.", "treadle.checkpoints.git")
"""The processes that these start for themselves do not write to the workspace."""
_WRITES = inotify.CLOSE_WRITE | inotify.MOVED | inotify.MODIFY  # The last keeps the others from being merged.
_listener: ContextVar[Callable[[str], None] | None] = ContextVar("listener", default=None)


class Audit:
    """The record of what Python code changes in the workspace. It must be closed.

    An audit event comes before one write, so any further write that inotify reports is somebody else's.
    """

    def __init__(self, workspace: str) -> None:
        self._root, self._scanned_ns = os.path.join(workspace, ""), 0
        self._queue: inotify.Inotify | None = None
        self._folders: dict[int, str] = {}
        self._foreseen, self._written = Counter[str](), Counter[str]()

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Hear the block, and the tasks that inherit its context. Not other workers, or what C code does by itself."""
        _install()
        outer = _listener.get()
        _listener.set(self._foresee)
        try:
            yield
        finally:
            _listener.set(outer)  # not by a token, since a generator may be closed in another context

    def settle(self) -> Claims:
        """The claims, after a scan. Once the code has started a process, empty text stands for the whole workspace."""
        self._scanned_ns = time.time_ns()
        for watch, mask, name in self._queue.events() if self._queue else ():
            path = os.path.join(self._folders.get(watch, ""), os.fsdecode(name))
            if path in self._foreseen and not mask & inotify.MODIFY:
                self._written[path] += 1
        if "" in (foreseen := self._foreseen.copy()):
            return Claims({""})
        return Claims({*foreseen}, mixed={*self._written - foreseen})

    def reset(self) -> None:
        self._foreseen, self._written = Counter(), Counter()

    def close(self) -> None:
        if self._queue:
            self._queue.close()

    def _foresee(self, real: str) -> None:
        if real == "/":
            self._foreseen[""] += 1
        elif real.startswith(self._root):
            if (path := real.removeprefix(self._root)) not in self._foreseen:
                self._queue = self._queue or inotify.Inotify()
                self._folders[self._queue.add_watch(os.path.dirname(real), _WRITES)] = os.path.dirname(path)
                with suppress(OSError):  # someone was there first
                    if not stat.S_ISDIR((status := os.lstat(real)).st_mode):
                        self._written[path] += min(status.st_mtime_ns, status.st_ctime_ns) > self._scanned_ns
            self._foreseen[path] += 1


def note_unobserved() -> None:
    """Say that the block acts through a process whose writes nothing sees."""
    if listener := _listener.get():
        listener("/")


@cache
def _install() -> None:
    sys.addaudithook(_hear)


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _EVENTS or not (listener := _listener.get()):
        return
    if event in _STARTS:
        if not any(frame.f_globals.get("__name__", "").startswith(_HARMLESS) for frame, _ in walk_stack(None)):
            listener("/")
    elif event != "open" or arguments[2] & (os.O_ACCMODE | os.O_CREAT | os.O_TRUNC):
        for place in _CHANGES[event]:
            with suppress(TypeError, ValueError, OSError):  # It is a descriptor, or the call will fail.
                folder, name = os.path.split(path := os.fsdecode(arguments[place]).rstrip("/"))
                follows = event in ("open", "os.truncate", "os.chmod", "os.utime")
                listener(os.path.realpath(path) if follows else os.path.join(os.path.realpath(folder), name))
