"""Does the store's tasks one at a time, so that nobody need wait for a baseline who does not depend on it."""

from __future__ import annotations

import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from treadle.base.config.folders import Folders
from treadle.base.config.settings import Settings
from treadle.checkpoints.recorder import Recorder
from treadle.checkpoints.store import CheckpointStore
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import TreadleError

T = TypeVar("T")
CLOSING = 2.0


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
