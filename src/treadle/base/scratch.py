"""Temporary folders that outlast a killed process only until the next ones are made."""

import fcntl
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Self

from treadle.base.config.folders import Folders, private_folder

CLAIM = "claim.v1"
"""The file that is locked while its folders are in use. It holds the path of the readable one, or `SPARED`."""
SPARED = b"spared"


class Scratch:
    """Two folders: commands in the sandbox can see into `readable`, and not into `private`."""

    def __init__(self, folders: Folders, parent: Path | None = None) -> None:
        """`readable` is made in `parent`, or else in the system's temporary folder."""
        _sweep(claims := private_folder(folders.data / "scratch"))
        self.readable = Path(tempfile.mkdtemp(prefix="treadle-", dir=parent)).resolve()
        self.private = private_folder(claims / self.readable.name)
        self._claim = (self.private / CLAIM).open("wb", buffering=0)
        fcntl.flock(self._claim, fcntl.LOCK_EX)
        self._claim.write(os.fsencode(self.readable))

    def spare(self) -> None:
        """Leave `readable` to the user if this process is killed."""
        os.pwrite(self._claim.fileno(), SPARED, 0)
        self._claim.truncate(len(SPARED))

    def close(self) -> None:
        with self._claim:
            delete_tree(self.readable)
            delete_tree(self.private)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _sweep(parent: Path) -> None:
    for private in parent.iterdir():
        with suppress(OSError), (private / CLAIM).open("r+b") as claim:
            fcntl.flock(claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if named := os.fsdecode(claim.read()):  # an empty claim is about to be locked
                if Path(named).name == private.name:
                    delete_tree(Path(named))
                delete_tree(private)


def delete_tree(folder: Path) -> None:
    """Remove `folder`, even if a program such as Go has left folders in it that their owner may not write to."""
    shutil.rmtree(folder, ignore_errors=True)
    if folder.is_dir() and not folder.is_symlink():
        for inner in (Path(parent, name) for parent, names, _ in os.walk(folder) for name in names):
            with suppress(OSError):
                if not inner.is_symlink():
                    inner.chmod(0o700)
        shutil.rmtree(folder, ignore_errors=True)
