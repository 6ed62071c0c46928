"""The saved threads. A journal is `threads/<folder>/<id>.jsonl`, and a sub-agent's is in `agents/` beside it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from treadle.base.config.folders import Folders, folder_key, write_private
from treadle.journal.listing import ThreadInfo, as_title, describe, latest_first, mark_used, title_file
from treadle.kernel.errors import ConfigError


class Threads:
    """The saved threads, as seen from one working folder. A thread is named by its id, or by the start of it."""

    def __init__(self, folders: Folders, cwd: Path) -> None:
        self._folders = folders
        self._root = folders.data / "threads"
        self._here = self._root / folder_key(cwd)
        self._cwd = cwd

    def list(self, limit: int | None = None, *, everywhere: bool = False) -> Sequence[ThreadInfo]:
        """This folder's threads, or those of every folder, latest first."""
        return [*islice(filter(None, map(describe, self._journals(everywhere))), limit)]

    def search(self, query: str, limit: int | None = None, *, everywhere: bool = False) -> Sequence[ThreadInfo]:
        """The threads whose title, or one of whose messages, holds every word of `query` in any letter case."""
        from treadle.journal.search import Query, first_match

        words = Query(query)
        return [*islice(filter(None, (first_match(path, words) for path in self._journals(everywhere))), limit)]

    def get(self, thread_id: str | None = None) -> ThreadInfo:
        path = self.path(thread_id)
        return describe(path) or ThreadInfo(path.stem, "Untitled", path.stat().st_mtime, str(self._cwd), "")

    def turns(self, thread_id: str | None = None) -> dict[int, str]:
        """The start of each prompt, by the number of its turn."""
        from treadle.journal.file import read_records
        from treadle.journal.search import journalled

        messages = journalled(read_records(self.path(thread_id)))
        return {turn: as_title(m.text) for turn, m in messages if m.role == "user" and m.kind == "said"}

    def rename(self, thread_id: str | None, title: str) -> None:
        if not title.strip():
            raise ConfigError("A title cannot be empty.")
        write_private(title_file(self.path(thread_id)), as_title(title).encode(errors="replace"))

    def fork(self, thread_id: str | None = None, turn: int | None = None) -> str:
        """Copy a thread, whole or to the end of `turn`, and return the copy's id. The original may be in use."""
        from treadle.journal.lifecycle import fork

        original = self.get(thread_id)
        copy = fork(self.path(original.id), self._cwd, turn)
        self.rename(copy, f"Fork of {original.title.removeprefix('Fork of ')}")
        mark_used(self.path(copy))
        return copy

    def delete(self, thread_id: str) -> None:
        """Remove a thread for good, with its sub-agents and checkpoints. Raises `ThreadBusy` while it is open."""
        from treadle.journal.lifecycle import delete

        delete(self.path(thread_id), self._folders)

    def new_path(self, thread_id: str, *, sub_agent: bool = False) -> Path:
        return (self._here / "agents" if sub_agent else self._here) / f"{thread_id}.jsonl"

    def path(self, thread_id: str | None = None) -> Path:
        """The journal of the thread whose id starts so, or by default of this folder's latest."""
        if thread_id is None:
            if latest := next(filter(describe, self._journals(everywhere=False)), None):
                return latest
            raise ConfigError(f"There is no thread in {self._cwd} yet. `treadle threads --all` lists those elsewhere.")
        name = f"{thread_id.lower()}*.jsonl"
        found = [*self._root.glob(f"*/{name}"), *self._root.glob(f"*/agents/{name}")] if thread_id.isalnum() else []
        if len(found) != 1:
            problem = "Several threads start with" if found else "There is no thread"
            raise ConfigError(f"{problem} `{thread_id}`. `treadle threads` lists them.")
        return found[0]

    def _journals(self, everywhere: bool) -> Iterator[Path]:
        return latest_first([*self._root.glob("*")] if everywhere else [self._here])
