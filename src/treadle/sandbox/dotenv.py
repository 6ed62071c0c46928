"""Stand-ins for `.env` files: the same keys, with no values."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from io import StringIO
from pathlib import Path

from treadle.base.config.folders import folder_key, private_folder
from treadle.base.git import users_git_folder
from treadle.base.inotify import OPEN, Inotify
from treadle.base.secrets import MAX_DOTENV_BYTES
from treadle.sandbox.repositories import config_values, users_configs
from treadle.sandbox.runner.rules import ancestors

PLACEHOLDER = "hidden-by-treadle"
_HEADING = "# A stand-in: Treadle hides this file's values."
# Git takes a stand-in for what its index has there, and fails if that is nothing. Other files pass unchanged.
_CLEAN = f"""if test "$(head -n 1 2>/dev/null < %f)" = "{_HEADING}"; then git cat-file blob :0:%f; else cat; fi"""
_FILTER = {"clean": _CLEAN, "smudge": "cat", "required": "true"}


def write_stand_in(file: str, stand_in: str) -> None:
    from dotenv.parser import parse_stream  # noqa: PLC0415 (slow, and many projects have no `.env`)

    text = ""
    with suppress(OSError), open(file, encoding="utf-8-sig", errors="replace") as real:
        text = real.read(MAX_DOTENV_BYTES)
    # The last line of an unquoted certificate parses as a name in mixed case, with nothing but `=` after it.
    bindings = [(each.key, each.value) for each in parse_stream(StringIO(text)) if each.value is not None]
    keys = [key for key, value in bindings if key and (value.strip("=") or key.isupper())]
    lines = [_HEADING, *(f"{key}={PLACEHOLDER}" for key in keys), ""]
    path, data = Path(stand_in), "\n".join(lines).encode()
    # To replace it would unmount it in the runners that are using it, and uncover the real file.
    private_folder(path.parent)
    path.write_bytes(data)


def keep_out_of_git(files: list[str], folder: str) -> dict[str, str]:
    """The settings under which git ignores `files`, and cannot be forced to stage their stand-ins.

    The files that the settings name are written in `folder`, and begin with the user's own.
    """
    names = sorted({os.path.relpath(file, top) for file in files for top in ancestors(file)})
    ignored = ["/" + re.sub(r"[\\*?[ ]", r"\\\g<0>", name) for name in names]
    config = {f"filter.{PLACEHOLDER}.{key}": value for key, value in _FILTER.items()}
    for key, name, lines in (
        ("excludesFile", "ignore", ignored),
        ("attributesFile", "attributes", [f".[eE][nN][vV]* filter={PLACEHOLDER}"]),
    ):
        data = b"\n".join([_users_own(key, name), *map(os.fsencode, lines), b""])
        (private_folder(Path(folder)) / name).write_bytes(data)
        config[f"core.{key}"] = f"{folder}/{name}"
    return config


def _users_own(key: str, default: str) -> bytes:
    """The file that the user's git settings name as `key`, or else the one called `default` in git's folder."""
    named = [f"{users_git_folder()}/{default}"]
    named += (value for config in users_configs() for value in config_values(config, "core", key))
    try:
        return Path(os.path.expanduser(named[-1])).read_bytes()
    except OSError:
        return b""


class HiddenDotenvs:
    """The `.env` files that any thread has hidden. Each is an empty file in `folder`, named after its path."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def add(self, files: Iterable[str]) -> None:
        for file in files:
            if not self.has(file):
                private_folder(self._folder)
                self._mark(file).touch(0o600)

    def discard(self, files: Iterable[str]) -> None:
        for file in filter(self.has, files):
            self._mark(file).unlink(missing_ok=True)

    def has(self, file: str) -> bool:
        return self._mark(file).exists()

    def _mark(self, file: str) -> Path:
        return self._folder / folder_key(Path(file))


class DotenvOpenWatcher(Inotify):
    """Notices that a stand-in was opened, which is the only sign of it when an app fails for want of real values."""

    def watch(self, stand_in: str) -> None:
        self.add_watch(stand_in, OPEN)

    def take(self) -> bool:
        """Whether one was opened since this was last asked."""
        return bool(list(self.events()))
