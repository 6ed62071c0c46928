"""Takes back one part of a thread's diff."""

from pathlib import Path

from treadle.base.git import run_git
from treadle.kernel.errors import TreadleError


def reverse(patch: str, workspace: Path, *, check: bool = False) -> None:
    """Apply a patch backwards, wholly or not at all. Git is kept from the repository, whose filters could run."""
    words = ("--git-dir=/dev/null", "apply", "--reverse", "--whitespace=nowarn", "--check" if check else "--apply")
    if (git := run_git(*words, cwd=workspace, writable=[workspace], input=patch.encode())).returncode:
        cause = git.stderr.decode(errors="replace").strip().removeprefix("error: ").partition("\n")[0]
        raise TreadleError(f"Nothing was reverted: the file has changed there since, or is not text ({cause}).")
