"""Reads the user's repository. It writes nothing there, and runs no program that the repository names."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

_SKIP = 1 << 20
_PATIENCE = 60
"""Seconds. Git waits for ever on a pipe that is named `.gitattributes`."""


class Git:
    def __init__(self, workspace: Path, folder: Path | None = None) -> None:
        self.workspace = workspace
        self.folder = folder or workspace / ".git"
        if self.folder.is_file():  # in a linked worktree or a submodule, it says where the folder is
            self.folder = workspace / os.fsdecode(self.folder.read_bytes()).removeprefix("gitdir:").strip()

    def run(self, *words: str, input: bytes = b"") -> bytes | None:
        """What a command that only reads prints, or None if it fails."""
        from subprocess import TimeoutExpired

        from treadle.base.git import run_git

        with suppress(OSError, TimeoutExpired):
            top = self.workspace
            done = run_git(*self._where, *words, cwd=top, writable=[top], input=input, timeout=_PATIENCE)
            return None if done.returncode else done.stdout
        return None

    def blobs(self, ids: Sequence[bytes], largest: int) -> Iterator[bytes | None]:
        """The bytes of each, or None for one that is gone or too large."""
        answered = 0
        if ids:
            from subprocess import DEVNULL

            from treadle.base.git import start_git

            words, top = (*self._where, "cat-file", "--batch"), self.workspace
            with suppress(OSError), start_git(*words, cwd=top, writable=[top], stderr=DEVNULL) as git:
                assert git.stdin and git.stdout
                for id in ids:
                    git.stdin.write(lines_of([id]))
                    git.stdin.flush()
                    header = git.stdout.readline().split()
                    yield _body(git.stdout, int(header[2]), largest) if len(header) == 3 else None
                    answered += 1
        yield from [None] * (len(ids) - answered)

    def staged(self) -> dict[str, bytes]:
        """The blob of each file that is staged and not committed."""
        has_commit = self.run("rev-parse", "--verify", "HEAD") is not None
        base = "HEAD" if has_commit else (self.run("hash-object", "-t", "tree", "--stdin") or b"").decode().strip()
        words = ("diff-index", "--cached", "-z", "--no-renames", "--ignore-submodules", "--diff-filter=AMT", base, "--")
        fields = (self.run(*words) or b"").split(b"\0")
        pairs = zip(fields[::2], fields[1::2], strict=False)
        return {os.fsdecode(path): bytes.fromhex(about.split()[3].decode()) for about, path in pairs}

    @property
    def _where(self) -> tuple[str, str]:
        return f"--git-dir={self.folder}", f"--work-tree={self.workspace}"


def _body(output: IO[bytes], size: int, largest: int) -> bytes | None:
    if size <= largest:
        return output.read(size + 1)[:-1]
    for start in range(0, size + 1, _SKIP):
        output.read(min(_SKIP, size + 1 - start))
    return None


def lines_of(ids: Sequence[bytes]) -> bytes:
    return "".join(f"{id.hex()}\n" for id in ids).encode()
