"""Remembered answers: for a thread in memory, and for a project or for good in the user's own data."""

import fcntl
import os
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import msgspec

from treadle.base.config.folders import Folders, private_folder, stamp_of, write_private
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
        self._in_memory: dict[Grant, None] = {}
        self._read: tuple[object, _Saved] = (None, _Saved(VERSION))

    def all(self) -> list[Grant]:
        """Every one, with what another Treadle has saved meanwhile."""
        saved = self._saved().grants
        return [*self._in_memory, *saved.get(self._project, ()), *saved.get("", ())]

    def add(self, grant: Grant) -> None:
        if grant.reach == "thread" or not self._file:
            self._in_memory[grant] = None
        else:
            self._change(self._file, grant.reach, lambda grants: tuple(dict.fromkeys((*grants, grant))))

    def remove(self, grant: Grant) -> None:
        if grant.reach == "thread" or not self._file:
            self._in_memory.pop(grant, None)
        else:
            self._change(self._file, grant.reach, lambda grants: tuple(other for other in grants if other != grant))

    def _change(self, file: Path, reach: Reach, change: Callable[[tuple[Grant, ...]], tuple[Grant, ...]]) -> None:
        key = self._project if reach == "project" else ""
        folder = os.open(private_folder(file.parent), os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            grants = self._saved().grants
            saved = _Saved(VERSION, grants | {key: change(grants.get(key, ()))})
            write_private(file, msgspec.json.format(msgspec.json.encode(saved)) + b"\n")
        finally:
            os.close(folder)

    def _saved(self) -> _Saved:
        if not self._file:
            return _Saved(VERSION)
        try:
            if (stamp := stamp_of(self._file)) is None or stamp != self._read[0]:
                self._read = stamp, msgspec.json.decode(self._file.read_text("utf-8-sig"), type=_Saved)
        except FileNotFoundError:
            return _Saved(VERSION)
        except (OSError, ValueError) as error:  # going on without it would lose its denials
            raise ConfigError(
                f"Cannot read the remembered answers in {self._file}: {error}. Fix or delete it."
            ) from None
        if self._read[1].version > VERSION:
            raise ConfigError(f"{self._file} is from a newer Treadle. Upgrade, or delete it.")
        return self._read[1]
