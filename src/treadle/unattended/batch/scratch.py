"""A task's private folder. It is locked while in use, so whatever a killed batch left behind can be told apart."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from treadle.config.folders import Folders, private_folder


@contextmanager
def scratch_folders(home: Folders) -> Iterator[Folders]:
    folder = Path(tempfile.mkdtemp(dir=private_folder(home.data / "tasks")))
    with _locked(folder):
        try:
            yield Folders.find(folder)
        finally:
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def readable_folder(scratch: Folders) -> Iterator[Path]:
    """A temporary folder that is swept with `scratch`. Unlike Treadle's data, it can be read from the sandbox."""
    with tempfile.TemporaryDirectory(prefix="treadle-") as folder:
        private_folder(scratch.data / "worktrees" / Path(folder).name)
        yield Path(folder).resolve()


def sweep(home: Folders) -> None:
    """Delete the folders and copies of tasks whose process is gone."""
    for ledgers in [*home.data.glob("tasks/*/worktrees")]:
        with suppress(OSError), _locked(ledgers.parent):
            # A worktree's ledger has the name of the temporary folder that holds the copy.
            for ledger in ledgers.glob("treadle-*"):
                shutil.rmtree(Path(tempfile.gettempdir(), ledger.name), ignore_errors=True)
            shutil.rmtree(ledgers.parent)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
