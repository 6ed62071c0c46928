"""Remembered answers: for a thread in memory, and for a project or for good in the user's own data."""

import fcntl
import os
import threading
from pathlib import Path
from typing import Literal

import msgspec

from treadle.base.config.folders import Folders, private_folder, write_private
from treadle.kernel.errors import ConfigError

Reach = Literal["thread", "project", "always"]
VERSION = 1


class Grant(msgspec.Struct, frozen=True):
    """A remembered answer. One that is not `allowed` denies."""

    rule: str
    reach: Reach
    allowed: bool = True


class _Saved(msgspec.Struct, frozen=True):
    version: int
    grants: dict[str, tuple[Grant, ...]] = {}
    """By workspace. Those that hold everywhere are under the empty name."""


class Grants:
    """The remembered answers of one workspace. Without `folders`, as in most programs, all stay in memory."""

    def __init__(self, folders: Folders | None, workspace: Path) -> None:
        self._file = folders.data / "grants.json" if folders else None
        self._project = os.fsencode(workspace).decode(errors="backslashreplace")
        self._in_memory: tuple[Grant, ...] = ()
        self._changing = threading.Lock()

    def all(self) -> list[Grant]:
        """Every one, with what another Treadle has saved meanwhile."""
        saved = self._saved()
        return [*self._in_memory, *saved.get(self._project, ()), *saved.get("", ())]

    def set(self, grant: Grant, *, present: bool) -> None:
        """Add or remove one."""

        def changed(grants: tuple[Grant, ...]) -> tuple[Grant, ...]:
            return tuple(dict.fromkeys((*grants, grant))) if present else tuple(g for g in grants if g != grant)

        if grant.reach == "thread" or not self._file:
            with self._changing:
                self._in_memory = changed(self._in_memory)
            return
        key = self._project if grant.reach == "project" else ""
        folder = os.open(private_folder(self._file.parent), os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            grants = self._saved()
            saved = _Saved(VERSION, grants | {key: changed(grants.get(key, ()))})
            write_private(self._file, msgspec.json.format(msgspec.json.encode(saved)) + b"\n")
        finally:
            os.close(folder)

    def _saved(self) -> dict[str, tuple[Grant, ...]]:
        try:
            saved = self._file and msgspec.json.decode(self._file.read_text("utf-8-sig"), type=_Saved)
        except FileNotFoundError:
            return {}
        except (OSError, ValueError) as error:  # going on without it would lose its denials
            raise ConfigError(f"Cannot read the saved answers in {self._file}: {error}. Fix or delete it.") from None
        if saved and saved.version > VERSION:
            raise ConfigError(f"{self._file} is from a newer Treadle. Upgrade, or delete it.")
        return saved.grants if saved else {}
