"""Refers git's changes to protected paths to Treadle, which makes those that are safe."""

import errno
import os
from _collections_abc import Callable

from .broker import PathHandle, PendingSyscall, SyscallResult, fail
from .paths import FileCalls
from .rules import Rules

_REFUSALS = (errno.EACCES, errno.EROFS, errno.EBUSY)
_Answer = tuple[str, list[int]]


class ReferringFileCalls(FileCalls):
    def __init__(self, rules: Rules, ask: Callable[..., _Answer], refused: dict[str, float]) -> None:
        super().__init__(rules)
        self._ask, self._refused = ask, refused
        self._writers: set[int] = set()
        """The processes that have made a file whose contents Treadle has yet to judge."""

    def open(self, pending: PendingSyscall, at: int, name: int, flags: int, mode: int, *_: int) -> SyscallResult:
        try:
            return super().open(pending, at, name, flags, mode)
        except OSError as error:
            if not flags & os.O_CREAT:
                raise
            (fd,) = self._refer(error, pending, "create", pending.path(name, at), mode)
        self._writers.add(pending.pid)
        return pending.hand_over(fd, flags)

    def mkdir(self, pending: PendingSyscall, at: int, name: int, mode: int, *_: int) -> None:
        try:
            super().mkdir(pending, at, name, mode)
        except OSError as error:
            self._refer(error, pending, "mkdir", pending.path(name, at))

    def symlink(self, pending: PendingSyscall, target: int, at: int, name: int, *_: int) -> None:
        try:
            super().symlink(pending, target, at, name)
        except OSError as error:
            self._refer(error, pending, "symlink", pending.path(name, at), pending.text(target))

    def unlink(self, pending: PendingSyscall, at: int, name: int, flags: int, *_: int) -> None:
        try:
            super().unlink(pending, at, name, flags)
        except OSError as error:
            self._refer(error, pending, "rmdir" if flags else "unlink", pending.path(name, at))

    def rename(self, pending: PendingSyscall, at: int, old: int, to: int, new: int, flags: int, *_: int) -> None:
        if pending.pid in self._writers:  # Git ends a checkout by renaming the index, so its files are whole.
            self._writers.remove(pending.pid)
            self._ask(pending, "git", "written", "")
        try:
            super().rename(pending, at, old, to, new, flags)
        except OSError as error:
            with open(f"/proc/{pending.pid}/cmdline", "rb") as words:
                # Husky sets that even if it is set, and would go on to rewrite the hooks and fail halfway.
                if pending.text(old) != f"{pending.text(new)}.lock" or b"config\0core.hooksPath" in words.read():
                    raise
            self._refer(error, pending, "commit", pending.path(new, to))

    def _refer(self, error: OSError, pending: PendingSyscall, verb: str, path: str, *more: object) -> list[int]:
        is_there = verb == "create" and error.errno == errno.EEXIST  # It may be a file that Treadle has kept.
        if not (error.errno in _REFUSALS or is_there) or not pending.runs("git"):
            raise error
        answer, fds = self._ask(pending, "git", verb, path := PathHandle.entry(path).real, *more)
        if answer:
            raise error if int(answer) == errno.EACCES else fail(int(answer))
        self._refused.pop(path, None)
        return fds
