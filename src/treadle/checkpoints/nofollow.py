"""Reaches into the workspace without following a link, since the agent may have planted one that leads out."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

DRAFT = ".treadle-undo-draft"
"""The name under which a file is written before it takes its place."""
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class Folder:
    """One folder of the workspace. It is opened only once something in it has to be read."""

    def __init__(self, root: Path, path: str) -> None:
        self.path = path
        self._root = root
        self._descriptor: int | None = None

    def open(self) -> int:
        """Its descriptor, which stays open until `close`."""
        if self._descriptor is None:
            self._descriptor = _open_folder(self._root, self.path)
        return self._descriptor

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)


def _open_folder(root: Path, folder: str, *, create: bool = False) -> int:
    descriptor = os.open(root, _FOLDER)
    for name in filter(None, folder.split("/")):
        parent = descriptor
        try:
            if create:
                with suppress(FileExistsError):
                    os.mkdir(name, dir_fd=parent)
            descriptor = os.open(name, _FOLDER, dir_fd=parent)
        finally:
            os.close(parent)
    return descriptor


@contextmanager
def inside(root: Path, folder: str, *, create: bool = False) -> Iterator[int]:
    descriptor = _open_folder(root, folder, create=create)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def folders_above(path: str) -> Iterator[str]:
    """Nearest first, without the workspace itself."""
    while path := path.rpartition("/")[0]:
        yield path


def joined(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name
