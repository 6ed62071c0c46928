"""Learns from inotify which paths were touched, so that a scan need not walk the workspace."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from treadle.base import inotify
from treadle.checkpoints.nofollow import joined

MAX_UNWATCHED_PATHS = 128
"""How many paths walks may pass before they cost more than setting up inotify and closing it."""
# A write through `mmap` raises no event, but the end of the mapping raises CLOSE_WRITE.
_CHANGES = inotify.MODIFY | inotify.ATTRIB | inotify.CLOSE_WRITE | inotify.MOVED | inotify.CREATE | inotify.DELETE
_WANTED = _CHANGES | inotify.MOVE_SELF
_REMOTE = (0x6969, 0xFF534D42, 0xFE534D42, 0x01021997, 0x65735546, 0x00C36400)
"""How `statfs` names NFS, two kinds of SMB, 9P (Windows' drives in WSL), FUSE and Ceph."""


class ChangeWatcher:
    """Watches the folders that scans read. An event is queued before the call that caused it returns."""

    def __init__(self, workspace: Path) -> None:
        self.misses_other_machines = False
        """Whether another machine can change the watched files, which raises no event."""
        self._workspace = workspace
        self._queue: inotify.Inotify | None = None
        self._folders: dict[int, str] = {}
        self._in_step = False
        """Whether the queue has every change since the last scan that was kept."""

    def touched(self) -> set[str] | None:
        """The paths that were touched since the last scan, or None if it takes a walk to know."""
        if not self._queue or self._queue.fd is None:
            return None
        paths = set()
        for watch, mask, name in self._queue.events():
            folder = self._folders.get(watch)
            # Once the workspace itself has moved, the watches are on other folders than the ones at its path.
            if mask & inotify.OVERFLOW or (mask & inotify.MOVE_SELF and folder == ""):
                self._in_step = False
            elif mask & inotify.IGNORED:
                self._folders.pop(watch, None)
            elif name and folder is not None:
                paths.add(joined(folder, os.fsdecode(name)))
        return paths if self._in_step else None

    def lose_track(self) -> None:
        """Make the next scan a walk, since what the last one found was not kept."""
        self._in_step = False

    def watch(self, folder: str, descriptor: int) -> None:
        """Watch a folder. Call it before reading the folder, so that no change falls between."""
        if not self._queue:
            return
        if (watch := self._queue.add_watch(f"/proc/self/fd/{descriptor}", _WANTED)) >= 0:
            self._folders[watch] = folder
        else:  # the user has run out of watches: an incomplete set is useless, and their editor needs them too
            self.close()

    @contextmanager
    def walking(self, walked: int) -> Iterator[None]:
        """Surround a walk of the whole workspace. Earlier ones have passed `walked` paths."""
        if not self._queue and (walked > MAX_UNWATCHED_PATHS if walked else _is_large(self._workspace)):
            self._queue = inotify.Inotify()
            self.misses_other_machines = self._queue.fd is not None and _is_remote(self._workspace)
        yield
        self._in_step = True

    def close(self) -> None:
        if self._queue:
            self._queue.close()


def _is_large(workspace: Path) -> bool:
    seen = 0
    for _, folders, files in os.walk(workspace):
        folders[:] = [name for name in folders if name != ".git"]
        if (seen := seen + len(folders) + len(files)) > MAX_UNWATCHED_PATHS:
            return True
    return False


def _is_remote(folder: Path) -> bool:
    status = (ctypes.c_ulong * 32)()  # larger than a `struct statfs`, whose first word is the kind
    ctypes.CDLL(None).statfs(os.fsencode(folder), status)
    return status[0] in _REMOTE
