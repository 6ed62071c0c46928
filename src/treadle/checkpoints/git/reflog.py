"""Says which commits, resets and checkouts a call made, by what HEAD's reflog gained meanwhile."""

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise

from treadle.checkpoints.git.repository import Git

_NO_COMMIT = "0" * 40
Move = tuple[str, str, str]
"""The old commit, the new one, and git's word on how."""


class Reflog:
    """The usual kind: a file that gains a line with each move."""

    def __init__(self, git: Git) -> None:
        self._git = git

    def length(self) -> int:
        try:
            return os.stat(self._git.folder / "logs/HEAD").st_size
        except OSError:
            return 0

    def moves_since(self, length: int) -> list[str]:
        moves = self._read_from(length) if self.length() > length else ()
        return [f"git {how} ({old[:7]} to {new[:7]})" for old, new, how in moves if old != new or "checkout" in how]

    def _read_from(self, length: int) -> Iterator[Move]:
        with (self._git.folder / "logs/HEAD").open("rb") as log:
            log.seek(length)
            for about, _, how in (line.decode(errors="replace").rstrip().partition("\t") for line in log):
                if len(words := about.split()) > 2:
                    yield words[0], words[1], how


class ReftableLog(Reflog):
    """Only git can read this kind, so it is asked whenever the list of tables has changed."""

    def __init__(self, git: Git) -> None:
        super().__init__(git)
        self._tables = b""
        self._count = 0

    def length(self) -> int:
        with suppress(OSError):
            if (tables := (self._git.folder / "reftable/tables.list").read_bytes()) != self._tables:
                self._tables = tables
                said = self._git.run("rev-list", "--walk-reflogs", "--count", "HEAD", "--")
                self._count = int(said or self._count)  # it fails on a branch with no commit
        return self._count

    def _read_from(self, length: int) -> Iterator[Move]:
        most = f"--max-count={self._count - length + 1}"
        # To show a signature, git would run the program that its config names.
        said = self._git.run("log", "--walk-reflogs", most, "--no-show-signature", "--format=%H %gs", "HEAD", "--")
        entries = [line.decode(errors="replace").partition(" ") for line in reversed((said or b"").splitlines())]
        for (old, _, _), (new, _, how) in pairwise(entries if length else [(_NO_COMMIT, "", ""), *entries]):
            yield old, new, how


def reflog_of(git: Git) -> Reflog:
    return ReftableLog(git) if (git.folder / "reftable").is_dir() else Reflog(git)
