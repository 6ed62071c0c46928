"""Learns from inotify which paths were touched, so that a scan need not walk the workspace."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from treadle.base import inotify
from treadle.checkpoints.nofollow import joined

# A write through `mmap` raises no event, but the end of the mapping raises CLOSE_WRITE.
_CHANGES = inotify.MODIFY | inotify.ATTRIB | inotify.CLOSE_WRITE | inotify.MOVED | inotify.CREATE | inotify.DELETE
_WANTED = _CHANGES | inotify.MOVE_SELF
_REMOTE = (0x6969, 0xFF534D42, 0xFE534D42, 0x01021997, 0x65735546, 0x00C36400)
"""How `statfs` names NFS, two kinds of SMB, 9P (Windows' drives in WSL), FUSE and Ceph."""

WORTH_WATCHING = 128
"""Until walks have passed this many files, they cost less than setting up a watcher and closing it."""


class Watcher:
    """The kernel queues an event before the call that caused it returns, so none is ever still on its way."""

    def __init__(self, queue: inotify.Inotify, *, remote: bool = False) -> None:
        self.queue = queue
        self.remote = remote
        """Whether another machine can change the files, which raises no event."""
        self.ran_out = False
        """Whether a folder went unwatched, since the user may have only so many watches."""
        self._folders: dict[int, str] = {}

    @classmethod
    def start(cls, workspace: Path) -> Self | None:
        """None where there is no inotify, or the user has no instance left."""
        queue = inotify.Inotify()
        return None if queue.fd is None else cls(queue, remote=_is_remote(workspace))

    def add(self, folder: str, descriptor: int) -> None:
        watch = self.queue.add_watch(f"/proc/self/fd/{descriptor}", _WANTED)
        if watch < 0:
            self.ran_out = True
        else:
            self._folders[watch] = folder

    def touched(self) -> set[str] | None:
        """The paths since the last time, or None if some may be missing."""
        paths, sound = set(), not self.ran_out
        for watch, mask, name in self.queue.events():
            folder = self._folders.get(watch)
            # Once the workspace itself has moved, the watches are on other folders than the ones at its path.
            if mask & inotify.OVERFLOW or (mask & inotify.MOVE_SELF and folder == ""):
                sound = False
            elif mask & inotify.IGNORED:
                self._folders.pop(watch, None)
            elif name and folder is not None:
                paths.add(joined(folder, os.fsdecode(name)))
        return paths if sound else None

    def close(self) -> None:
        self.queue.close()


def _is_remote(folder: Path) -> bool:
    status = (ctypes.c_ulong * 32)()  # larger than a `struct statfs`, whose first word is the kind
    ctypes.CDLL(None).statfs(os.fsencode(folder), status)
    return status[0] in _REMOTE


class ChangeWatcher:
    """With neither of them, every look is a walk that reads each folder itself."""

    def __init__(self, workspace: Path) -> None:
        self._workspace = workspace
        self._watcher: Watcher | None = None
        self._tried_watching = False
        self._in_step = False
        """Whether the watcher has been told of every change since the last look that was kept."""

    @property
    def misses_other_machines(self) -> bool:
        return bool(self._watcher and self._watcher.remote)

    def touched(self) -> set[str] | None:
        """The paths since the last look, or None if it takes a walk to know."""
        paths = self._watcher.touched() if self._watcher else None
        return paths if self._in_step else None

    def lose_track(self) -> None:
        """What the last look found was not kept."""
        self._in_step = False

    def watch(self, folder: str, descriptor: int) -> None:
        """Call it before reading the folder, so that no change falls between."""
        if self._watcher:
            self._watcher.add(folder, descriptor)

    @contextmanager
    def walking(self, walked: int) -> Iterator[None]:
        """Around a walk of the whole workspace. Earlier ones have passed `walked` files."""
        if not self._tried_watching and (walked > WORTH_WATCHING if walked else self._looks_large()):
            self._tried_watching, self._watcher = True, Watcher.start(self._workspace)
        yield
        self._in_step = True
        if self._watcher and self._watcher.ran_out:  # it is of no use now, and the user's editor needs watches too
            self.close()

    def close(self) -> None:
        watcher, self._watcher = self._watcher, None
        if watcher:
            watcher.close()

    def _looks_large(self) -> bool:
        seen = 0
        for _, folders, files in os.walk(self._workspace):
            folders[:] = [name for name in folders if name != ".git"]
            if (seen := seen + len(folders) + len(files)) > WORTH_WATCHING:
                return True
        return False
