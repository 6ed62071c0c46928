"""Follows a workspace that was renamed or moved, since what Treadle keeps of one is filed under its path."""

import os
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import chain
from pathlib import Path

import msgspec
from msgspec.structs import replace

from treadle.base.config.folders import Folders, folder_key, private_folder, write_private
from treadle.base.descriptors import locked
from treadle.journal.file import FileJournal, read_header
from treadle.kernel.errors import ConfigError, JournalError, ThreadBusy

FILED_BY_WORKSPACE = ("checkpoints/{}", "memory/{}.md", "history/{}.v1")
_AT_FDCWD, _STATX_BTIME, _BTIME = -100, 0x800, slice(80, 92)


class Place(msgspec.Struct, frozen=True):
    """Where a workspace was last seen, and the `marks` by which to know it elsewhere."""

    path: str
    marks: list[str]


def remember(folders: Folders, workspace: Path) -> None:
    """Note where the workspace is, unless threads have yet to follow it here, or to follow another away."""
    file, place = _file_of(folders, workspace), Place(str(workspace), marks(workspace))
    with suppress(OSError):
        if place.marks and _read(file) != place and not _pending(folders, workspace):
            write_private(file, msgspec.json.encode(place))


def follow(folders: Folders, workspace: Path) -> None:
    """If the workspace is new at this path and gone from another, bring its threads and checkpoints along.

    If it has taken the name of a folder that is now beside it, that one's leave first. While one of the threads is
    open, this moves nothing and raises `ThreadBusy`: a turn here would begin a second store.
    """
    if _pending(folders, workspace):
        with suppress(OSError, JournalError), locked(folders.data / "workspaces"):
            while move := _pending(folders, workspace):  # asked again, since another process may have been first
                _move(folders, *move)


def require_same(folders: Folders, cwd: Path, here: Path) -> None:
    """Raise if another folder has taken the path of a thread's `cwd`, unless the user is `here` in it."""
    place = next(filter(None, (_read(_file_of(folders, folder)) for folder in (cwd, *cwd.parents))), None)
    now = marks(Path(place.path)) if place and not here.is_relative_to(place.path) else None
    if place and now and set(now).isdisjoint(place.marks):
        raise ConfigError(
            f"{place.path} is no longer the folder that the thread worked in. "
            "Run this where that folder is now, or in the new one to go on there."
        )


def renamed(folder: Path, inode: str) -> Path | None:
    """The folder beside this path that has the inode which the path has lost. Unlike `marks`, it is quick."""
    with suppress(OSError):
        if str(folder.stat().st_ino) != inode:
            with os.scandir(folder.parent) as entries:
                return next((Path(entry.path) for entry in entries if str(entry.inode()) == inode), None)
    return None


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


def _pending(folders: Folders, workspace: Path) -> tuple[Path, Path] | None:
    """The old and the new path of a move to or from this one, which its threads have yet to follow."""
    place = _read(_file_of(folders, workspace))
    new = (place and renamed(workspace, place.marks[0].split()[0])) or workspace
    return (old, new) if (old := _earlier_place(folders, new)) else None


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


def _move(folders: Folders, old: Path, new: Path) -> None:
    """Each step can be repeated, and the old place is forgotten last, so the next start finishes what is cut short."""
    journals = dict(_journals(folders.data / "threads", old, new))
    for journal in reversed(journals):  # a parent before its sub-agents, since only it can be stopped
        try:
            with suppress(JournalError):
                FileJournal(journal).close()
        except ThreadBusy:
            raise ThreadBusy(
                f"{new} was moved from {old}, and its threads and undo cannot follow while thread {journal.stem} is "
                f"open. Close that, or run: treadle stop {journal.stem}"
            ) from None
    for pattern in FILED_BY_WORKSPACE:
        source, target = (folders.data / pattern.format(folder_key(path)) for path in (old, new))
        if source.is_file() and target.exists():
            write_private(target, b"".join(file.read_bytes().rstrip(b"\n") + b"\n" for file in (source, target)))
            source.unlink()
        elif source.exists() and not target.exists():
            source.rename(target)
    for journal, folder in journals.items():
        _move_journal(journal, private_folder(folder), old, new)
    _file_of(folders, old).rename(_file_of(folders, new))
    remember(folders, new)


def _journals(root: Path, old: Path, new: Path) -> Iterator[tuple[Path, Path]]:
    """The journals of each folder in the workspace, each with where it is to be filed."""
    for folder in root.glob("*/"):
        cwds = chain([old], _cwds(folder))
        if (cwd := next((cwd for cwd in cwds if folder_key(cwd) == folder.name), None)) and cwd.is_relative_to(old):
            target = root / folder_key(new / cwd.relative_to(old))
            for journal in [*folder.glob("agents/*.jsonl"), *folder.glob("*.jsonl")]:
                yield journal, target / journal.parent.relative_to(folder)


def _cwds(folder: Path) -> Iterator[Path]:
    for journal in folder.glob("*.jsonl"):
        with suppress(JournalError):  # a newer Treadle's thread must not hold the others back
            if header := read_header(journal):
                yield Path(header.cwd)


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
