"""One look at the workspace: it brings the picture up to date, and finds what differs from it."""

import errno
import os
import time
from collections import deque
from collections.abc import Collection, Iterable
from contextlib import closing, suppress

from msgspec import Struct

from treadle.checkpoints.nofollow import Folder, folders_above, joined
from treadle.checkpoints.scan.change_watcher import ChangeWatcher
from treadle.checkpoints.scan.coverage import MOST_FILES, declares_itself_rebuildable
from treadle.checkpoints.scan.findings import Findings, Found
from treadle.checkpoints.storage.stamps import DirListing, sight_of, status_in, surely_before
from treadle.checkpoints.storage.tree import Listing, by_folder, encoded
from treadle.checkpoints.storage.versions import IN_GIT, NOT_COPIED, Entry
from treadle.checkpoints.store import Store

COMMIT_EVERY = 16_000_000
_OUT_OF_REACH = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EACCES, errno.EPERM)


class Visit(Struct, frozen=True):
    folder: str
    new: bool = False
    """It was not there before, so that all in it was added. Otherwise what is first seen is taken to be old."""
    invited: bool = True
    """Whether it may become covered, if it is not yet."""
    unlisted: bool = False
    """The picture had no listing of the folder around it, so it need not be asked for this one's."""


class Scan:
    def __init__(self, store: Store, lookout: ChangeWatcher, trees: Collection[str] = ()) -> None:
        """`trees` are covered on demand."""
        self._store, self._picture = store, store.picture
        self._lookout = lookout
        self._trees = trees
        self._began = time.time_ns()
        self._room_at_commit = store.measure_room()
        self._findings = Findings(store.picture, self._began)
        self._named: set[str] = set()
        self._seen = 0
        self.saw_hard_link = False
        self.uncopied: list[str] = []
        """Files and folders, first seen now, that a limit kept out of the store."""

    @property
    def found(self) -> list[Found]:
        return self._findings.changes(self._named)

    def walk(self) -> int:
        """Look at the whole workspace. Returns how many paths it has."""
        self._seen = 0
        self._descend([Visit("")])
        return self._seen

    def examine(self, paths: Iterable[str]) -> None:
        """Read these paths again, whatever their stamps say."""
        for folder, names in by_folder(paths).items():
            if old := self._picture.listing(folder):
                self._descend(self._visit_some(folder, old, names if old.whole else names & old.entries().keys()))

    def include(self, paths: Iterable[str]) -> None:
        """Follow these paths from now on, even in a folder that is left out."""
        self._named = {named for path in paths for named in (path, *folders_above(path))}
        for folder, names in by_folder(self._named).items():
            if not (old := self._picture.listing(folder) or Listing()).whole:
                self._descend(visit for visit in self._visit_some(folder, old, names) if visit.folder in self._trees)
        self._descend(Visit(tree) for tree in self._trees if not self._picture.covers(tree))

    # Folders. A visit returns the visits to the folders in it.

    def _descend(self, visits: Iterable[Visit]) -> None:
        pending, store = deque(visits), self._store
        while pending:
            pending += self._visit(pending.popleft())
            # A long baseline is kept as it goes. A change is kept only along with the record of who made it.
            if self._room_at_commit - store.contents.room > COMMIT_EVERY and not self._findings:
                store.database.commit()
                self._room_at_commit = store.measure_room()

    def _visit(self, visit: Visit) -> list[Visit]:
        self._store.check()
        old = None if visit.unlisted else self._picture.listing(visit.folder)
        covered = bool(old and old.whole)
        if covered or self._admits(visit):
            with closing(Folder(self._store.workspace, visit.folder)) as folder:
                may_leave_out = bool(visit.folder) and not covered
                if sight := self._lookout.scouted(visit.folder) or self._see(folder, may_leave_out=may_leave_out):
                    return self._compare(visit, folder, sight, old)
        return self._visit_some(visit.folder, old, old.entries().keys()) if old else []

    def _visit_some(self, path: str, old: Listing, names: Collection[str]) -> list[Visit]:
        self._store.check()
        with closing(Folder(self._store.workspace, path)) as folder:
            if not (sight := self._see(folder, names)):
                return []
            entries = old.entries()
            self._seen += len(sight.stamps)
            inner = _inner_visits(path, sight, entries, knew_all=True, invited=old.whole)
            self._drop(path, entries, (entries.keys() & names) - sight.stamps.keys())
            for name, stamp in sight.stamps.items():
                entries[name] = self._reread(folder, name, stamp, entries.get(name))
        self._picture.keep(path, Listing.of(entries, whole=old.whole))
        return inner

    def _admits(self, visit: Visit) -> bool:
        coverage, folder = self._store.coverage, visit.folder
        if not folder:
            return True
        wanted = visit.invited and (visit.new or "/" in folder or not coverage.on_demand)
        if not (wanted or folder in self._trees) or coverage.leaves_out(folder):
            return False
        if self._seen >= MOST_FILES:
            self.uncopied.append(f"{folder}/")
        return self._seen < MOST_FILES

    def _see(
        self, folder: Folder, names: Collection[str] | None = None, *, may_leave_out: bool = False
    ) -> DirListing | None:
        """Watch and stamp it, or some names in it. None if it is gone or barred, or turns out to be a cache."""
        try:
            self._lookout.watch(folder.path, descriptor := folder.open())
            names = os.listdir(descriptor) if names is None else names
            return None if may_leave_out and declares_itself_rebuildable(names) else sight_of(descriptor, names)
        except OSError as error:
            if error.errno in _OUT_OF_REACH:
                return None
            raise

    def _compare(self, visit: Visit, folder: Folder, sight: DirListing, old: Listing | None) -> list[Visit]:
        path, now = visit.folder, sight.stamps
        self._seen += len(now)
        if not (old or visit.new):
            self._picture.keep(path, self._first_listing(folder, now))
            return [Visit(joined(path, name), unlisted=True) for name in sight.folders]
        if (old := old or Listing()).is_of(now):
            return [Visit(joined(path, name)) for name in sight.folders]
        entries, knew_all = old.entries(), old.whole or visit.new
        inner = _inner_visits(path, sight, entries, knew_all=knew_all, invited=True)
        self._drop(path, entries, entries.keys() - now.keys())
        for name, stamp in now.items():
            if not ((known := entries.get(name)) or knew_all):
                entries[name] = self._adopt(folder, name, stamp)
            elif not known or known.stamp != stamp:
                entries[name] = self._reread(folder, name, stamp, known)
        self._picture.keep(path, Listing.of(entries, whole=True))
        return inner

    def _first_listing(self, folder: Folder, now: dict[str, bytes]) -> Listing:
        """Most of a baseline is files that git vouches for, which are taken in bulk."""
        names, stamps = list(now), list(now.values())
        contents = self._store.index.blobs_of(stamps)
        for place in () if all(contents) else [place for place, content in enumerate(contents) if not content]:
            entry = self._adopt(folder, names[place], stamps[place])
            stamps[place], contents[place] = entry.stamp, entry.content
        return Listing(True, encoded(names), b"".join(stamps), b"".join(contents))

    # Paths

    def _drop(self, folder: str, entries: dict[str, Entry], gone: Iterable[str]) -> None:
        for name in gone:
            self._findings.note(joined(folder, name), entries.pop(name).version, None, self._began)

    def _adopt(self, folder: Folder, name: str, stamp: bytes) -> Entry:
        """Take in a path that was there all along."""
        if blob := self._store.index.blobs_of([stamp])[0]:
            return Entry(stamp, blob)
        entry = self._read(folder, name, stamp, self._store.cap // 2)  # half is for history
        if entry.content.startswith(NOT_COPIED):
            self.uncopied.append(joined(folder.path, name))
        return entry

    def _reread(self, folder: Folder, name: str, stamp: bytes, known: Entry | None) -> Entry:
        """Take in a path that is new or may have changed."""
        path, entry = joined(folder.path, name), self._read(folder, name, stamp, self._reserve(stamp, known))
        if entry.content.startswith(NOT_COPIED) and (not known or known.version.copied):
            self.uncopied.append(path)
        with suppress(OSError):
            self.saw_hard_link |= entry.version.is_file and os.lstat(name, dir_fd=folder.open()).st_nlink > 1
        if not (known and known.stamp == stamp and known.content.startswith(IN_GIT)):
            self._findings.note(path, known.version if known else None, entry.version, status_in(stamp).ctime_ns)
        return entry

    def _reserve(self, stamp: bytes, known: Entry | None) -> int:
        """New files leave room for changes to the old ones. What the baseline left out gets no more room than then."""
        if not known:
            return self._store.cap // 8
        left_out = known.content.startswith(NOT_COPIED) and known.identity == Entry(stamp, b"").identity
        return self._store.cap // 2 if left_out else 0

    def _read(self, folder: Folder, name: str, stamp: bytes, reserve: int) -> Entry:
        self._store.check()
        entry = Entry(stamp, self._store.contents.save(folder, name, status := status_in(stamp), reserve))
        # A second change within the same tick of the clock would leave the same stamp.
        return entry if surely_before(status.ctime_ns, self._began) else entry.unsure()


def _inner_visits(
    folder: str, sight: DirListing, old: dict[str, Entry], *, knew_all: bool, invited: bool
) -> list[Visit]:
    """A folder is new if it has taken a file's place, or if it is missing from a listing that `knew_all`."""
    return [
        Visit(joined(folder, name), new=not old[name].version.is_folder if name in old else knew_all, invited=invited)
        for name in sight.folders
    ]
