"""Keeps the store in step with the workspace, and records each change against whoever made it."""

import os
import sqlite3
import stat
import threading
from bisect import bisect
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future
from contextlib import closing, suppress
from functools import partial
from itertools import accumulate
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Protocol, TypeVar

from msgspec.structs import replace

from treadle.base.access import Claims
from treadle.base.config.folders import Folders, stamp_of
from treadle.base.config.settings import Settings
from treadle.checkpoints.blame import MIXED, UNCONFIRMED, blamed
from treadle.checkpoints.changelog import OpenWindow, by_folder
from treadle.checkpoints.git import as_checked_out, git_id
from treadle.checkpoints.scan import ChangeWatcher, FoundEdit, Scan
from treadle.checkpoints.store import CheckpointStore, prune, replace_links
from treadle.checkpoints.versions import IN_GIT, NOT_COPIED, UNSAVED, Version
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import TreadleError

T = TypeVar("T")
CLOSING = 2.0


class Observer(Protocol):
    """What sees the sandbox's changes. A scan reads the paths that are `claimed`, and then takes the claims."""

    def claimed(self) -> set[str]: ...
    def settle(self) -> Claims: ...
    def audited(self) -> Claims: ...
    def in_use(self, paths: Iterable[str]) -> set[str]: ...


class Recorder:
    """Scans the workspace and records what changed. One worker uses it at a time, within a transaction."""

    def __init__(self, store: CheckpointStore, observer: Observer | None) -> None:
        self.store, self.observer = store, observer
        self.watcher = ChangeWatcher(store.workspace)
        self._past_limit: set[str] = set()
        self._walked = 0
        self._secured: tuple[bytes, ...] = ()

    def refresh(self) -> None:
        """Before a turn, take the baseline, or find what changed since, also in ways that raise no event."""
        store = self.store
        self.scan(thorough=True)
        store.git_log.catch_up()
        if (identity := str(stamp_of(f"{store.git.folder}/index"))) != (known := store.database.note("index")):
            if known is not None:  # git may collect a blob once it has left the index
                held, contents = set(store.index.blobs.values()), store.snapshot.below("")
                self.save([path for path, e in contents if e.content.startswith(IN_GIT) and e.content not in held])
            store.database.set_note("index", identity)
        self._secured = ()
        prune(store)

    def scan(
        self,
        named: Collection[str] = (),
        trees: Collection[str] = (),
        *,
        wanted: Collection[str] = (),
        thorough: bool = False,
        blame: bool = True,
    ) -> None:
        """Record what changed. `named` paths and `trees` are read even if left out. `thorough` trusts no watcher."""
        store = self.store
        windows = store.changelog.open_windows() if blame else []
        observer = self.observer if any(each.own for each in windows) else None
        if not self._walked:
            replace_links(store)
        claimed = observer.claimed() if observer else set()
        with closing(Scan(store, self.watcher, trees, wanted)) as scan:
            if (touched := self.watcher.touched()) is not None:
                scan.examine({*touched, *named, *claimed, *wanted})
            if touched is None or thorough or scan.saw_hard_link:
                self.watcher.begin_walk(self._walked)
                self._walked += scan.walk() + 1
            if touched is None:
                scan.examine(wanted)
            scan.include(included := {*named, *trees, *wanted, *self._beyond_baseline(claimed)})
        self._past_limit |= set(scan.past_limit)
        self._secured = () if scan.left_uncopied else self._secured
        if scan.copies:
            store.changelog.replace_contents(scan.copies)
        found = scan.edits.changes(included)
        settles = (claimed or found) and any(each.own and each.window.observed for each in windows)
        claims = observer.settle() if observer and settles else Claims()
        known = self.observer.audited() if self.observer else Claims()
        known.paths |= claimed  # a program's own tool may use the sandbox too
        self._record(found, windows, claims, known)

    def save(self, paths: Iterable[str], spent: int = 0) -> tuple[int, list[str]]:
        """Copy these files as they are now, smallest first, until they and `spent` bytes reach the store's cap.

        Returns how many bytes that took, and the files that still have no copy.
        """
        store, sizes = self.store, {}
        known = store.snapshot.lookup(paths := set(paths))
        for path in paths:
            with suppress(OSError):
                status, entry = os.lstat(f"{store.workspace}/{path}"), known.get(path)
                if stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFLNK):
                    if not (entry and entry.version.copied and entry.describes(status)):
                        sizes[path] = status.st_size
                    elif entry.status.ctime_ns != status.st_ctime_ns:
                        sizes[path] = 0  # It is read again, and most likely takes no room.
        self.scan(wanted=smallest(sizes, max(0, store.cap - spent)))
        held = {path for path, entry in store.snapshot.lookup(sizes).items() if entry.version.copied}
        lost = [path for path in sizes if path not in held and os.path.lexists(f"{store.workspace}/{path}")]
        return sum(map(sizes.__getitem__, held)), sorted(lost)

    def secure(self, *, from_git: bool) -> set[str]:
        """Before a call that no observer sees, copy what the baseline passed over. Returns what it could not."""
        store, tags = self.store, (*NOT_COPIED, IN_GIT) if from_git else NOT_COPIED
        if len(self._secured) < len(tags) and store.snapshot.has_any(tags):
            entries = dict(store.snapshot.below(""))
            fitting = smallest({path: entry.status.size for path, entry in entries.items()}, store.cap // 2)
            missing = {path for path, entry in entries.items() if entry.content.startswith(tags)}
            self.scan(wanted=missing & fitting)
            self._past_limit |= {path for path, e in store.snapshot.lookup(missing).items() if not e.version.copied}
            store.database.sync()
        self._secured = max(self._secured, tags, key=len)
        self._past_limit = {path for path in self._past_limit if os.path.lexists(f"{store.workspace}/{path}")}
        return self._past_limit

    def fetched(self, versions: Collection[Version | None]) -> dict[Version | None, Version]:
        """A copy in the store for each of these versions that only git holds."""
        wanted = {version for version in versions if version and version.content.startswith(IN_GIT)}
        contents, blobs = self.store.contents, self.store.copy_blobs(git_id(version.content) for version in wanted)
        copies: dict[Version | None, Version] = {}
        for version in wanted:
            data = (blob := blobs.get(git_id(version.content))) and as_checked_out(contents.read(blob), version.content)
            copies[version] = Version(version.mode, contents.put(data) if data else UNSAVED + version.content[1:])
        return copies

    def _beyond_baseline(self, paths: Collection[str]) -> set[str]:
        """Those in folders that no walk covers and that cannot be rebuilt, as in a home folder."""
        folders = by_folder(paths).keys() - self.store.coverage.left_out(paths).keys()
        uncovered = {folder for folder in folders if not self.store.snapshot.covers(folder)}
        return {path for path in paths if path.rpartition("/")[0] in uncovered}

    def _record(self, found: list[FoundEdit], windows: list[OpenWindow], claims: Claims, known: Claims) -> None:
        changelog = self.store.changelog
        # Copies come first: a moved file is known by its content, which has another id while only git holds it.
        if any(not (each.own and each.window.observed) for each in windows):
            copies = self.fetched([item.edit.before for item in found])
            found = [replace(f, edit=replace(f.edit, before=copies.get(f.edit.before, f.edit.before))) for f in found]
        changelog.add(row for row in blamed(self.store, found, windows, claims, known) if row[1].before != row[1].after)
        verdicts = dict.fromkeys(claims.paths, "") | dict.fromkeys(claims.mixed, MIXED)
        for each in windows:
            if not each.alive:
                changelog.close(each.id)
            elif each.own and each.window.observed and claims.complete:  # another thread may have scanned first
                changelog.resolve(each.id, UNCONFIRMED, verdicts)


def smallest(sizes: dict[str, int], room: int) -> set[str]:
    """As many of the paths as fit in the room."""
    paths = sorted(sizes, key=sizes.__getitem__)
    return set(paths[: bisect(list(accumulate(map(sizes.__getitem__, paths))), room)])


class Worker:
    """The worker of one workspace's store. Each task is one transaction."""

    def __init__(self, workspace: Path, folders: Folders, settings: Settings, observer: Observer | None, saved: bool):
        self._folder, self._observer = folders.data / "checkpoints", observer
        self._open = partial(CheckpointStore, workspace, folders, settings, ephemeral=not saved)
        self._tasks: SimpleQueue[tuple[Callable[[Recorder], Any], Future[Any]] | None] = SimpleQueue()
        self._lock = threading.Lock()
        """So that no task joins the queue behind its end, where it would wait for ever."""
        self._working = threading.Lock()
        self._stop = CancelToken()
        self._recorder: Recorder | None = None
        self._was_needed = False
        self._server = threading.Thread(target=self._serve, name="checkpoints", daemon=True)
        self._server.start()

    def submit(self, work: Callable[[Recorder], T]) -> Future[T]:
        future = Future[T]()
        with self._lock:
            if self._stop.cancelled:
                future.set_exception(TreadleError("This thread is closed."))
            else:
                self._tasks.put((work, future))
        return future

    def run(self, work: Callable[[Recorder], T], cancel: CancelToken | None = None) -> T:
        done, future = threading.Event(), self.submit(work)
        future.add_done_callback(lambda _: done.set())
        (cancel or CancelToken()).wait(done)
        self._was_needed = True
        return future.result()

    def run_here(self, work: Callable[[Recorder], T]) -> T:
        """`run` for work that needs no place in the queue. With every core busy, a hand-over takes longer than it."""
        if threading.current_thread() is threading.main_thread():  # where Ctrl-C could break the work off
            return self.run(work)
        return self._perform(work)

    def close(self) -> None:
        """Stop, without waiting for a baseline that nothing needed: that is safe to cut off at any moment."""
        with self._lock:
            self._stop.cancel()
            self._tasks.put(None)
        if self._was_needed:
            self._server.join(CLOSING)

    def _serve(self) -> None:
        for work, future in iter(self._tasks.get, None):
            try:
                future.set_result(self._perform(work))
            except BaseException as error:
                future.set_exception(error)
        with self._working:
            if self._recorder:
                with suppress(RuntimeError):  # beside the store's, since the kernel takes milliseconds over each close
                    threading.Thread(target=self._recorder.watcher.close, name="unwatch", daemon=True).start()
                with suppress(Exception):
                    self._recorder.store.database.close()

    def _perform(self, work: Callable[[Recorder], T]) -> T:
        with self._working:
            self._stop.check()
            try:
                self._recorder = self._recorder or Recorder(self._open(self._stop.check), self._observer)
                with closing(self._recorder.store.index), self._recorder.store.database.transaction():
                    return work(self._recorder)
            except BaseException as error:
                if self._recorder:  # What its scans found was not kept.
                    self._recorder.watcher.in_step = False
                if isinstance(error, sqlite3.Error | OSError):
                    raise TreadleError(f"The checkpoints in {self._folder} failed: {error}.") from error
                raise
