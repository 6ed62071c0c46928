"""Keeps the store in step with the workspace, and records each change against whoever made it."""

from __future__ import annotations

import os
import sqlite3
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from msgspec.structs import replace

from treadle.base.config.folders import Folders
from treadle.base.config.settings import Settings
from treadle.checkpoints.changelog import OpenWindow, WriteWindow
from treadle.checkpoints.git import Git, as_checked_out, git_id
from treadle.checkpoints.scan import ChangeWatcher, FoundEdit, Scan
from treadle.checkpoints.store import CheckpointStore, prune, release_large_files
from treadle.checkpoints.values import listed
from treadle.checkpoints.versions import IN_GIT, UNSAVED, Edit, Version, folders_above, shown, surely_before
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import TreadleError

MAX_QUICK_WALK_PATHS = 10_000

LONG_NS = 10_000_000_000
"""How far into a command the user has had time to turn to their editor."""
_SIDECARS = ("-wal", "-shm", "-journal")

KILLED = "a call was cut short, and this changed then or later"
OVERLAP = "another thread was working here at the same time"
BACKGROUND = "it changed while only a background job ran"
DATABASE = "it is a database that was open"
LATE = "it changed late in a long command that does not name it"
OLDER = "it is older than the call, which may only have moved it here"

T = TypeVar("T")
CLOSING = 2.0


class Recorder:
    """Scans the workspace and records what changed. One worker uses it at a time, within `transaction`."""

    def __init__(self, store: CheckpointStore) -> None:
        self.store = store
        self.watcher = ChangeWatcher(store.workspace)
        self.quick_to_walk = True
        self._walked = 0
        self._git_is_secured = False

    @contextmanager
    def transaction(self) -> Iterator[None]:
        try:
            with self.store.database.transaction():
                yield
        except BaseException:
            self.watcher.lose_track()
            raise
        finally:
            self.store.index.release()

    def refresh(self) -> None:
        """Before a turn, take the baseline, or find what changed since, also in ways that raise no event."""
        store = self.store
        self.scan(thorough=True)
        store.git_log.catch_up()
        if (identity := store.index.identity()) != (known := store.database.note("index")):
            if known is not None:  # git may collect a blob once it has left the index
                self.copy_from_git(unless=set(store.index.blobs.values()))
            store.database.set_note("index", identity)
        if store.database.note("spare objects"):
            store.spare_objects.release_old_packs()
        self._git_is_secured = False
        release_large_files(store)
        prune(store)

    def scan(
        self, named: Collection[str] = (), trees: Collection[str] = (), *, thorough: bool = False, blame: bool = True
    ) -> None:
        """Record what changed. `named` paths and `trees` are read even if left out. `thorough` trusts no watcher."""
        store = self.store
        scan = Scan(store, self.watcher, trees)
        if (touched := self.watcher.touched()) is not None:
            scan.examine({*touched, *named})
        if touched is None or thorough or scan.saw_hard_link:
            with self.watcher.walking(self._walked):
                files = scan.walk()
            self.quick_to_walk = files <= MAX_QUICK_WALK_PATHS
            self._walked += files + 1
        scan.include({*named, *trees})
        if scan.uncopied:
            store.database.set_note("uncopied", shown(listed(scan.uncopied)))
        windows = store.changelog.open_windows() if blame else []
        self._record(scan.found, windows)
        for window in windows:
            if not window.alive:
                store.changelog.close(window.id)

    def secure_git(self) -> None:
        """Keep git's objects safe from a call that is able to delete `.git`. Once a turn is enough."""
        store = self.store
        if not self._git_is_secured and store.snapshot.relies_on_git():
            try:
                store.spare_objects.update()
                store.database.set_note("spare objects", True)
            except OSError:
                self.copy_from_git()
        self._git_is_secured = True

    def copy_from_git(self, unless: Collection[bytes] = ()) -> None:
        """Stop relying on the repository for the files that it holds."""
        store = self.store
        contents = ((path, version.content) for path, version in store.snapshot.below(""))
        scan = Scan(store, self.watcher)
        scan.examine([path for path, content in contents if content.startswith(IN_GIT) and content not in unless])
        self._record(scan.found, store.changelog.open_windows())

    def fetched(self, versions: Collection[Version | None]) -> dict[Version | None, Version]:
        """A copy in the store for each of these versions that only git holds."""
        store = self.store
        wanted = [version for version in set(versions) if version and version.content.startswith(IN_GIT)]
        copies = dict(self._read_from(store.git, wanted))
        missing = [version for version in wanted if version not in copies]
        if missing and store.database.note("spare objects"):
            copies |= self._read_from(store.spare_objects.git, missing)
        return {
            version: Version(version.mode, copies.get(version, UNSAVED + version.content[1:])) for version in wanted
        }

    def _read_from(self, git: Git, wanted: Sequence[Version]) -> Iterator[tuple[Version, bytes]]:
        blobs = git.blobs([git_id(version.content) for version in wanted], self.store.cap)
        for version, blob in zip(wanted, blobs, strict=True):
            if data := as_checked_out(blob, version.content):
                yield version, self.store.contents.put(data)

    def _record(self, found: Sequence[FoundEdit], windows: Sequence[OpenWindow]) -> None:
        workspace = str(self.store.workspace)
        # Copies come first: a moved file is known by its content, which has another id while only git holds it.
        copies = self.fetched([item.edit.before for item in found if suspects_of(item.edit.path, windows)])
        found = [replace(f, edit=replace(f.edit, before=copies.get(f.edit.before, f.edit.before))) for f in found]
        edits = list(blamed(found, windows, lambda path: os.path.lexists(f"{workspace}/{path}")))
        self.store.changelog.add((window, edit) for window, edit in edits if edit.before != edit.after)


def blamed(
    found: Sequence[FoundEdit], windows: Sequence[OpenWindow], exists: Callable[[str], bool]
) -> Iterator[tuple[int | None, Edit]]:
    """Each edit with the window that made it, or with None if the user did. An edit in doubt may have several."""
    moved = {item.edit.before.content for item in found if item.edit.before}
    for item in found:
        edit = item.edit
        if not (suspects := suspects_of(edit.path, windows)):
            yield None, edit
        for suspect in suspects:
            doubt = OVERLAP if len(suspects) > 1 else _doubt(item, suspect, moved)
            if not doubt and _is_open_database(edit.path, exists):
                doubt = DATABASE
            yield suspect.id, replace(edit, doubt=doubt)


def suspects_of(path: str, windows: Sequence[OpenWindow]) -> list[OpenWindow]:
    """The likeliest kind of window that was open, and of that kind each thread's latest."""
    exact = [each for each in windows if each.window.exact and _names(each.window, path)]
    commands = [each for each in windows if not (each.window.exact or each.window.background)]
    jobs = [each for each in windows if each.window.background and each.alive]
    return list({each.window.thread: each for each in reversed(exact or commands or jobs)}.values())


def _names(window: WriteWindow, path: str) -> bool:
    return any(path.casefold() in (named, *folders_above(named)) for named in map(str.casefold, window.paths))


def _doubt(item: FoundEdit, suspect: OpenWindow, moved: set[bytes]) -> str:
    window, edit = suspect.window, item.edit
    if not suspect.alive:
        return KILLED
    if window.background:
        return BACKGROUND
    if window.exact:
        return ""
    appeared = edit.after and not edit.before and edit.after.content not in moved
    if appeared and surely_before(item.ctime_ns, window.began_ns):
        return OLDER
    is_named = any(os.path.basename(path) in window.command for path in (edit.path, *folders_above(edit.path)))
    return LATE if item.ctime_ns - window.began_ns > LONG_NS and not is_named else ""


def _is_open_database(path: str, exists: Callable[[str], bool]) -> bool:
    """Whether the path belongs to an open SQLite database, going by the files that it keeps beside one."""
    database = path.rpartition("-")[0] if path.endswith(_SIDECARS) else path
    return any(exists(database + suffix) for suffix in _SIDECARS)


class StoreTask(Generic[T]):
    def __init__(self, work: Callable[[Recorder], T]) -> None:
        self.work = work
        self.done = threading.Event()
        self.value: T
        self.error: BaseException | None = None

    def result(self, cancel: CancelToken | None = None) -> T:
        (cancel or CancelToken()).wait(self.done)
        if self.error:
            raise self.error
        return self.value


class Worker:
    """The worker of one workspace's store. Each task is one transaction."""

    def __init__(self, workspace: Path, folders: Folders, settings: Settings, *, ephemeral: bool) -> None:
        self._folders = folders
        self._open = partial(CheckpointStore, workspace, folders, settings, ephemeral=ephemeral)
        self._tasks: SimpleQueue[StoreTask[Any] | None] = SimpleQueue()
        self._lock = threading.Lock()
        """So that no task joins the queue behind its end, where it would wait for ever."""
        self._working = threading.Lock()
        self._stop = CancelToken()
        self._recorder: Recorder | None = None
        self._was_needed = False
        self._closed = threading.Event()
        threading.Thread(target=self._serve, name="checkpoints", daemon=True).start()

    def submit(self, work: Callable[[Recorder], T]) -> StoreTask[T]:
        with self._lock:
            if self._stop.cancelled:
                raise TreadleError("This thread is closed.")
            self._tasks.put(task := StoreTask(work))
        return task

    def run(self, work: Callable[[Recorder], T], cancel: CancelToken | None = None) -> T:
        value = self.submit(work).result(cancel)
        self._was_needed = True
        return value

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
            self._closed.wait(CLOSING)

    def _serve(self) -> None:
        while task := self._tasks.get():
            try:
                task.value = self._perform(task.work)
            except BaseException as error:
                task.error = error
            task.done.set()
        with self._working:
            if self._recorder:
                with suppress(RuntimeError):  # beside the store's, since the kernel takes milliseconds over each close
                    threading.Thread(target=self._recorder.watcher.close, name="unwatch", daemon=True).start()
                with suppress(Exception):
                    self._recorder.store.database.close()
        self._closed.set()

    def _perform(self, work: Callable[[Recorder], T]) -> T:
        with self._working, explained(self._folders):
            self._stop.check()
            self._recorder = self._recorder or Recorder(self._open(self._stop.check))
            with self._recorder.transaction():
                return work(self._recorder)


@contextmanager
def explained(folders: Folders) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        raise TreadleError(f"The checkpoints in {folders.data / 'checkpoints'} failed: {error}.") from error
