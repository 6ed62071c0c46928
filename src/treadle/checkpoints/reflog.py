"""Follows a repository's HEAD, stash and unfinished operations, and records each step in order with the windows."""

import os
from collections.abc import Iterator, Sequence
from typing import Literal

import msgspec
from msgspec import Struct

from treadle.base.config.folders import stamp_of
from treadle.base.git import read_text
from treadle.checkpoints.database import Database
from treadle.checkpoints.git import Git

OPERATIONS = {
    "rebase-merge": "rebase", "rebase-apply": "rebase", "MERGE_HEAD": "merge", "CHERRY_PICK_HEAD": "cherry-pick",
    "REVERT_HEAD": "revert",
}  # fmt: skip
SWITCH = "checkout: moving from "
MAX_ENTRIES = 2000


class GitStep(Struct, frozen=True):
    """HEAD moving from the commit `old` to `new`, the stash gaining `new` or losing `old`, or an operation stopping."""

    kind: Literal["head", "stash", "unfinished"]
    how: str
    """Git's own words."""
    old: str = ""
    new: str = ""

    @property
    def branches(self) -> list[str]:
        """For a switch, the branch or commit that it left and the one that it took up."""
        return self.how.removeprefix(SWITCH).split(" to ") if self.how.startswith(SWITCH) else []

    @property
    def is_plain_commit(self) -> bool:
        """Whether it only recorded the working files. The commit that ends a merge holds what git wrote, too."""
        return self.how.partition(":")[0] in ("commit", "commit (amend)", "commit (initial)")

    def describe(self) -> str:
        commits = f" ({self.old[:7] or 'nothing'} to {self.new[:7] or 'nothing'})" if self.kind == "head" else ""
        return f"git {self.how}{commits}"


class Position(Struct):
    """Where a repository stood when it was last read."""

    stamps: str = ""
    branch: str = ""
    commit: str = ""
    entry: str = ""
    """The reflog's latest. A count or an offset would not outlast `git gc`."""
    stashes: list[str] = []
    operation: str = ""


class GitLog:
    """The store's record of git's steps. Git is run only when one of the files that a step writes has changed."""

    def __init__(self, database: Database, git: Git) -> None:
        self._database, self._git = database, git

    @property
    def position(self) -> Position:
        return msgspec.msgpack.decode(note, type=Position) if (note := self._database.note("git")) else Position()

    def catch_up(self, window: int | None = None) -> list[str]:
        """Record the steps since the last call, as the agent's if they were made in a `window`. Describes its moves."""
        folder, was = self._git.folder, self.position
        shared = f"{folder}/{read_text(f'{folder}/commondir').strip()}"
        own = (f"{folder}/{name}" for name in ("HEAD", "logs/HEAD", "index", "reftable/tables.list", *OPERATIONS))
        stashes = [*map(stamp_of, (f"{shared}/logs/refs/stash", f"{shared}/reftable/tables.list"))]
        if (stamps := repr([*map(stamp_of, own), stashes])) == was.stamps:
            return []
        now = Position(stamps, read_text(f"{folder}/HEAD").strip().removeprefix("ref: refs/heads/"))
        now.stashes = [entry.split()[0] for entry in self._entries("refs/stash")] if any(stashes) else []
        now.operation = next((name for mark, name in OPERATIONS.items() if os.path.exists(folder / mark)), "")
        steps = [*self._steps(was, now)] if now.branch else []
        self._database.set_note("git", msgspec.msgpack.encode(now))
        latest = window or self._database.value("SELECT seq FROM sqlite_sequence WHERE name = 'acts'") or 0
        rows = [(latest, bool(window), msgspec.msgpack.encode(step)) for step in steps if was.stamps]
        self._database.run_many("INSERT INTO git_steps VALUES (?, ?, ?)", rows)
        return [step.describe() for step in steps if window and step.kind == "head"]

    def since(self, windows: Sequence[int]) -> list[tuple[GitStep, bool]]:
        """Each step from the first of these windows on, and whether one of them made it."""
        self.catch_up()
        first, chosen = min(windows, default=None), set(windows)
        rows = self._database.run("SELECT act, own, details FROM git_steps WHERE act >= ? ORDER BY rowid", (first,))
        return [(msgspec.msgpack.decode(step, type=GitStep), bool(own) and act in chosen) for act, own, step in rows]

    def _steps(self, was: Position, now: Position) -> Iterator[GitStep]:
        entries, now.commit = self._entries("HEAD", MAX_ENTRIES if was.stamps else 1), was.commit
        now.entry = entries[0] if entries else was.entry
        unseen = entries[: entries.index(was.entry)] if was.entry in entries else [] if was.entry else entries
        for commit, _, how in (entry.split("\t", 2) for entry in reversed(unseen)):
            if commit != now.commit or how.startswith(SWITCH):
                yield GitStep("head", how, now.commit, commit)
            now.commit = commit
        if not unseen and (commit := self._git.commit("HEAD")) != now.commit:  # a move that the reflog does not have
            how = f"{SWITCH}{was.branch} to {now.branch}" if was.branch != now.branch else "commit"
            yield GitStep("head", how, now.commit, commit)
            now.commit = commit
        for stash in set(now.stashes) - set(was.stashes):
            yield GitStep("stash", f"stash: the entry {stash[:7]} is still in `git stash list`", new=stash)
        for stash in set(was.stashes) - set(now.stashes):
            yield GitStep("stash", f"stash: an entry is gone. `git stash store {stash[:12]}` puts it back", old=stash)
        if now.operation and not was.operation:
            yield GitStep("unfinished", now.operation)

    def _entries(self, ref: str, most: int = MAX_ENTRIES) -> list[str]:
        """A reflog, latest first. To show a signature, git would run the program that its config names."""
        form = ("--no-show-signature", "--date=raw", "--format=%H%x09%gd%x09%gs", "-z")
        said = self._git.run("log", "--walk-reflogs", f"--max-count={most}", *form, ref, "--") or b""
        return said.decode(errors="replace").split("\0")[:-1]
