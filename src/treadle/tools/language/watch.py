"""Finds the files that changed behind a server's back. Most servers leave that to their client."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from treadle.tools.language.protocol import FileChange, uri_of
from treadle.workspace.finder import walk_files

CREATED, CHANGED, DELETED = 1, 2, 3


class Watch:
    """Of the files that are `wanted`, it sees those that git does not ignore."""

    def __init__(self, root: Path, wanted: Callable[[str], bool]) -> None:
        self.stale = False
        """Set when something may have changed files, since a look walks the whole workspace."""
        self._root, self._wanted = root, wanted
        self._known = self._versions()

    def changes(self) -> list[FileChange]:
        """Since it was last asked."""
        if not self.stale:
            return []
        self.stale = False
        old, new = self._known, self._versions()
        self._known = new
        return [
            FileChange(uri_of(path), CREATED if path not in old else CHANGED if path in new else DELETED)
            for path in old.keys() | new.keys()
            if old.get(path) != new.get(path)
        ]

    def _versions(self) -> dict[str, tuple[int, int, int]]:
        versions = {}
        for path in filter(self._wanted, walk_files(str(self._root))):
            with suppress(OSError):
                status = os.stat(path)
                versions[path] = status.st_ino, status.st_size, status.st_ctime_ns
        return versions
