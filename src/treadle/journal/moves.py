"""Follows a workspace that was renamed or moved, since what Treadle keeps of one is filed under its path."""

import os
from contextlib import closing, suppress
from itertools import chain
from pathlib import Path

import msgspec
from msgspec.structs import replace

from treadle.base.config.folders import Folders, folder_key, private_folder, write_private
from treadle.journal.file import FileJournal, read_header
from treadle.kernel.errors import TreadleError

FILED_BY_WORKSPACE = ("checkpoints/{}", "memory/{}.md", "history/{}.v1")
_AT_FDCWD, _STATX_BTIME, _BTIME = -100, 0x800, slice(80, 92)


class Place(msgspec.Struct, frozen=True):
    """Where a workspace was last seen, and the `marks` by which to know it elsewhere."""

    path: str
    marks: list[str]


def remember(folders: Folders, workspace: Path) -> None:
    """Note where the workspace is, unless its threads have yet to follow it here."""
    file, place = _file_of(folders, workspace), Place(str(workspace), marks(workspace))
    with suppress(OSError):
        if place.marks and not _earlier_place(folders, workspace) and _read(file) != place:
            write_private(file, msgspec.json.encode(place))


def follow(folders: Folders, workspace: Path) -> None:
    """If the workspace is new at this path and gone from another, bring its threads and checkpoints along."""
    # Each step can be repeated, and the old place is forgotten last, so the next start finishes what is cut short.
    if old := _earlier_place(folders, workspace):
        with suppress(OSError, TreadleError):
            _move_threads(folders.data / "threads", old, workspace)
            for pattern in FILED_BY_WORKSPACE:
                source, target = (folders.data / pattern.format(folder_key(path)) for path in (old, workspace))
                if source.exists() and not target.exists():
                    source.rename(target)
            _file_of(folders, old).rename(_file_of(folders, workspace))
            remember(folders, workspace)


def marks(folder: Path) -> list[str]:
    """What a move leaves alone and no other folder has: its inode with its birth, and when its repository was made.

    Inodes alone are soon reused. Only the second mark lasts a move to another disk, and a backup shares it.
    """
    import ctypes  # noqa: PLC0415 - slow, and this module loads before the first request

    found = []
    with suppress(OSError):
        status, extended = folder.stat(), ctypes.create_string_buffer(256)
        if statx := getattr(ctypes.CDLL(None), "statx", None):
            statx(_AT_FDCWD, os.fsencode(folder), 0, _STATX_BTIME, extended)
        if birth := getattr(status, "st_birthtime", None) or int.from_bytes(extended.raw[_BTIME]):
            found.append(f"{status.st_ino} {birth}")
        if (made := (folder / ".git/description").stat().st_mtime_ns) % 1_000_000_000:  # archives have round times
            found.append(f"git {made}")
    return found


def _earlier_place(folders: Folders, workspace: Path) -> Path | None:
    if os.path.exists(own := _file_of(folders, workspace)) or not (files := [*own.parent.glob("*.json")]):
        return None
    wanted = set(marks(workspace))
    alike = (Path(place.path) for place in map(_read, files) if place and wanted.intersection(place.marks))
    return next((old for old in alike if wanted.isdisjoint(marks(old))), None)


def _read(file: Path) -> Place | None:
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(file.read_bytes(), type=Place)
    return None


def _file_of(folders: Folders, workspace: Path) -> Path:
    return folders.data / "workspaces" / f"{folder_key(workspace)}.json"


def _move_threads(root: Path, old: Path, new: Path) -> None:
    """Refile the threads of each folder in the workspace. Raises `ThreadBusy` at one that is still open."""
    for folder in [*root.iterdir()]:
        cwds = chain([old], (Path(header.cwd) for header in map(read_header, folder.glob("*.jsonl")) if header))
        if (cwd := next((cwd for cwd in cwds if folder_key(cwd) == folder.name), None)) and cwd.is_relative_to(old):
            target = root / folder_key(new / cwd.relative_to(old))
            for journal in [*folder.glob("agents/*.jsonl"), *folder.glob("*.jsonl")]:
                _move_journal(journal, private_folder(target / journal.parent.relative_to(folder)), old, new)


def _move_journal(journal: Path, folder: Path, old: Path, new: Path) -> None:
    with closing(FileJournal(journal)):
        for file in set(journal.parent.glob(f"{journal.stem}.*")) - {journal}:
            file.rename(folder / file.name)
        status, (first, _, records) = journal.stat(), journal.read_bytes().partition(b"\n")
        if (header := read_header(journal)) and (cwd := Path(header.cwd)).is_relative_to(old):
            first = msgspec.json.encode(replace(header, cwd=str(new / cwd.relative_to(old))))
        write_private(moved := folder / journal.name, first + b"\n" + records)
        os.utime(moved, ns=(status.st_atime_ns, status.st_mtime_ns))  # which orders the threads
        journal.unlink()
