"""Sees each system call that changes a path before it takes effect, so that undo knows whose change it is.

It also refuses to make a protected path that no mount covers, such as a missing `.mcp.json`. A command that swaps a
path while its call waits escapes both, so what could run outside the sandbox unasked is left to the broker.
"""

import _thread
import errno
import os
import stat
import sys
import time
from _collections_abc import Callable, Mapping

from . import broker
from .broker import CHANGES, CONTINUE, CWD, NO_FOLLOW, PathHandle, PendingSyscall, SyscallHandler, SyscallResult, fail
from .claims import ATTRIB, CLOSE_WRITE, CREATE, DELETE, MODIFY, MOVED_FROM, MOVED_TO, Change, Claims
from .libc import exists
from .rules import GUARDED, WRITE, Rules, ancestors
from .seccomp import ALLOW, ASK, EQUALS, FilterAction
from .tracing import same_command

_NO_REPLACE, _EXCHANGE = 1, 2
_MAX_ASKS, _MAX_REFUSED = 4, 1000
Decoder = Callable[..., list[Change]]


class _Protected(Exception):
    """A system call would make this `Change` to a protected path. With none, it is refused whoever makes it."""


class Observer:
    """Turns system calls into claims. One that is bound to fail must make none, or it would hide another's change."""

    def __init__(self, rules: Rules) -> None:
        self.claims = Claims()
        self._rules, self._protected = rules, {*rules.protected(), *rules.having(GUARDED)}
        self._above_git = {above for path in self._protected if path.endswith("/.git") for above in ancestors(path)}
        self._last_writable: str | None = None
        self._one_at_a_time = _thread.allocate_lock()
        self._decoders: dict[str, Decoder] = {
            "openat": self._open,
            "openat2": self._open_with_struct,
            "truncate": lambda c, path, *_: self._alter(c, CWD, path, 0, MODIFY),
            "mkdirat": self._make,
            "mknodat": self._make,
            "symlinkat": lambda c, _, at, path, *__: self._make(c, at, path),
            "linkat": lambda c, _, __, at, path, *___: self._make(c, at, path),
            "unlinkat": lambda c, at, path, *_: self._alter(c, at, path, NO_FOLLOW, DELETE),
            "renameat2": self._rename,
            "fchmodat2": lambda c, at, path, _, flags, *__: self._alter(c, at, path, flags, ATTRIB),
            # Times are not restored, but setting one looks like a write.
            "utimensat": lambda c, at, path, _, flags, *__: self._alter(c, at, path, flags, ATTRIB | MODIFY),
        }

    def filter_actions(self) -> dict[str, FilterAction]:
        return broker.asking(self._decoders) | broker.asking_opens(CHANGES) | {"utimensat": (2, EQUALS, 0, ALLOW, ASK)}

    def around(self, handlers: Mapping[str, SyscallHandler]) -> dict[str, SyscallHandler]:
        """The handlers that observe a call, and then pass it to its own handler or else to the kernel."""
        return {name: self._handler(decode, handlers.get(name)) for name, decode in self._decoders.items()}

    def _handler(self, decode: Decoder, inner: SyscallHandler | None) -> SyscallHandler:
        def handle(pending: PendingSyscall, *arguments: int, asked: int = 0) -> SyscallResult:
            try:
                changes = decode(pending, *arguments)
            except _Protected as protected:
                if not (inner and protected.args):
                    raise fail(errno.EACCES) from None
                # Treadle may make a checkout's change for it.
                checks_out = "/.git/" not in protected.args[0][0] and pending.runs("git")
                changes = [*protected.args] if checks_out else []
            except OSError as error:  # The call will fail too, unless only the path's full name is too long.
                self.claims.complete &= error.errno != errno.ENAMETOOLONG
                changes = []

            def once_saved() -> SyscallResult:
                self.claims.ask(unsaved)
                return handle(pending, *arguments, asked=asked + 1)  # Someone may have changed the file meanwhile.

            if changes and (unsaved := self.claims.take(changes, insist=asked == _MAX_ASKS)):
                return once_saved
            if not inner:
                return CONTINUE
            with self._one_at_a_time:
                return inner(pending, *arguments)

        return handle

    def _open_with_struct(self, pending: PendingSyscall, at: int, name: int, how: int, *_: int) -> list[Change]:
        return self._open(pending, at, name, int.from_bytes(pending.read(how, 8), sys.byteorder))

    def _open(self, pending: PendingSyscall, at: int, name: int, flags: int, *_: int) -> list[Change]:
        if not flags & CHANGES or flags & os.O_PATH:
            return []
        path, status = self._resolve(pending, at, name, follow=not flags & (os.O_NOFOLLOW | os.O_EXCL))
        writes = flags & os.O_ACCMODE
        if not status and flags & os.O_CREAT:
            return self._allowed(path, None, CLOSE_WRITE if writes else CREATE)
        self._note_if_refused(path)
        is_memory = status and path.startswith("/proc/") and path.endswith("/mem")
        if is_memory and not same_command(pending.pid, int(path.split("/")[2])):
            raise _Protected
        if not (status and stat.S_ISREG(status.st_mode)) or (flags & os.O_CREAT and flags & os.O_EXCL):
            return []
        if not (writes or flags & os.O_TRUNC) or not os.access(path, os.W_OK, effective_ids=True):
            return []
        return self._allowed(path, status, CLOSE_WRITE if writes else MODIFY)

    def _make(self, pending: PendingSyscall, at: int, name: int, *_: int) -> list[Change]:
        if exists(pending.path(name, at)):  # half of all the calls of an install, which makes sure of each folder
            return []
        path, status = self._resolve(pending, at, name, follow=False)
        return [] if status else self._allowed(path, None, CREATE)

    def _alter(self, pending: PendingSyscall, at: int, name: int, flags: int, event: int) -> list[Change]:
        path, status = self._resolve(pending, at, name, follow=not flags & NO_FOLLOW)
        self._note_if_refused(path)
        return self._allowed(path, status, event) if status else []

    def _rename(
        self, pending: PendingSyscall, at: int, old: int, to: int, new: int, flags: int, *_: int
    ) -> list[Change]:
        source, moved = self._resolve(pending, at, old, follow=False)
        target, replaced = self._resolve(pending, to, new, follow=False)
        self._note_if_refused(source, target)
        if not moved or (replaced and flags & _NO_REPLACE) or _crosses_mounts(source, target):
            return []
        changes = self._move(source, moved, target, replaced)
        return changes + self._move(target, replaced, source, moved) if replaced and flags & _EXCHANGE else changes

    def _move(self, source: str, moved: os.stat_result, target: str, replaced: os.stat_result | None) -> list[Change]:
        """A folder's move is one of every path in it."""
        # It would take the place of a repository, or take Claude Code's settings away or bring some.
        if target in self._above_git or {f"{source}/settings.json", f"{target}/settings.json"} & self._protected:
            raise _Protected((target, replaced, MOVED_TO))
        changes = self._allowed(source, moved, MOVED_FROM) + self._allowed(target, replaced, MOVED_TO)
        folders = [(source, target)] if changes and stat.S_ISDIR(moved.st_mode) else []
        for here, there in folders:
            if self.claims.foresee_move(here, there):
                for name in os.listdir(here):
                    status = os.lstat(f"{here}/{name}")
                    changes += (f"{here}/{name}", status, 0), (f"{there}/{name}", None, 0)
                    if stat.S_ISDIR(status.st_mode):
                        folders.append((f"{here}/{name}", f"{there}/{name}"))
        return changes

    def _allowed(self, path: str, status: os.stat_result | None, event: int) -> list[Change]:
        if self._is_writable(path):
            return [(path, status, event)] if path.startswith(self.claims.root) else []
        self._note_if_refused(path)
        if self._rules.governing(path) in self._protected:
            raise _Protected((path, status, event))
        return []

    def _is_writable(self, path: str) -> bool:
        """`Rules.writable`, at once in or just below the last writable folder, where a build's next file mostly is."""
        folder, modes = path.rpartition("/")[0], self._rules.modes
        if folder != self._last_writable:
            is_below = folder.rpartition("/")[0] == self._last_writable and folder not in modes
            if not (is_below or self._rules.mode(folder) == WRITE):
                return self._rules.writable(path)
            self._last_writable = folder
        return path not in modes or self._rules.writable(path)

    def _note_if_refused(self, *paths: str) -> None:
        refused = self.claims.refused
        for path in paths:
            if not path.startswith(("/dev/", "/proc/")) and not self._is_writable(path):
                refused.pop(path, None)
                refused[path] = time.monotonic()
                if len(refused) > _MAX_REFUSED:
                    del refused[next(iter(refused))]

    def _resolve(self, pending: PendingSyscall, at: int, name: int, follow: bool) -> tuple[str, os.stat_result | None]:
        """The real path that the caller means, and its status. This runs for every file that a build makes."""
        path = (pending.text(name) if name else "").rstrip("/")
        if not path.startswith("/"):
            base = os.readlink(pending.descriptor(at))
            path = f"{base}/{path.removeprefix('./')}" if path else base
        for _ in range(broker.MAX_LINKS):
            if path.rpartition("/")[0] not in self.claims.folders or path.endswith("."):
                try:
                    path = PathHandle.entry(pending.locate(path)).real
                except OSError:  # Its folder may be one that is hidden.
                    self._note_if_refused(os.path.normpath(path))
                    raise
            if not exists(path):
                return path, None
            if not (stat.S_ISLNK((status := os.lstat(path)).st_mode) and follow):
                return path, status
            path = os.path.join(os.path.dirname(path), os.readlink(path))
        raise OSError(errno.ELOOP, "")


def _crosses_mounts(*paths: str) -> bool:
    folders = set(map(os.path.dirname, paths))
    return len(folders) > 1 and len({PathHandle(folder).mount for folder in folders}) > 1
