"""The one way in which Treadle runs git outside the sandbox, and where git keeps its files."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE, CompletedProcess, Popen

_SETTINGS = (
    "core.fsmonitor=false",
    "core.hooksPath=/dev/null",
    # A hook can also be named in the config, whatever that path is. These are the events of writing an index or a ref.
    "hook.post-index-change.enabled=false",
    "hook.reference-transaction.enabled=false",
)
_MAX_TEXT_BYTES = 1 << 20


def trusted_path(writable: Iterable[str | Path]) -> str:
    """The `PATH`, without the folders into which a command could have put a program."""
    roots = [root for root in writable if str(root) != "/"]
    places = [place for place in map(Path, os.get_exec_path()) if place.is_absolute()]
    trusted = [str(place) for place in places if not any(map(place.resolve().is_relative_to, roots))]
    return os.pathsep.join([*trusted, "/usr/bin"])


def start_git(*words: str, cwd: Path, writable: Iterable[Path], stderr: int = PIPE) -> Popen[bytes]:
    """Git with no hook, monitor or network, and taken from no folder that the agent can write to.

    A command that converts working files, such as `add` or `status`, would still run the repository's filters.
    Raises `FileNotFoundError` if there is no git.
    """
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")} | {
        "PATH": trusted_path(writable),
        "GIT_OPTIONAL_LOCKS": "0",
        # A partial clone fetches what it lacks, with a program that its config names.
        "GIT_NO_LAZY_FETCH": "1",
        "GIT_ALLOW_PROTOCOL": "file" if words[0] == "clone" else "none",
    }
    argv = ["git", "--no-replace-objects", *(word for setting in _SETTINGS for word in ("-c", setting)), *words]
    return Popen(argv, stdin=PIPE, stdout=PIPE, stderr=stderr, cwd=cwd, env=environment, start_new_session=True)


def run_git(
    *words: str, cwd: Path, writable: Iterable[Path], input: bytes = b"", timeout: float | None = None
) -> CompletedProcess[bytes]:
    """`start_git`, to its end. Raises `TimeoutExpired` once it has killed a git that took too long."""
    with start_git(*words, cwd=cwd, writable=writable) as git:
        try:
            output, errors = git.communicate(input, timeout)
        finally:
            git.kill()
    return CompletedProcess(git.args, git.returncode, output, errors)


def git_folder(top: str | Path) -> str | None:
    """The metadata folder of the working tree `top`. A linked worktree's or submodule's `.git` is a file naming it."""
    if os.path.isdir(dot_git := os.path.join(top, ".git")):
        return dot_git
    text = read_text(dot_git)
    return os.path.join(top, text.removeprefix("gitdir:").strip()) if text.startswith("gitdir:") else None


def users_git_folder() -> str:
    return os.path.join(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "git")


def read_text(file: str) -> str:
    """The start of one of git's text files, or nothing. It opens only a regular file, since a pipe would block."""
    with suppress(OSError):
        if Path(file).is_file():
            with open(file, "rb") as stream:
                return os.fsdecode(stream.read(_MAX_TEXT_BYTES)).replace("\0", "")
    return ""
