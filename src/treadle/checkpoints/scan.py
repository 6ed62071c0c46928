"""One scan of the workspace: it brings the tree snapshot up to date, and finds what differs from it."""

import ctypes
import errno
import os
import time
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from treadle.base import inotify
from treadle.checkpoints import versions
from treadle.checkpoints.changelog import StoredListing, TreeSnapshot, by_folder, encoded
from treadle.checkpoints.store import CheckpointStore
from treadle.checkpoints.versions import DirListing, Edit, TreeEntry, Version, is_folder, joined, surely_before

MAX_UNWATCHED_PATHS = 128
"""How many paths walks may pass before they cost more than setting up inotify and closing it."""
# A write through `mmap` raises no event, but the end of the mapping raises CLOSE_WRITE.
_CHANGES = inotify.MODIFY | inotify.ATTRIB | inotify.CLOSE_WRITE | inotify.MOVED | inotify.CREATE | inotify.DELETE
_WANTED = _CHANGES | inotify.MOVE_SELF
_REMOTE = (0x6969, 0xFF534D42, 0xFE534D42, 0x01021997, 0x65735546, 0x00C36400)
"""How `statfs` names NFS, two kinds of SMB, 9P (Windows' drives in WSL), FUSE and Ceph."""

MAX_COVERED_PATHS = 300_000
MAX_UNCOMMITTED_BYTES = 16_000_000
_OUT_OF_REACH = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EACCES, errno.EPERM)


class ChangeWatcher:
    """Watches the folders that scans read. An event is queued before the call that caused it returns."""

    def __init__(self, workspace: Path) -> None:
        self.misses_other_machines = False
        """Whether another machine can change the watched files, which raises no event."""
        self._workspace = workspace
        self._queue: inotify.Inotify | None = None
        self._folders: dict[int, str] = {}
        self.in_step = False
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
                self.in_step = False
            elif mask & inotify.IGNORED:
                self._folders.pop(watch, None)
            elif name and folder is not None:
                paths.add(joined(folder, os.fsdecode(name)))
        return paths if self.in_step else None

    def watch(self, folder: str, descriptor: int) -> None:
        """Watch a folder. Call it before reading the folder, so that no change falls between."""
        if not self._queue:
            return
        if (watch := self._queue.add_watch(f"/proc/self/fd/{descriptor}", _WANTED)) >= 0:
            self._folders[watch] = folder
        else:  # the user has run out of watches: an incomplete set is useless, and their editor needs them too
            self.close()

    def begin_walk(self, walked: int) -> None:
        """Prepare for a walk of the whole workspace. Earlier ones have passed `walked` paths."""
        if not self._queue and (walked > MAX_UNWATCHED_PATHS if walked else _is_large(self._workspace)):
            self._queue = inotify.Inotify()
            self.misses_other_machines = self._queue.fd is not None and _is_remote(self._workspace)
        self.in_step = True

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


class FoundEdit(Struct, frozen=True):
    edit: Edit
    ctime_ns: int
    """When it changed. For a path that is gone, when that was noticed."""
    inode: int = 0


class EditCollector:
    """Collects the differences that one scan finds, as edits."""

    def __init__(self, snapshot: TreeSnapshot, began_ns: int) -> None:
        self._snapshot, self._began = snapshot, began_ns
        self.found: list[FoundEdit] = []
        self._vanished: dict[int, tuple[str, set[bytes]]] = {}
        """By inode, each folder that was left out and is gone, with the identities of what was beside it."""

    def note(self, path: str, before: Version | None, after: Version | None, ctime_ns: int, inode: int = 0) -> None:
        """Note a change. A folder that is gone takes all that was in it out of the snapshot."""
        if before and before.is_folder and not is_folder(after):
            for inner, entry in self._snapshot.below(path):
                self.found.append(FoundEdit(Edit(inner, self._as_known(inner, entry.version), None), self._began))
                if entry.version.is_folder and not self._snapshot.listing(inner):
                    self._vanished[entry.status.inode] = inner, self._beside(inner)
            before = self._as_known(path, before)
            self._snapshot.forget(path)
        if before != after:
            self.found.append(FoundEdit(Edit(path, before, after), ctime_ns, inode))

    def changes(self, named: Collection[str]) -> list[FoundEdit]:
        """The edits, without new folders that are left out, such as caches, unless moved here or `named`."""
        new = (item.edit.path for item in self.found if not item.edit.before and is_folder(item.edit.after))
        left_out = {path for path in new if not self._snapshot.covers(path)} - {*named, *versions.folders_of(named)}
        moved = {edit.path: edit for edit in self._moves(left_out)} if self._vanished else {}
        return [
            replace(found, edit=moved.get(found.edit.path, found.edit))
            for found in self.found
            if found.edit.path in moved or found.edit.path not in left_out or found.edit.makes_repository
        ]

    def _beside(self, path: str) -> set[bytes]:
        return {entry.identity for entry in self._snapshot.entries(os.path.dirname(path)).values()}

    def _moves(self, arrived: Collection[str]) -> Iterator[Edit]:
        """The moves of folders that are left out. Inodes are reused, so a neighbour must have moved along too."""
        for path, entry in self._snapshot.lookup(arrived).items():
            source, neighbours = self._vanished.get(inode := entry.status.inode, ("", set()))
            if neighbours & self._beside(path):
                version = Version(entry.version.mode, versions.MOVED + inode.to_bytes(versions.ID_SIZE - 1))
                yield from (Edit(source, version, None), Edit(path, None, version))

    def _as_known(self, path: str, version: Version) -> Version:
        is_left_out = version.is_folder and not self._snapshot.covers(path)
        return Version(version.mode, versions.UNSEEN_FOLDER) if is_left_out else version


class Visit(Struct, frozen=True):
    folder: str
    new: bool = False
    """Whether the folder is new, so that all in it was added. Otherwise what is first seen is taken to be old."""
    may_cover: bool = True
    """Whether it may become covered, if it is not yet."""


class Scan:
    """One pass over the workspace, or over some paths in it. It must be closed.

    `trees` are covered on demand, and the files that are `wanted` are copied whatever their size.
    """

    def __init__(self, store: CheckpointStore, watcher: ChangeWatcher, trees: Collection[str], wanted: Collection[str]):
        self._store, self._snapshot, self._watcher = store, store.snapshot, watcher
        self._trees, self._wanted = trees, wanted
        self._began = time.time_ns()
        self._room_at_commit = store.measure_room()
        self.edits = EditCollector(store.snapshot, self._began)
        self._folders = versions.OpenFolders(store.workspace)
        self.close = self._folders.close
        self._visited: dict[str, bool] = {}
        """The folders that it has listed whole, and whether each was new, so that all in it has been read."""
        self._seen = 0
        self.saw_hard_link = self.left_uncopied = False
        self.copies: dict[bytes, bytes] = {}
        """The new id of each content that had no copy until now."""
        self.past_limit: list[str] = []

    def walk(self) -> int:
        """Read the whole workspace. Returns how many paths it has."""
        self._seen = 0
        self._descend([Visit("")])
        return self._seen

    def examine(self, paths: Iterable[str]) -> None:
        """Read these paths again, whatever their stamps say."""
        for folder, names in by_folder(paths).items():
            if not self._visited.get(folder) and (old := self._snapshot.listing(folder)):
                inner = self._visit_some(folder, old, names if old.whole else names & old.entries().keys())
                self._descend(visit for visit in inner if visit.folder not in self._visited)

    def include(self, paths: Collection[str]) -> None:
        """Follow these paths from now on, even in a folder that is left out."""
        for folder, names in by_folder({*paths, *versions.folders_of(paths)}).items():
            if not (old := self._snapshot.listing(folder) or StoredListing()).whole:
                self._descend(visit for visit in self._visit_some(folder, old, names) if visit.folder in self._trees)
        self._descend(Visit(tree) for tree in self._trees if not self._snapshot.covers(tree))

    # Folders. A visit returns the visits to the folders in it.

    def _descend(self, visits: Iterable[Visit]) -> None:
        pending, store = deque(visits), self._store
        while pending:
            pending += self._visit(pending.popleft())
            # A long baseline is kept as it goes. A change is kept only along with the record of who made it.
            if self._room_at_commit - store.contents.room > MAX_UNCOMMITTED_BYTES and not self.edits.found:
                store.database.commit()
                self._room_at_commit = store.measure_room()

    def _visit(self, visit: Visit) -> list[Visit]:
        old = self._snapshot.listing(path := visit.folder)
        if not ((not path or (old and old.whole) or self._admits(visit)) and (folder := self._list(path))):
            return self._visit_some(path, old, old.entries().keys()) if old else []
        self._visited[path] = visit.new
        if not (old or visit.new):
            self._snapshot.keep(path, self._first_listing(folder))
        elif not (old and old.is_of(folder.stamps)):
            return self._update(folder, old or StoredListing(), None, visit.new)
        return [Visit(joined(path, name)) for name in folder.folders]

    def _visit_some(self, path: str, old: StoredListing, names: Collection[str]) -> list[Visit]:
        return self._update(folder, old, names, new=False) if (folder := self._list(path, names)) else []

    def _admits(self, visit: Visit) -> bool:
        coverage, folder = self._store.coverage, visit.folder
        wanted = visit.may_cover and (visit.new or "/" in folder or not coverage.on_demand)
        with suppress(OSError):  # Listing it will meet the same.
            if not (wanted or folder in self._trees) or coverage.leaves_out(folder, self._folders.enter(folder)):
                return False
        if self._seen >= MAX_COVERED_PATHS:
            self.past_limit.append(f"{folder}/")
        return self._seen < MAX_COVERED_PATHS

    def _list(self, path: str, names: Collection[str] | None = None) -> DirListing | None:
        """Watch and list a folder, or some names in it. None if it is gone or barred."""
        self._store.check()
        try:
            self._watcher.watch(path, descriptor := self._folders.enter(path))
            folder = DirListing.read(path, descriptor, os.listdir(descriptor) if names is None else names)
            self._seen += len(folder.stamps)
            return folder
        except OSError as error:
            if error.errno not in _OUT_OF_REACH:
                raise
            return None

    def _update(self, folder: DirListing, old: StoredListing, names: Collection[str] | None, new: bool) -> list[Visit]:
        """Bring a folder's entries up to date: the `names` whatever their stamps say, or else all that differ.

        What they lack is new, unless the folder is old and is only now listed whole.
        """
        entries, whole, knew_all = old.entries(), old.whole or names is None, old.whole or new or names is not None
        inner = {name: not entries[name].version.is_folder if name in entries else knew_all for name in folder.folders}
        for name in (entries.keys() if names is None else entries.keys() & names) - folder.stamps.keys():
            self.edits.note(joined(folder.path, name), entries.pop(name).version, None, self._began)
        for name, stamp in folder.stamps.items():
            if not ((known := entries.get(name)) or knew_all):
                entries[name] = self._adopt(folder, name)
            elif names or not known or known.stamp != stamp:
                entries[name] = self._reread(folder, name, known)
        self._snapshot.keep(folder.path, StoredListing.of(entries, whole=whole))
        return [Visit(joined(folder.path, name), is_new, whole) for name, is_new in inner.items()]

    def _first_listing(self, folder: DirListing) -> StoredListing:
        """The listing of a folder that was never scanned. Files that git vouches for are taken in bulk."""
        names, stamps = list(folder.stamps), list(folder.stamps.values())
        contents = self._store.index.blobs_of(stamps)
        for place, content in enumerate(contents):
            if not content:
                entry = self._adopt(folder, names[place])
                stamps[place], contents[place] = entry.stamp, entry.content
        return StoredListing(True, encoded(names), b"".join(stamps), b"".join(contents))

    # Paths

    def _adopt(self, folder: DirListing, name: str) -> TreeEntry:
        """Take in a path that was there all along."""
        if blob := self._store.index.blobs_of([stamp := folder.stamps[name]])[0]:
            return TreeEntry(stamp, blob)
        return self._read(folder, name, reserve=self._store.cap * 7 // 8)

    def _reread(self, folder: DirListing, name: str, known: TreeEntry | None) -> TreeEntry:
        """Take in a path that is new or may have changed."""
        store, stamp, status = self._store, folder.stamps[name], folder.statuses[name]
        reserve, looks_same = store.cap // 4, known and known.describes(status)
        if known and looks_same and known.version.copied:
            if known.stamp == stamp and status.st_size > store.contents.max_file_bytes:
                return known
            reserve = 0  # so that a copy is not taken for a change by being replaced with none
        entry = self._read(folder, name, reserve)
        if known and looks_same and known.content.startswith(versions.NOT_COPIED):
            if entry.content != known.content:
                self.copies[known.content] = entry.content
        elif known and known.stamp == stamp and known.content.startswith(versions.IN_GIT):
            return entry if entry.version.copied else known
        else:
            before = known.version if known else None
            self.edits.note(joined(folder.path, name), before, entry.version, status.st_ctime_ns, status.st_ino)
        return entry

    def _read(self, folder: DirListing, name: str, reserve: int) -> TreeEntry:
        """A path's entry. Unless it is wanted, a file is copied only if that leaves a `reserve` of room."""
        self._store.check()
        path, status, contents = joined(folder.path, name), folder.statuses[name], self._store.contents
        most = min(contents.max_file_bytes, contents.room - reserve)
        most = status.st_size + self._store.cap if path in self._wanted or not reserve else most
        entry = TreeEntry(folder.stamps[name], contents.save(folder.descriptor, name, status, most))
        contents.keep_owner(path, status)
        self.left_uncopied |= entry.content.startswith(versions.NOT_COPIED)
        self.saw_hard_link |= status.st_nlink > 1 and entry.version.is_file
        if surely_before(status.st_ctime_ns, self._began):
            return entry
        # A second change within the same tick of the clock would leave the same stamp. One with no time never matches.
        return TreeEntry(entry.identity.rjust(versions.STAMP_SIZE, b"\0"), entry.content)
