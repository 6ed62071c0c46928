"""Finds threads. A journal is `threads/<folder>/<id>.jsonl`, and a sub-agent's is in `agents/` beside it."""

import os
from pathlib import Path

from treadle.config.folders import Folders, folder_key
from treadle.kernel.errors import ConfigError
from treadle.store.journal import read_records


class Threads:
    """The saved threads, as seen from one working folder."""

    def __init__(self, folders: Folders, cwd: Path) -> None:
        self._root = folders.data / "threads"
        self._here = self._root / folder_key(cwd)
        self._cwd = cwd

    def new_path(self, thread_id: str, *, sub_agent: bool = False) -> Path:
        return (self._here / "agents" if sub_agent else self._here) / f"{thread_id}.jsonl"

    def path(self, thread_id: str | None = None) -> Path:
        """The journal of the thread whose id starts so, or by default of this folder's latest."""
        if thread_id is None:
            journals = sorted(self._here.glob("*.jsonl"), key=os.path.getmtime, reverse=True)
            if latest := next((path for path in journals if next(read_records(path), None)), None):
                return latest
            raise ConfigError(f"There is no thread in {self._cwd} yet.")
        name = f"{thread_id.lower()}*.jsonl"
        found = [*self._root.glob(f"*/{name}"), *self._root.glob(f"*/agents/{name}")] if thread_id.isalnum() else []
        if len(found) != 1:
            problem = "Several threads start with" if found else "There is no thread"
            raise ConfigError(f"{problem} `{thread_id}`. `treadle threads` lists them.")
        return found[0]
