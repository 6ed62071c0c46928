"""Finds the repositories and `.env` files below a writable folder, and keeps that knowledge fresh cheaply."""

import os
import time
from collections.abc import Iterable
from typing import NamedTuple

from treadle.base.secrets import is_dotenv
from treadle.sandbox.dotenv import HiddenDotenvs
from treadle.sandbox.repositories import matches_blob, staged_blobs
from treadle.sandbox.runner.rules import ancestors, within

MAX_FOLDERS = 20_000
"""How many folders are searched. The search goes breadth first, so it is the deepest that are left out."""
_INSTALLED = frozenset(("node_modules", ".venv", "site-packages", "__pycache__", ".tox", ".cache"))
"""Folders that tools fill and delete whole, which a protected path inside would prevent."""
_CLOCK_TICK_NS = 20_000_000


class _Listing(NamedTuple):
    changed: int
    folders: tuple[str, ...]
    protected: tuple[str, ...]


class ProtectedPathScan:
    """The repositories and untracked `.env` files below `root`, as of the last `refresh`."""

    def __init__(self, root: str, skip: Iterable[str], hidden: HiddenDotenvs) -> None:
        self.root = root
        self.repositories: tuple[str, ...] = ()
        """Each `.git`, whether folder or file."""
        self.dotenvs: tuple[str, ...] = ()
        """The `.env` files that git did not track when they were found."""
        self.stale = True
        self._skip = frozenset(skip)
        self._hidden = hidden
        self._listings: dict[str, _Listing] = {}
        self._found: dict[str, int] = {}

    def refresh(self, near: str) -> None:
        """Scan everything if `stale`. Otherwise scan the top folder and `near`, and check what was found before."""
        if any(not os.path.lexists(path) for path in self._found):
            # It may have been moved to where the search does not usually go.
            self._listings.clear()
            found = self._walk(moved=frozenset(self._found.values()))
        elif self.stale:
            found = self._walk()
        else:
            folders = {self.root, near} if within(near, self.root) else {self.root}
            found = {path for folder in folders for path in self._list(folder).protected}
        self.stale = False
        if (present := {path for path in found | self._found.keys() if os.path.lexists(path)}) != self._found.keys():
            self._found = {path: _inode(path) for path in present}
            self.repositories = tuple(sorted(path for path in present if path.endswith("/.git")))
            candidates = present.difference(self.repositories)
            tracked = self._tracked(candidates.difference(self.dotenvs))
            self._hidden.discard(tracked)
            self.dotenvs = tuple(sorted(candidates - tracked))

    def _walk(self, moved: frozenset[int] = frozenset()) -> set[str]:
        found, queue, installed = set[str](), [self.root], list[str]()
        for folder in queue:
            listing = self._list(folder)
            found.update(listing.protected)
            for path in listing.folders[: max(0, MAX_FOLDERS - len(queue))]:
                group = installed if path.rpartition("/")[2] in _INSTALLED else queue
                group.append(path)
        if missing := moved - {_inode(path) for path in found}:
            for folder in installed:
                listing = self._list(folder)
                found.update(path for path in listing.protected if _inode(path) in missing)
                installed += listing.folders[: max(0, MAX_FOLDERS - len(installed))]
        return found

    def _list(self, folder: str) -> _Listing:
        """The subfolders and protected paths in `folder`, which is read again only if its entries have changed."""
        folders, protected = [], []
        try:
            changed = os.stat(folder).st_ctime_ns
            if (known := self._listings.get(folder)) and known.changed == changed:
                return known
            with os.scandir(folder) as entries:
                for entry in entries:
                    name = entry.name
                    if name[0] == "." and (name == ".git" or (is_dotenv(name) and entry.is_file())):
                        protected.append(entry.path)
                    elif entry.is_dir(follow_symlinks=False) and entry.path not in self._skip:
                        folders.append(entry.path)
        except OSError:
            changed = 0
        settled = time.time_ns() - changed > _CLOCK_TICK_NS
        self._listings[folder] = _Listing(changed if settled else 0, tuple(folders), tuple(protected))
        return self._listings[folder]

    def _tracked(self, files: set[str]) -> set[str]:
        """Those of `files` that git tracks. They are no secret, and a stand-in for one would look like an edit.

        A command can make a nested repository, or an earlier thread's command an index, claim to track a hidden file.
        Those must hold its very contents, which the command could not read.
        """
        tops = {os.path.dirname(repository) for repository in self.repositories}
        by_repository: dict[str, list[str]] = {}
        for file in files:
            if top := next((folder for folder in ancestors(file) if folder in tops), None):
                by_repository.setdefault(top, []).append(file)
        return {
            file
            for top, inside in by_repository.items()
            for file, blob in staged_blobs(top, inside, self.root).items()
            if (top == self.root and not self._hidden.has(file)) or matches_blob(file, blob)
        }


def _inode(path: str) -> int:
    try:
        return os.lstat(path).st_ino
    except OSError:
        return 0
