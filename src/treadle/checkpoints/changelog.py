"""What the database says of the workspace: its tree as last scanned, and the record of who changed what."""

import os
import stat
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import product, starmap
from pathlib import Path
from typing import Literal, Self

import msgspec
from msgspec import Struct

from treadle.base.config.folders import Folders
from treadle.checkpoints import versions
from treadle.checkpoints.database import Database
from treadle.checkpoints.values import Point, Undo
from treadle.checkpoints.versions import ID_SIZE, NOT_COPIED, STAMP_SIZE, Edit, TreeEntry, Version, joined, pieces

REBUILDABLE = frozenset((
    "node_modules", "bower_components", "site-packages", "__pypackages__", "Pods", "DerivedData", "htmlcov", ".build",
    "__pycache__", ".mypy_cache", ".pytest_cache", ".ruff_cache", ".tox", ".nox", ".gradle", ".next", ".nuxt", ".turbo",
    ".parcel-cache", ".svelte-kit", ".angular", ".dart_tool", ".stack-work", ".zig-cache", ".pnpm-store", ".pixi",
))  # fmt: skip
"""The names of dependencies and caches. Not `build` and its kin, which people also give to their own work."""
_VIRTUAL_ENVIRONMENT = frozenset(
    ("pyvenv.cfg", "bin", "lib", "lib64", "include", "share", "etc", "man", ".gitignore", ".lock")
)

_FORGOTTEN = Version(stat.S_IFREG, versions.UNSEEN_FOLDER)
_EDIT = "edits.path, edits.old, edits.new, doubt, edits.id"


class StoredListing(Struct, frozen=True):
    """One folder's entries, in columns and in order of name, so that two comparisons show it unchanged."""

    whole: bool = False
    """False in a folder that is left out, where it holds only the paths that calls have named."""
    names: bytes = b""
    stamps: bytes = b""
    contents: bytes = b""

    @classmethod
    def of(cls, entries: dict[str, TreeEntry], *, whole: bool) -> Self:
        names = sorted(entries)
        ordered = [entries[name] for name in names]
        return cls(whole, encoded(names), b"".join([e.stamp for e in ordered]), b"".join([e.content for e in ordered]))

    def is_of(self, stamps: dict[str, bytes]) -> bool:
        return self.whole and self.stamps == b"".join(stamps.values()) and self.names == encoded(stamps)

    def entries(self) -> dict[str, TreeEntry]:
        entries = map(TreeEntry, pieces(self.stamps, STAMP_SIZE), pieces(self.contents, ID_SIZE))
        return dict(zip(os.fsdecode(self.names).split("\0"), entries, strict=False))


def encoded(names: Iterable[str]) -> bytes:
    return os.fsencode("\0".join(names))


class TreeSnapshot:
    """The workspace as it was last scanned: one listing for each folder."""

    def __init__(self, database: Database) -> None:
        self._run = database.run

    def listing(self, folder: str) -> StoredListing | None:
        query = "SELECT whole, names, stamps, contents FROM folders WHERE path = ?"
        row = self._run(query, (os.fsencode(folder),)).fetchone()
        return StoredListing(*row) if row else None

    def covers(self, folder: str) -> bool:
        return bool((listing := self.listing(folder)) and listing.whole)

    def has_any(self, tags: Iterable[bytes]) -> bool:
        """Whether any content id has one of these tags."""
        return any(tag in ids[::ID_SIZE] for (ids,) in self._run("SELECT contents FROM folders") for tag in tags)

    def entries(self, folder: str) -> dict[str, TreeEntry]:
        return (self.listing(folder) or StoredListing()).entries()

    def lookup(self, paths: Iterable[str]) -> dict[str, TreeEntry]:
        """The entries of those that exist."""
        found: dict[str, TreeEntry] = {}
        for folder, names in by_folder(paths).items():
            entries = self.entries(folder)
            found |= {joined(folder, name): entries[name] for name in names if name in entries}
        return found

    def below(self, top: str) -> Iterator[tuple[str, TreeEntry]]:
        """Everything in a folder, at any depth."""
        for folder in (pending := [top]):
            for name, entry in self.entries(folder).items():
                yield joined(folder, name), entry
                if entry.content == versions.FOLDER:
                    pending.append(joined(folder, name))

    def keep(self, folder: str, listing: StoredListing) -> None:
        row = (os.fsencode(folder), listing.whole, listing.names, listing.stamps, listing.contents)
        self._run("REPLACE INTO folders VALUES (?, ?, ?, ?, ?)", row)

    def forget(self, folder: str) -> None:
        path = os.fsencode(folder)
        self._run("DELETE FROM folders WHERE path = ? OR (path > ? AND path < ?)", (path, path + b"/", path + b"0"))


def by_folder(paths: Iterable[str]) -> dict[str, set[str]]:
    """The names of the paths, grouped by folder. A folder comes before those in it."""
    names: dict[str, set[str]] = {}
    for folder, _, name in (path.rpartition("/") for path in paths):
        names.setdefault(folder, set()).add(name)
    return dict(sorted(names.items()))


class Coverage:
    """The rules for which folders are left out: git's own, Treadle's, and those that can be rebuilt."""

    def __init__(self, workspace: Path, folders: Folders, snapshot: TreeSnapshot, tracks: Callable[[str], bool]):
        self._workspace, self._snapshot, self._tracks = workspace, snapshot, tracks
        own = (folders.data / "checkpoints", folders.data, folders.cache)
        self._own = tuple(f"{p.relative_to(workspace)}/" for p in map(Path.resolve, own) if workspace in p.parents)
        self.on_demand = Path.home().resolve().is_relative_to(workspace)
        """Whether a folder is covered only once a call works there. A home folder is too much to copy."""

    def is_forbidden(self, path: str) -> bool:
        """Whether undo must never write there."""
        return "/.git/" in f"/{path}" or f"{path}/".startswith(self._own)

    def left_out(self, paths: Iterable[str]) -> dict[str, str]:
        """Each left-out folder that holds any of the paths, with the outermost such folder that it is or lies in."""
        tops: dict[str, str] = {}
        for folder in sorted(versions.folders_of(paths)):
            if top := tops.get(folder.rpartition("/")[0]):
                tops[folder] = top
            elif not self._snapshot.covers(folder) and self.leaves_out(folder):
                tops[folder] = folder
        return tops

    def leaves_out(self, folder: str, opened: int | None = None) -> bool:
        """Whether a folder is left out. Its descriptor, if it is `opened`, spares a walk down from the workspace."""
        # There are too many `__pycache__` folders to look each up in git's index.
        if (name := folder.rpartition("/")[2]) in (".git", "__pycache__") or f"{folder}/" in self._own:
            return True
        at = f"{self._workspace}/{folder}" if opened is None else "."
        return (name in REBUILDABLE or _says_it_is_rebuildable(at, opened)) and not self._tracks(folder)

    def was_rebuildable(self, folder: str) -> bool:
        """Whether a folder that was left out and is gone could be rebuilt, going by its name alone."""
        return folder.rpartition("/")[2] in (*REBUILDABLE, ".venv", "venv", "target")


def _says_it_is_rebuildable(folder: str, at: int | None) -> bool:
    """Whether a folder is tagged as a cache, or is a virtual environment with no project mixed into it."""
    with suppress(OSError):
        is_environment = os.access(f"{folder}/pyvenv.cfg", os.F_OK, dir_fd=at)
        if is_environment and _VIRTUAL_ENVIRONMENT.issuperset(os.listdir(at or folder)):
            return True
    return os.access(f"{folder}/CACHEDIR.TAG", os.F_OK, dir_fd=at)


class WriteWindow(Struct, frozen=True):
    """The time in which a call may write: while it runs, or for as long as a job that it started does."""

    turn: str
    step: str
    """The id of the reply that made the call."""
    thread: str
    named: tuple[bytes, ...] = ()
    exact: bool = False
    """Whether it changes only the paths that are `named`."""
    background: bool = False
    began_ns: int = 0
    observed: bool = False
    """Whether it writes only from the sandbox, where an observer claims each change."""
    declared: frozenset[bytes] = frozenset({b""})
    """The files and folders in which a change is plainly its own."""
    mentioned: frozenset[bytes] = frozenset()
    """The paths that it may well change, or not. A change there is its own if the text that it was `given` fits."""
    given: bytes = b""

    @property
    def paths(self) -> list[str]:
        return [os.fsdecode(path) for path in self.named]


class OpenWindow(Struct, frozen=True):
    id: int
    window: WriteWindow
    alive: bool
    own: bool


class IrreversibleEffect(Struct, frozen=True):
    """An effect that undo does not reverse. With a `content`, it is the blob `text`, once staged for `path`."""

    text: str
    path: str = ""
    content: bytes = b""


class Rewind(Struct, frozen=True):
    """An undo, or the redo that `reverses` one."""

    id: str
    point: Point
    conversation: bool
    turns: int
    """How many turns the thread had begun."""
    reverses: str = ""
    note: str = ""
    """What the model is told."""
    report: Undo | None = None
    """What the user is told, also by the undo that finishes this one after a kill."""


class ChangeLog:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._run, self._run_many = database.run, database.run_many

    # Write windows, which the schema calls acts

    def open(self, window: WriteWindow) -> int:
        row = (window.turn, window.step, self._database.owner, msgspec.msgpack.encode(window))
        return self._run("INSERT INTO acts VALUES (NULL, ?, ?, ?, ?, 0)", row).lastrowid or 0

    def open_windows(self) -> list[OpenWindow]:
        """The windows that are open, latest first."""
        rows = sorted(self._run("SELECT id, owner, details FROM acts WHERE owner IS NOT NULL"), reverse=True)
        database, decode = self._database, msgspec.msgpack.decode
        return [
            OpenWindow(id, decode(details, type=WriteWindow), database.is_alive(owner), owner == database.owner)
            for id, owner, details in rows
        ]

    def amend(self, id: int, window: WriteWindow) -> None:
        self._run("UPDATE acts SET details = ? WHERE id = ?", (msgspec.msgpack.encode(window), id))

    def abandon(self, window: int) -> None:
        """Disown a window whose end could not be recorded, so that the next scan treats it as after a kill."""
        self._run("UPDATE acts SET owner = 'nobody' WHERE id = ? AND owner IS NOT NULL", (window,))

    def close(self, window: int) -> None:
        self._run("UPDATE acts SET owner = NULL, details = NULL WHERE id = ?", (window,))
        unused = """NOT pruned AND NOT EXISTS (SELECT 1 FROM edits WHERE act = acts.id)
            AND NOT EXISTS (SELECT 1 FROM remarks WHERE act = acts.id)"""
        self._run(f"DELETE FROM acts WHERE id = ? AND {unused}", (window,))

    def windows_of(self, turn: str) -> list[tuple[int, str]]:
        """The id of each of a turn's windows, with its step."""
        return self._run("SELECT id, step FROM acts WHERE turn = ?", (turn,)).fetchall()

    def any_pruned(self, windows: Sequence[int]) -> bool:
        return any(self._database.value("SELECT pruned FROM acts WHERE id = ?", window) for window in windows)

    def edits_of(self, turn: str) -> list[Edit]:
        return self.edits([window for window, _ in self.windows_of(turn)])

    def forget(self, thread: str, turns: Iterable[str]) -> None:
        """Drop a thread's records. Each path's first edit keeps its old version, for an older thread's start."""
        windows = sorted(window for turn in turns for window, _ in self.windows_of(turn))
        has_older_thread = bool(windows and self._database.value("SELECT 1 FROM acts WHERE id < ?", windows[0]))
        by_its_rewinds = f"""SELECT DISTINCT {_EDIT} FROM edits
            JOIN rewinds ON thread = ? AND act IS NULL JOIN moves ON rewind = rewinds.id AND moves.path = edits.path
            WHERE moves.old IS edits.old AND moves.new IS edits.new"""
        seen = set()
        for edit in (*self.edits(windows, undone_too=True), *starmap(_edit, self._run(by_its_rewinds, (thread,)))):
            stays = not edit.before or edit.before.is_folder or (has_older_thread and edit.path not in seen)
            seen.add(edit.path)
            row = (*_columns(Edit(edit.path, edit.before if stays else _FORGOTTEN, None)), edit.id)
            self._run("UPDATE edits SET act = NULL, path = ?, old = ?, new = ?, undone = NULL WHERE id = ?", row)
        self._run_many("DELETE FROM remarks WHERE act = ?", zip(windows))
        self._run_many("DELETE FROM acts WHERE id = ?", zip(windows))
        self._run("DELETE FROM moves WHERE rewind IN (SELECT id FROM rewinds WHERE thread = ?)", (thread,))
        self._run("DELETE FROM rewinds WHERE thread = ?", (thread,))

    # Edits

    def add(self, edits: Iterable[tuple[int | None, Edit]]) -> None:
        """Record edits, each with the window that made it, or None for the user's."""
        now = time.time()
        rows = ((now, window, *_columns(edit), edit.doubt) for window, edit in edits)
        self._run_many("INSERT INTO edits VALUES (NULL, ?, ?, ?, ?, ?, ?, NULL)", rows)

    def edits(self, windows: Sequence[int], *, undone_too: bool = False) -> list[Edit]:
        query = f"SELECT {_EDIT} FROM edits WHERE act = ? AND (? OR undone IS NULL)"
        rows = (row for window in windows for row in self._run(query, (window, undone_too)))
        return sorted(starmap(_edit, rows), key=lambda edit: edit.id)

    def resolve(self, window: int, doubt: str, verdicts: Mapping[str, str]) -> None:
        """Give each of a window's edits with this doubt the verdict on its path. With none it is the user's."""
        for id, path in self._run("SELECT id, path FROM edits WHERE act = ? AND doubt = ?", (window, doubt)).fetchall():
            now = verdicts.get(os.fsdecode(path))
            self._run("UPDATE edits SET act = ?, doubt = ? WHERE id = ?", (None if now is None else window, now, id))

    def replace_contents(self, copies: dict[bytes, bytes]) -> None:
        """Point the records of contents that had no copy to the copies that have now been made."""
        for table, side in product(("edits", "moves"), ("old", "new")):
            rows = self._run(f"SELECT rowid, {side} FROM {table} WHERE substr({side}, 5, 1) IN (?, ?)", NOT_COPIED)
            known = [(version[:4] + copies[version[4:]], row) for row, version in rows if version[4:] in copies]
            self._run_many(f"UPDATE {table} SET {side} = ? WHERE rowid = ?", known)

    def edits_after(self, id: int) -> list[Edit]:
        """The edits after this one, whoever made them."""
        return [_edit(*row) for row in self._run(f"SELECT {_EDIT} FROM edits WHERE id > ? ORDER BY id", (id,))]

    def last_edit(self) -> int:
        return self._database.value("SELECT seq FROM sqlite_sequence WHERE name = 'edits'") or 0

    def add_effects(self, window: int, effects: Iterable[IrreversibleEffect]) -> None:
        rows = ((window, effect.text, os.fsencode(effect.path), effect.content) for effect in effects)
        self._run_many("INSERT INTO remarks VALUES (?, ?, ?, ?)", rows)

    def effects(self, windows: Sequence[int]) -> list[IrreversibleEffect]:
        query = "SELECT text, path, content FROM remarks WHERE act = ?"
        rows = (row for window in windows for row in self._run(query, (window,)))
        return [IrreversibleEffect(text, os.fsdecode(path), content) for text, path, content in rows]

    # Rewinds

    def begin(self, thread: str, rewind: Rewind, moves: Iterable[Edit], undone: Iterable[int]) -> None:
        row = (rewind.id, time.time(), thread, msgspec.msgpack.encode(rewind))
        self._run("INSERT INTO rewinds VALUES (?, ?, ?, 'begun', ?)", row)
        self._run_many("INSERT INTO moves VALUES (?, ?, ?, ?)", ((rewind.id, *_columns(move)) for move in moves))
        self._run_many("UPDATE edits SET undone = ? WHERE id = ?", ((rewind.id, edit) for edit in undone))

    def latest(self, thread: str, status: Literal["begun", "done"]) -> Rewind | None:
        query = "SELECT details FROM rewinds WHERE thread = ? AND status = ? ORDER BY rowid DESC"
        details = self._database.value(query, thread, status)
        return msgspec.msgpack.decode(details, type=Rewind) if details else None

    def moves(self, rewind: str) -> list[Edit]:
        return [_edit(*row) for row in self._run("SELECT path, old, new FROM moves WHERE rewind = ?", (rewind,))]

    def withdraw(self, rewind: str, paths: Iterable[str]) -> None:
        """Drop the moves of these paths, which were never made."""
        rows = [(rewind, os.fsencode(path)) for path in paths]
        self._run_many("DELETE FROM moves WHERE rewind = ? AND path = ?", rows)
        self._run_many("UPDATE edits SET undone = NULL WHERE undone = ? AND path = ?", rows)

    def finish(self, rewind: Rewind) -> None:
        """Mark a rewind as finished. Only an undo is left `done`, so the latest that is can be redone."""
        self._run("UPDATE rewinds SET status = 'done' WHERE id = ?", (rewind.id,))
        if rewind.reverses:
            self._run("UPDATE rewinds SET status = 'reversed' WHERE id IN (?, ?)", (rewind.id, rewind.reverses))
            self._run("UPDATE edits SET undone = NULL WHERE undone = ?", (rewind.reverses,))


def _columns(edit: Edit) -> tuple[bytes, bytes | None, bytes | None]:
    old, new = (v.mode.to_bytes(4) + v.content if v else None for v in (edit.before, edit.after))
    return os.fsencode(edit.path), old, new


def _edit(path: bytes, before: bytes | None, after: bytes | None, doubt: str = "", id: int = 0) -> Edit:
    old, new = (Version(int.from_bytes(data[:4]), data[4:]) if data else None for data in (before, after))
    return Edit(os.fsdecode(path), old, new, doubt, id)
