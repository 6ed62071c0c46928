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


def sweep(home: Folders) -> None:
    """Delete the folders and copies of tasks whose process is gone."""
    for ledger in [*home.data.glob("tasks/*/worktrees/treadle-*")]:
        with suppress(OSError), _locked(folder := ledger.parents[1]):
            # A worktree's ledger has the name of the temporary folder that holds the copy.
            shutil.rmtree(Path(tempfile.gettempdir(), ledger.name), ignore_errors=True)
            shutil.rmtree(folder)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
