"""Finds the repositories below a folder, and the files there that may hold secrets, and keeps up as they change."""

import os
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from treadle.base import inotify
from treadle.base.config.folders import stamp_of
from treadle.base.secret_files import SECRET_FILE

MAX_FOLDERS = 200_000
"""How many folders of a workspace are searched. The search goes breadth first, so the deepest are left out."""
MAX_FOLLOWED_FOLDERS = 20_000
"""How many are watched, how many more are checked at each call, and how many are searched of a granted folder."""
_INSTALLED = frozenset(("node_modules", ".venv", "site-packages", "__pycache__", ".tox", ".cache"))
"""Folders that tools fill and delete whole, which a protected path inside would prevent."""
_CLOCK_TICK_NS = 20_000_000
_ENTRIES, _IS_FOLDER = inotify.CREATE | inotify.DELETE | inotify.MOVED, 0x40000000
_GRADLE = r"gradlew|(build|settings)\.gradle(\.kts)?"
MANIFESTS = {".npmrc": r"yarn\.lock|bun\.lockb?", ".m2": rf"pom\.xml|{_GRADLE}", ".gradle": _GRADLE}
"""Settings in the home folder, each with the files of a project whose tools read them there, whatever is set."""
_is_manifest = re.compile("|".join(MANIFESTS.values()), re.IGNORECASE).fullmatch
_is_protected = re.compile("|".join((SECRET_FILE, r"\.git", *MANIFESTS.values()))).fullmatch


class Watcher:
    """A sandbox's inotify queue. It tells scans which folders have changed, and which stand-ins were opened."""

    def __init__(self) -> None:
        self.queue = inotify.Inotify()
        self.opened: dict[str, float] = {}
        """When each file's stand-in was last seen to have been opened."""
        self._paths: dict[int, str] = {}

    def watch(self, path: str, stand_in: str = "") -> bool:
        """Watch a folder's entries, or a file's stand-in. Returns whether that could be done."""
        if not stand_in and len(self._paths) >= MAX_FOLLOWED_FOLDERS:
            return False
        self._paths[watch := self.queue.add_watch(stand_in or path, inotify.OPEN if stand_in else _ENTRIES)] = path
        return watch >= 0

    def tell(self, scans: Iterable["ProtectedPathScan"]) -> None:
        changed, lost = set[str](), False
        for watch, mask, name in self.queue.events():
            if mask & inotify.OVERFLOW or (mask & inotify.MOVED and mask & _IS_FOLDER):
                lost = True
            elif mask & inotify.IGNORED:
                self._paths.pop(watch, None)
            elif mask & inotify.OPEN:
                self.opened[self._paths[watch]] = time.monotonic()
            else:
                changed.update((folder := self._paths[watch], os.path.join(folder, os.fsdecode(name))))
        for scan in scans:
            scan.due |= changed
            scan.stale |= lost


class _Listing(NamedTuple):
    changed: int
    folders: frozenset[str]
    protected: frozenset[str]


class ProtectedPathScan:
    """The repositories and the files named like secret ones below `root`, as of the last `refresh`."""

    def __init__(self, root: str, skip: Iterable[str], watcher: Watcher, limit: int) -> None:
        self.root = root
        self.repositories: tuple[str, ...] = ()
        """Each `.git`, whether folder or file."""
        self.files: tuple[str, ...] = ()
        self.manifests: set[str] = set()
        self.due: set[str] = set()
        """The folders that may have changed. If it is `stale`, all may have."""
        self.stale, self.complete = False, True
        self._skip, self._watcher, self._limit = {*skip, "/proc", "/sys", "/dev"}, watcher, limit
        self._listings: dict[str, _Listing] = {}
        self._unwatched: dict[str, None] = {}
        self._found: dict[str, int] = {}

    def refresh(self, near: str, thorough: bool) -> None:
        """List again the folders that are due, the top one and `near`. If `thorough`, also those with no watch."""
        if thorough:
            self.due.update(islice(self._unwatched, MAX_FOLLOWED_FOLDERS))
        due = [*self._listings] if self.stale else self._listings.keys() & {*self.due, self.root, near}
        self.due, self.stale = set(), False
        due = [folder for folder in due if self._listings[folder].changed != _change_time(folder)]
        changed = [folder for folder in due if self._listings[folder][1:] != self._list(folder)[1:]]
        kept = {path for path in self._found if os.path.lexists(path)}
        if changed or not self._listings or len(kept) < len(self._found):
            found = kept | self._walk({inode for path, inode in self._found.items() if path not in kept})
            self.manifests = set(filter(_is_manifest, map(os.path.basename, found)))
            found = {path for path in found if os.path.basename(path) not in self.manifests}
            self._found = {path: _inode(path) for path in found}
            self.repositories = tuple(sorted(path for path in found if path.endswith("/.git")))
            self.files = tuple(sorted(found.difference(self.repositories)))

    def _walk(self, moved: set[int]) -> set[str]:
        """The protected paths. One that has `moved` is also sought where the search does not usually go."""
        found, queue, installed = set[str](), [self.root], list[str]()
        for folder in queue:
            listing = self._listings.get(folder) or self._list(folder)
            found |= listing.protected
            for path in islice(listing.folders, max(0, self._limit - len(queue))):
                (installed if path.rpartition("/")[2] in _INSTALLED else queue).append(path)
        self._listings, self.complete = {folder: self._listings[folder] for folder in queue}, len(queue) < self._limit
        if missing := moved and moved - set(map(_inode, found)):
            for folder in installed:
                folders, protected = self._entries(folder)
                found.update(path for path in protected if _inode(path) in missing)
                installed += islice(folders, max(0, MAX_FOLLOWED_FOLDERS - len(installed)))
        return found

    def _list(self, folder: str) -> _Listing:
        changed = _change_time(folder)
        if not self._watcher.watch(folder):
            self._unwatched[folder] = None
        settled = time.time_ns() - changed > _CLOCK_TICK_NS
        self._listings[folder] = _Listing(changed if settled else -1, *self._entries(folder))
        return self._listings[folder]

    def _entries(self, folder: str) -> tuple[frozenset[str], frozenset[str]]:
        folders, protected = [], []
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if _is_protected(entry.name) and (entry.name == ".git" or os.path.isfile(entry)):
                    protected.append(entry.path)
                elif entry.is_dir(follow_symlinks=False) and entry.path not in self._skip:
                    folders.append(entry.path)
        return frozenset(folders), frozenset(protected)


def _change_time(folder: str) -> int:
    return (stamp_of(folder) or (0,))[-1]


def _inode(path: str) -> int:
    return (stamp_of(path) or (0,))[0]
