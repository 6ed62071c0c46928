"""The file system as commands see it."""

import errno
import os
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from treadle.sandbox.runner_client import Runner

StrPath = str | os.PathLike[str]
FileKind = Literal["file", "folder", "link", "other"]
_KINDS: dict[str, FileKind] = {"f": "file", "d": "folder", "l": "link", "o": "other"}


class DirEntry(NamedTuple):
    name: str
    kind: FileKind


class SandboxFiles:
    """File operations inside the sandbox. Each raises `OSError` as its namesake in `os` does.

    A relative path starts at the thread's working folder.
    """

    def __init__(self, runner: Callable[[], Runner], cwd: StrPath, protects: Callable[[StrPath], bool]) -> None:
        self._runner = runner
        self._protects = protects
        self._cwd = cwd

    def open(self, path: StrPath, flags: int = os.O_RDONLY, mode: int = 0o666) -> int:
        """A real descriptor, which the caller closes. It is non-blocking, so that a named pipe cannot hang a tool."""
        if flags & os.O_CREAT:
            self._before_making(path)
        return self._ask("open", path, flags, mode)[1][0]

    def stat(self, path: StrPath, *, follow_symlinks: bool = True) -> os.stat_result:
        numbers = [int(word) for word in self._ask("stat" if follow_symlinks else "lstat", path)[0]]
        times = numbers[7:]
        return os.stat_result((*numbers[:7], *(ns // 10**9 for ns in times), *(ns / 1e9 for ns in times), *times))

    def list(self, path: StrPath) -> list[DirEntry]:
        return [DirEntry(word[1:], _KINDS[word[0]]) for word in self._ask("list", path)[0]]

    def resolve(self, path: StrPath) -> str:
        """The absolute path, with every link followed. It need not exist."""
        return self._ask("resolve", path)[0][0]

    def readlink(self, path: StrPath) -> str:
        return self._ask("readlink", path)[0][0]

    def mkdir(self, path: StrPath, mode: int = 0o777) -> None:
        self._before_making(path)
        self._ask("mkdir", path, mode)

    def rmdir(self, path: StrPath) -> None:
        self._ask("rmdir", path)

    def unlink(self, path: StrPath) -> None:
        self._ask("unlink", path)

    def rename(self, source: StrPath, target: StrPath) -> None:
        """Move `source`, replacing `target` if it exists."""
        self._before_making(target)
        self._ask("replace", source, os.path.join(self._cwd, target))

    def chmod(self, path: StrPath, mode: int) -> None:
        self._ask("chmod", path, mode)

    def _before_making(self, path: StrPath) -> None:
        """Refuse a protected path that does not exist yet, which no mount can cover."""
        if not os.path.lexists(whole := os.path.join(self._cwd, path)) and self._protects(whole):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), whole)

    def _ask(self, verb: str, path: StrPath, *more: object) -> tuple[Sequence[str], Sequence[int]]:
        with self._runner().worker() as worker:
            return worker.ask(verb, os.path.join(self._cwd, path), *more)
