"""What is done with a saved thread's checkpoints without opening the thread."""

from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from treadle.base.config.folders import Folders
from treadle.base.config.settings import Settings
from treadle.checkpoints.database import FILE
from treadle.checkpoints.recorder import Recorder
from treadle.checkpoints.store import CheckpointStore, collect, folder_of, release_large_files
from treadle.checkpoints.values import Where
from treadle.checkpoints.worker import explained
from treadle.journal.file import read_records, read_state
from treadle.kernel.messages import Diff
from treadle.runtime.undo.history import FileHistory


def diffs(journal: Path, of: Where | None, workspace: Path, folders: Folders, settings: Settings) -> list[Diff]:
    with _opened(workspace, folders, settings) as recorder:
        return FileHistory(partial(read_records, journal), read_state(journal), recorder).diffs(of)


def forget(thread: str, turns: Collection[str], workspace: Path, folders: Folders) -> None:
    """The contents that only those turns needed go too."""
    if (folder_of(folders, workspace) / FILE).exists():
        with _opened(workspace, folders, Settings()) as recorder:
            store = recorder.store
            store.database.run("PRAGMA secure_delete = ON")
            store.changelog.forget(thread, turns)
            collect(store)
            release_large_files(store)
            store.database.commit(durable=True)  # empties SQLite's log, which holds the old pages too


@contextmanager
def _opened(workspace: Path, folders: Folders, settings: Settings) -> Iterator[Recorder]:
    with explained(folders):
        recorder = Recorder(CheckpointStore(workspace, folders, settings, lambda: None, ephemeral=False))
        try:
            with closing(recorder.store.database), recorder.transaction():
                yield recorder
        finally:
            recorder.watcher.close()
