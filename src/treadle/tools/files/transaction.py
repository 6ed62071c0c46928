"""Changes several files wholly or not at all, through a full disk or a crash.

A file is written in place, which keeps its inode, links, mode, owner and attributes. That is not atomic, so the steps
and the old contents first go to a private rescue file. Whoever finds one that no process holds takes the steps back.
"""

from __future__ import annotations

import fcntl
import os
import stat
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from treadle.base.config.folders import write_private
from treadle.base.descriptors import sync
from treadle.base.diff import common_length
from treadle.kernel.errors import ToolError
from treadle.tools.files.document import invisibles, readable

if TYPE_CHECKING:
    from treadle.sandbox.runner_client import SandboxFiles

MAX_FILE_BYTES = 64 << 20
VERSION = 1
_one_at_a_time = threading.Lock()
"""The lock that keeps one sub-agent from writing between another's check and its write."""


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
    entries = [entry.rstrip("/") for entry in disk.list(folder)[:5000]] if status(disk, folder) else []
    beside = {entry.lower(): entry for entry in entries if entry != last}
    if close := get_close_matches(last.lower(), beside, n=1, cutoff=0.75):
        meant = os.path.join(os.path.dirname(name), readable(beside[close[0]]))
        return ToolError(f"{name} does not exist. Did you mean {meant}?{invisibles(meant, 'That name')}")
    return ToolError(f"{name} does not exist. To see what does, read its folder or `.`.")


class MakeFolder(msgspec.Struct, frozen=True, tag=True):
    path: str

    def take(self, disk: SandboxFiles) -> None:
        with suppress(FileExistsError):
            disk.mkdir(self.path)

    def taken(self, disk: SandboxFiles) -> bool:
        return bool(status(disk, self.path))

    def take_back(self, disk: SandboxFiles) -> None:
        with suppress(OSError):  # it was never made, or someone has put a file in it
            disk.rmdir(self.path)


class Write(msgspec.Struct, frozen=True, tag=True):
    path: str
    before: bytes | None
    after: bytes
    mode: int | None = None

    def take(self, disk: SandboxFiles) -> None:
        with opened(disk, self.path, os.O_RDWR | (os.O_CREAT | os.O_EXCL if self.before is None else 0)) as file:
            if file.readall() != (self.before or b""):
                raise ToolError(f"{self.path} changed just now. Read it again.")
            if self.mode is not None:
                os.fchmod(file.fileno(), self.mode)
            _overwrite(file, self.after)

    def taken(self, disk: SandboxFiles) -> bool:
        return contents(disk, self.path) == self.after

    def take_back(self, disk: SandboxFiles) -> None:
        if (now := contents(disk, self.path)) is None or now == self.before:
            return
        written = common_length(now, self.after)
        if now != self.after and now[written:] != (self.before or b"")[written:]:
            raise ToolError(f"{self.path} has been changed by someone else.")
        if self.before is None:
            disk.unlink(self.path)
        else:
            with opened(disk, self.path, os.O_RDWR) as file:
                _overwrite(file, self.before)


class Move(msgspec.Struct, frozen=True, tag=True):
    """A rename. A deletion is a move aside too, until every step is taken, so that taking it back needs no space."""

    path: str
    target: str
    discard: bool = False

    def take(self, disk: SandboxFiles) -> None:
        if status(disk, self.target, follow=False):
            raise ToolError(f"{self.target} exists already.")
        disk.rename(self.path, self.target)

    def taken(self, disk: SandboxFiles) -> bool:
        return not status(disk, self.path, follow=False) and (self.discard or bool(status(disk, self.target)))

    def take_back(self, disk: SandboxFiles) -> None:
        if status(disk, self.target, follow=False):
            Move(self.target, self.path).take(disk)


FileOperation = MakeFolder | Write | Move


class Rescue(msgspec.Struct, frozen=True):
    version: int
    steps: list[FileOperation]


def commit(disk: SandboxFiles, steps: Sequence[FileOperation], rescue: Path) -> None:
    """Take every step, or raise with none taken."""
    with _one_at_a_time, open(os.open(rescue, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600), "r+b", buffering=0) as file:
        begun = 0
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
            _overwrite(file, msgspec.msgpack.encode(Rescue(VERSION, list(steps))))
            for step in steps:
                begun += 1
                step.take(disk)
        except BaseException as error:
            # A step that refused, or a move that failed, has changed nothing. A write that failed may have.
            refused = isinstance(error, ToolError | FileExistsError) or not isinstance(steps[begun - 1], Write)
            if problem := _take_back(disk, steps[: max(0, begun - refused)], rescue):
                raise ToolError(f"{error}. {problem}") from None
            raise
        _finish(disk, steps, rescue)


def recover(disk: SandboxFiles, rescues: Sequence[Path]) -> Iterator[str]:
    """Settle what a crash left half done, and say what was done about it."""
    for rescue in rescues:
        with suppress(OSError), _one_at_a_time, rescue.open("rb") as file:  # it is gone, or its writer is alive
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not (os.fstat(file.fileno()).st_nlink and (data := file.read())):
                continue
            try:
                steps = msgspec.msgpack.decode(data, type=Rescue).steps
            except msgspec.ValidationError:  # another version's
                continue
            except msgspec.DecodeError:  # cut short, so no step was taken
                rescue.unlink()
                continue
            if steps[-1].taken(disk):
                _finish(disk, steps, rescue)
            else:
                names = ", ".join([step.path for step in steps if not isinstance(step, MakeFolder)][:5])
                yield f"A change to {names} was interrupted. {_take_back(disk, steps, rescue) or 'It was taken back.'}"


def _finish(disk: SandboxFiles, steps: Sequence[FileOperation], rescue: Path) -> None:
    for step in steps:
        if isinstance(step, Move) and step.discard:
            with suppress(FileNotFoundError):
                disk.unlink(step.target)
    rescue.unlink()


def _take_back(disk: SandboxFiles, steps: Sequence[FileOperation], rescue: Path) -> str:
    """Take the steps back, and return what went wrong, if anything. The old contents are then left as plain files."""
    problems = []
    for step in reversed(steps):
        try:
            step.take_back(disk)
        except (OSError, ToolError) as error:
            problems.append(f"It could not be taken back in full: {error}")
            if isinstance(step, Write) and step.before is not None:
                copy = rescue.with_suffix("") / f"{len(problems)}-{os.path.basename(step.path)[-100:]}"
                write_private(copy, step.before)
                problems[-1] += f" The old contents are in {copy}."
    rescue.unlink()
    return " ".join(problems)


def _overwrite(file: FileIO, data: bytes) -> None:
    """Write the file anew. Truncating comes last, so that on a full disk the old blocks are there to be restored."""
    file.seek(0)
    rest = memoryview(data)
    while rest:
        rest = rest[file.write(rest) :]
    file.truncate()
    sync(file.fileno())
