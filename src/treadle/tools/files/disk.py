"""Whole files, as the sandbox lets one call see them."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from treadle.kernel.errors import ToolError
from treadle.tools.files.document import readable

if TYPE_CHECKING:
    from io import FileIO

    from treadle.sandbox.files import SandboxFiles

MAX_FILE_BYTES = 64 << 20


@contextmanager
def opened(disk: SandboxFiles, path: str, flags: int) -> Iterator[FileIO]:
    """An open regular file. Opening a pipe or a device neither blocks nor succeeds."""
    descriptor = disk.open(path, flags)
    try:
        if not stat.S_ISREG(mode := os.fstat(descriptor).st_mode):
            what = "a folder. Name a file in it" if stat.S_ISDIR(mode) else "not a regular file"
            raise ToolError(f"{path} is {what}.")
        with open(descriptor, "rb" if flags == os.O_RDONLY else "r+b", buffering=0, closefd=False) as file:
            yield file
    finally:
        os.close(descriptor)


def contents(disk: SandboxFiles, path: str) -> bytes | None:
    """The bytes of a file, or None if there is no such file."""
    try:
        with opened(disk, path, os.O_RDONLY) as file:
            if os.fstat(file.fileno()).st_size > MAX_FILE_BYTES:
                raise ToolError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MB. Use grep, or sed in the shell.")
            return file.readall()
    except FileNotFoundError:
        return None


def status(disk: SandboxFiles, path: str, *, follow: bool = True) -> os.stat_result | None:
    try:
        return disk.stat(path, follow_symlinks=follow)
    except FileNotFoundError:
        return None


def missing(disk: SandboxFiles, name: str, path: str) -> ToolError:
    """The error for a file that does not exist, with a similar name beside it if there is one."""
    from difflib import get_close_matches  # noqa: PLC0415

    folder, last = os.path.split(path)
    entries = disk.list(folder)[:5000] if status(disk, folder) else []
    beside = {entry.lower(): entry for entry, _ in entries if entry != last}
    if close := get_close_matches(last.lower(), beside, n=1, cutoff=0.75):
        meant = os.path.join(os.path.dirname(name), readable(beside[close[0]]))
        return ToolError(f"{name} does not exist. Did you mean {meant}?")
    return ToolError(f"{name} does not exist. To see what does, read its folder or `.`.")
