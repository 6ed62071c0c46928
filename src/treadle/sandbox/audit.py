"""Sees what a program's own Python code writes, such as its tools and hooks, which no sandbox confines."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from traceback import walk_stack
from typing import Any

_CHANGES = {
    "open": (0,), "os.truncate": (0,), "os.chmod": (0,), "os.remove": (0,), "os.rmdir": (0,), "shutil.rmtree": (0,),
    "os.rename": (0, 1), "os.link": (1,), "os.symlink": (1,),
}  # fmt: skip
"""Each audit event that changes paths, and which of its arguments those are."""
_STARTS = frozenset(("subprocess.Popen", "os.system", "os.posix_spawn", "os.spawn", "os.fork", "os.forkpty"))
_EVENTS = _STARTS | _CHANGES.keys()
_HARMLESS = ("treadle.sandbox.", "treadle.checkpoints.git")
"""The processes that these start for themselves do not write to the workspace."""
_listener: ContextVar[Callable[[str], None] | None] = ContextVar("listener", default=None)


@contextmanager
def auditing(listener: Callable[[str], None]) -> Iterator[None]:
    """Tell `listener` each real path that the block is about to change, or `/` once it starts a process.

    That covers the tasks that inherit its context. It does not cover other workers, or what C code does by itself.
    """
    _install()
    outer = _listener.get()
    _listener.set(listener)
    try:
        yield
    finally:
        _listener.set(outer)  # not by a token, since a generator may be closed in another context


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
                follows = event in ("open", "os.truncate", "os.chmod")
                listener(os.path.realpath(path) if follows else os.path.join(os.path.realpath(folder), name))
