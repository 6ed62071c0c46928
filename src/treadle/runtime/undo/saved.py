"""What is done with a saved thread's checkpoints without opening the thread."""

from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from treadle.base.config.folders import Folders
from treadle.base.config.settings import Settings
from treadle.checkpoints.scan.recorder import Recorder
from treadle.checkpoints.storage.database import FILE
from treadle.checkpoints.storage.pruning import collect, release_large_files
from treadle.checkpoints.store import Store, folder_of
from treadle.checkpoints.values import Where
from treadle.checkpoints.worker import explained
from treadle.journal.file import read_records, read_state
from treadle.kernel.messages import Diff
from treadle.runtime.undo.history import History


def diffs(journal: Path, of: Where | None, workspace: Path, folders: Folders, settings: Settings) -> list[Diff]:
    with _opened(workspace, folders, settings) as recorder:
        return History(partial(read_records, journal), read_state(journal), recorder).diffs(of)


def forget(thread: str, turns: Collection[str], workspace: Path, folders: Folders) -> None:
    """The contents that only those turns needed go too."""
    if (folder_of(folders, workspace) / FILE).exists():
        with _opened(workspace, folders, Settings()) as recorder:
            store = recorder.store
            store.database.run("PRAGMA secure_delete = ON")
            store.ledger.forget(thread, turns)
            collect(store)
            release_large_files(store)
            store.database.commit(durable=True)  # empties SQLite's log, which holds the old pages too


@contextmanager
def _opened(workspace: Path, folders: Folders, settings: Settings) -> Iterator[Recorder]:
    with explained(folders):
        recorder = Recorder(Store(workspace, folders, settings, lambda: None, ephemeral=False))
        try:
            with closing(recorder.store.database), recorder.session():
                yield recorder
        finally:
            recorder.lookout.close()
