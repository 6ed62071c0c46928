"""The record of who changed what: the agent's write windows, every edit seen, and each undo and redo."""

import os
import time
from collections.abc import Iterable, Sequence
from itertools import starmap
from typing import Literal

import msgspec
from msgspec import Struct

from treadle.checkpoints.database import Database
from treadle.checkpoints.values import Point
from treadle.checkpoints.versions import FORGOTTEN, Edit, packed, unpacked

_EDIT = "edits.path, edits.old, edits.new, doubt, edits.id"


class WriteWindow(Struct, frozen=True):
    """The time in which a call may write: while it runs, or for as long as a job that it started does."""

    turn: str
    step: str
    """The id of the reply that made the call."""
    thread: str
    named: tuple[bytes, ...] = ()
    exact: bool = False
    """Whether it changes only the paths that are `named`."""
    command: str = ""
    background: bool = False
    began_ns: int = 0

    @property
    def paths(self) -> list[str]:
        """The paths that the call names."""
        return [os.fsdecode(path) for path in self.named]


class OpenWindow(Struct, frozen=True):
    id: int
    window: WriteWindow
    alive: bool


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
        return [
            OpenWindow(id, msgspec.msgpack.decode(details, type=WriteWindow), self._database.is_alive(owner))
            for id, owner, details in rows
        ]

    def close(self, window: int) -> None:
        self._run("UPDATE acts SET owner = NULL, details = NULL WHERE id = ?", (window,))
        unused = """NOT pruned AND NOT EXISTS (SELECT 1 FROM edits WHERE act = acts.id)
            AND NOT EXISTS (SELECT 1 FROM remarks WHERE act = acts.id)"""
        self._run(f"DELETE FROM acts WHERE id = ? AND {unused}", (window,))

    def abandon(self, window: int) -> None:
        """Disown a window whose end could not be recorded, so that the next scan treats it as after a kill."""
        self._run("UPDATE acts SET owner = 'nobody' WHERE id = ? AND owner IS NOT NULL", (window,))

    def windows_of(self, turn: str) -> list[tuple[int, str]]:
        """The id of each of a turn's windows, with its step."""
        return self._run("SELECT id, step FROM acts WHERE turn = ?", (turn,)).fetchall()

    def any_pruned(self, windows: Sequence[int]) -> bool:
        return any(self._database.value("SELECT pruned FROM acts WHERE id = ?", window) for window in windows)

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
            row = (packed(edit.before if stays else FORGOTTEN), edit.id)
            self._run("UPDATE edits SET act = NULL, old = ?, new = NULL, undone = NULL WHERE id = ?", row)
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

    def begin(self, thread: str, rewind: Rewind, moves: Iterable[Edit]) -> None:
        row = (rewind.id, time.time(), thread, msgspec.msgpack.encode(rewind))
        self._run("INSERT INTO rewinds VALUES (?, ?, ?, 'begun', ?)", row)
        self._run_many("INSERT INTO moves VALUES (?, ?, ?, ?)", ((rewind.id, *_columns(move)) for move in moves))

    def latest(self, thread: str, status: Literal["begun", "done"]) -> Rewind | None:
        query = "SELECT details FROM rewinds WHERE thread = ? AND status = ? ORDER BY rowid DESC"
        details = self._database.value(query, thread, status)
        return msgspec.msgpack.decode(details, type=Rewind) if details else None

    def moves(self, rewind: str) -> list[Edit]:
        return [_edit(*row) for row in self._run("SELECT path, old, new FROM moves WHERE rewind = ?", (rewind,))]

    def mark_undone(self, edits: Iterable[Edit], rewind: str) -> None:
        self._run_many("UPDATE edits SET undone = ? WHERE id = ?", ((rewind, edit.id) for edit in edits))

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
    return os.fsencode(edit.path), packed(edit.before), packed(edit.after)


def _edit(path: bytes, before: bytes | None, after: bytes | None, doubt: str = "", id: int = 0) -> Edit:
    return Edit(os.fsdecode(path), unpacked(before), unpacked(after), doubt, id)
