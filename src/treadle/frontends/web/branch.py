"""The changes that a thread's copy brought onto a branch. Its checkpoints went with the copy, so git is asked."""

import os
from pathlib import Path

from treadle import TreadleError
from treadle.base.diff import CUT, MAX_DIFF_CHARS
from treadle.base.git import run_git
from treadle.base.secrets import is_secret_path
from treadle.events import Diff


def branch_changes(workspace: Path, branch: str, base: str, part: slice) -> tuple[list[str], list[Diff]]:
    """The paths in which the branch differs from the commit `base`, and the diffs of a part of them."""

    def git(*words: str) -> bytes:
        if (done := run_git(*words, cwd=workspace, writable=[workspace])).returncode:
            raise TreadleError(f"The changes were landed on the branch {branch}, which the project no longer has.")
        return done.stdout

    def diff(name: bytes, path: str) -> Diff:
        if is_secret_path(path):
            return Diff(path, "A secret file, which is not shown\n")
        patch = git("diff-tree", "-p", *sides, "--", f":(literal){os.fsdecode(name)}").decode(errors="replace")
        return Diff(path, patch if len(patch) <= MAX_DIFF_CHARS else f"{patch[:MAX_DIFF_CHARS]}\n{CUT}")

    sides = base or git("hash-object", "-t", "tree", "--stdin").decode().strip(), f"refs/heads/{branch}"
    names = git("diff-tree", "-r", "--name-only", "-z", *sides).split(b"\0")[:-1]
    paths = [name.decode(errors="replace") for name in names]
    return paths, [*map(diff, names[part], paths[part])]
