"""Reads the user's repository. It writes nothing there, and runs no program that the repository names."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import IO, TYPE_CHECKING

if TYPE_CHECKING:
    from subprocess import Popen

_SAFELY = ("--no-replace-objects", "-c", "core.fsmonitor=false", "-c", "core.hooksPath=/dev/null")
_OFFLINE = {"GIT_OPTIONAL_LOCKS": "0", "GIT_NO_LAZY_FETCH": "1", "GIT_ALLOW_PROTOCOL": "none"}
_SKIP = 1 << 20


class Git:
    def __init__(self, workspace: Path) -> None:
        self.workspace = workspace

    @cached_property
    def folder(self) -> Path:
        """In a linked worktree or a submodule, `.git` is a file that says where it is."""
        if (marker := self.workspace / ".git").is_file():
            return self.workspace / os.fsdecode(marker.read_bytes()).removeprefix("gitdir:").strip()
        return marker

    def run(self, *words: str, input: bytes = b"") -> bytes | None:
        """What a command that only reads prints, or None if it fails."""
        with suppress(OSError), self._start(*words) as git:
            output, _ = git.communicate(input)
            return None if git.returncode else output
        return None

    def blobs(self, ids: Sequence[bytes], largest: int) -> Iterator[bytes | None]:
        """The bytes of each, or None for one that is gone or too large."""
        answered = 0
        if ids:
            with suppress(OSError), self._start("cat-file", "--batch") as git:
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

    def log_size(self) -> int:
        try:
            return os.stat(self.folder / "logs/HEAD").st_size
        except OSError:
            return 0

    def moves_since(self, log_size: int) -> list[str]:
        """Each commit, reset or checkout that the reflog has gained."""
        if self.log_size() <= log_size:
            return []
        with (self.folder / "logs/HEAD").open("rb") as log:
            log.seek(log_size)
            lines = [line.decode(errors="replace").rstrip().partition("\t") for line in log]
        entries = [(*about.split()[:2], what) for about, _, what in lines if about.count(" ") > 1]
        return [
            f"git {what} ({old[:7]} to {new[:7]})" for old, new, what in entries if old != new or "checkout" in what
        ]

    def _start(self, *words: str) -> Popen[bytes]:
        from subprocess import DEVNULL, PIPE, Popen

        environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")} | _OFFLINE
        # The agent can write to a folder such as `.venv/bin`, so no program comes from there.
        places = [place for place in map(Path, os.get_exec_path()) if place.is_absolute()]
        environment["PATH"] = os.pathsep.join(str(p) for p in places if not p.resolve().is_relative_to(self.workspace))
        command = ["git", *_SAFELY, f"--git-dir={self.folder}", f"--work-tree={self.workspace}", *words]
        return Popen(
            command,
            stdin=PIPE,
            stdout=PIPE,
            stderr=DEVNULL,
            cwd=self.workspace,
            env=environment,
            start_new_session=True,
        )


def _body(output: IO[bytes], size: int, largest: int) -> bytes | None:
    if size <= largest:
        return output.read(size + 1)[:-1]
    for start in range(0, size + 1, _SKIP):
        output.read(min(_SKIP, size + 1 - start))
    return None


def lines_of(ids: Sequence[bytes]) -> bytes:
    return "".join(f"{id.hex()}\n" for id in ids).encode()
