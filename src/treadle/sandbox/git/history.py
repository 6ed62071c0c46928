"""Tells the versions of a protected file that came from the user, or from a remote, from those that a command made."""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from treadle.base.config.folders import private_folder
from treadle.base.git import run_git

_EVERY_TIP = ("--all", "--reflog")
_CONFLICT_MARKER = rb"([<=>|])\1{6}[^$`'\"\\;&|]*"


def lines_of(data: bytes) -> set[bytes]:
    return {line.removesuffix(b"\r") for line in data.split(b"\n")}


class History:
    """A repository's commits, as of the moment before a command runs. Contents are compared by line, to allow merges.

    Each commit in which a command brings in a line of its own leaves an empty file in `marks`, named after it.
    """

    def __init__(self, folder: str, workspace: str, marks: Path, is_remote: Callable[[str], bool]) -> None:
        self._folder, self._workspace, self._marks, self._is_remote = folder, workspace, marks, is_remote
        self._before = self._git("rev-list", "--no-walk", *_EVERY_TIP)
        self.seen = {b""}
        """The lines that were in protected files, which may be in no commit."""

    def holds(self, path: str) -> bool:
        return bool(self._git("rev-list", "-1", "--full-history", *_EVERY_TIP, "--", path))

    def vouches_for(self, path: str, data: bytes) -> bool:
        return all(re.fullmatch(_CONFLICT_MARKER, line) for line in lines_of(data) - self._users_lines([path]))

    def mark_new(self, paths: list[str], present: Iterable[bytes]) -> None:
        """Mark the commits that have appeared, and add to `paths` what is neither the user's nor `present` there."""
        if new := self._added(paths, re.sub(rb"(?m)^(?=.)", b"^", self._before), *_EVERY_TIP):
            known = self._users_lines(paths).union(*map(lines_of, present))
            for commit in (commit for commit, lines in new.items() if lines - known):
                (private_folder(self._marks) / commit).touch()

    def _users_lines(self, paths: list[str]) -> set[bytes]:
        remotes = re.findall(r"(?m)^(\S+)\t(.*) \(fetch\)", os.fsdecode(self._git("remote", "-v")))
        theirs = (f"--remotes={name}" for name, url in remotes if self._is_remote(url))
        added = self._added(paths, self._before, *theirs)
        return self.seen.union(*(lines for commit, lines in added.items() if not (self._marks / commit).exists()))

    def _added(self, paths: list[str], tips: bytes, *more: str) -> dict[str, set[bytes]]:
        """The lines that each commit adds to `paths`."""
        given = ("--stdin", "--", *paths)
        commits = self._git("rev-list", "--full-history", "--ignore-missing", *more, *given, input=tips)
        patches = commits and self._git("diff-tree", "--root", "--text", "-m", "-U0", *given, input=commits)
        _, *parts = re.split(rb"(?m)^([0-9a-f]{40,})$", patches)
        added: dict[str, set[bytes]] = {}
        for commit, patch in zip(parts[::2], parts[1::2], strict=True):
            added.setdefault(commit.decode(), set()).update(re.findall(rb"(?m)^\+(?!\+\+ )(.*?)\r?$", patch))
        return added

    def _git(self, *words: str, input: bytes = b"") -> bytes:
        words = ("--literal-pathspecs", f"--git-dir={self._folder}", *words)
        return run_git(*words, cwd=Path("/"), writable=[Path(self._workspace)], input=input, timeout=60).stdout
