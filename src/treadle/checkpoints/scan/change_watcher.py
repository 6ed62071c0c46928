"""Saves a look what work it can: a watcher says what was touched, and a scout shares the first walk."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from treadle.checkpoints.storage.stamps import DirListing
from treadle.checkpoints.store import Store

if TYPE_CHECKING:
    from treadle.checkpoints.scan.inotify import Watcher
    from treadle.checkpoints.scan.scout import Scout

WORTH_WATCHING = 128
"""Until walks have passed this many files, they cost less than setting up a watcher and closing it."""
WORTH_SCOUTING = 3_000


class ChangeWatcher:
    """With neither of them, every look is a walk that reads each folder itself."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._watcher: Watcher | None = None
        self._scout: Scout | None = None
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
            self._watcher.adopt(folder, self._watcher.add(descriptor))

    def scouted(self, folder: str) -> DirListing | None:
        """What the scout saw in a folder, which is then watched already."""
        return self._scout.sight(folder) if self._scout else None

    @contextmanager
    def walking(self, walked: int) -> Iterator[None]:
        """Around a walk of the whole workspace. Earlier ones have passed `walked` files."""
        if not self._tried_watching and (walked > WORTH_WATCHING if walked else self._looks_large()):
            from treadle.checkpoints.scan.inotify import Watcher

            self._tried_watching, self._watcher = True, Watcher.start(self._store.workspace)
        try:
            if not walked:
                self._send_scout()
            yield
        finally:
            scout, self._scout = self._scout, None
            if scout:
                scout.close()
        self._in_step = True
        if self._watcher and self._watcher.ran_out:  # it is of no use now, and the user's editor needs watches too
            self.close()

    def close(self) -> None:
        watcher, self._watcher = self._watcher, None
        if watcher:
            watcher.close()

    def _send_scout(self) -> None:
        store = self._store
        if self._watcher and not store.coverage.on_demand and store.index.files > WORTH_SCOUTING:
            from treadle.checkpoints.scan.scout import Scout

            self._scout = Scout.start(store.workspace, self._watcher)
            if not store.picture.covers(""):
                store.index.blobs  # noqa: B018 - read while the scout gets ahead

    def _looks_large(self) -> bool:
        seen = 0
        for _, folders, files in os.walk(self._store.workspace):
            folders[:] = [name for name in folders if name != ".git"]
            if (seen := seen + len(folders) + len(files)) > WORTH_WATCHING:
                return True
        return False
