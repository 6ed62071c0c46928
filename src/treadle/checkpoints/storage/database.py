"""One workspace's store: an SQLite file that every Treadle process working there shares."""

import fcntl
import os
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from treadle.base.config.folders import private_folder
from treadle.kernel.errors import TreadleError
from treadle.kernel.messages import new_id

VERSION = 1
FILE = "store.sqlite"
_SCHEMA = """
CREATE TABLE notes (key TEXT PRIMARY KEY, value);
CREATE TABLE blobs (id BLOB PRIMARY KEY, data BLOB NOT NULL);
CREATE TABLE folders (path BLOB PRIMARY KEY, whole INTEGER, names BLOB, stamps BLOB, contents BLOB);
CREATE TABLE acts (
    id INTEGER PRIMARY KEY AUTOINCREMENT, turn TEXT, step TEXT, owner TEXT, details BLOB, pruned INTEGER
);
CREATE INDEX acts_of_turn ON acts (turn);
CREATE INDEX open_acts ON acts (owner) WHERE owner IS NOT NULL;
CREATE TABLE edits (
    id INTEGER PRIMARY KEY AUTOINCREMENT, at REAL, act INTEGER, path BLOB, old BLOB, new BLOB, doubt TEXT, undone TEXT
);
CREATE INDEX edits_of_act ON edits (act);
CREATE TABLE remarks (act INTEGER, text TEXT, path BLOB, content BLOB);
CREATE INDEX remarks_of_act ON remarks (act);
CREATE INDEX undone_edits ON edits (undone, path) WHERE undone IS NOT NULL;
CREATE TABLE rewinds (id TEXT PRIMARY KEY, at REAL, thread TEXT, status TEXT, details BLOB);
CREATE TABLE moves (rewind TEXT, path BLOB, old BLOB, new BLOB, PRIMARY KEY (rewind, path));
"""
_OWNERS_HERE: set[str] = set()
"""This process's. To test their signs at each look would cost each thread more with every other that runs."""


class Database:
    """With no `folder` it is a nameless temporary file, which the system removes however the process ends."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self.owner = new_id()
        """Names this user of the store. Others can tell whether it is still alive."""
        self._lock: int | None = None
        self._places = folder
        self._exiting = False
        with ExitStack() as opened:
            _OWNERS_HERE.add(self.owner)
            opened.callback(_OWNERS_HERE.discard, self.owner)
            if folder:
                self._lock = _open(private_folder(folder) / "lock", opened)
            with self._exclusive():
                if folder:
                    sign = private_folder(folder / "owners") / self.owner
                    fcntl.flock(_open(sign, opened), fcntl.LOCK_EX)
                    opened.callback(sign.unlink, missing_ok=True)
                    with suppress(FileExistsError):
                        os.close(os.open(folder / FILE, os.O_CREAT | os.O_EXCL, 0o600))
                self._sqlite = sqlite3.connect(
                    folder / FILE if folder else "", isolation_level=None, timeout=30, check_same_thread=False
                )
                opened.callback(lambda: None if self._exiting else self._sqlite.close())
                self._prepare()
            self._opened = opened.pop_all()
        self.run = self._sqlite.execute
        self.run_many = self._sqlite.executemany
        self._page_size = self.value("PRAGMA page_size")
        self.id: str = self.note("id")

    def value(self, query: str, *parameters: object) -> Any:
        row = self.run(query, parameters).fetchone()
        return row and row[0]

    def note(self, key: str) -> Any:
        return self.value("SELECT value FROM notes WHERE key = ?", key)

    def set_note(self, key: str, value: object) -> None:
        self.run("REPLACE INTO notes VALUES (?, ?)", (key, value))

    @property
    def size(self) -> int:
        pages = self.value("PRAGMA page_count") - self.value("PRAGMA freelist_count")
        return int(pages * self._page_size)

    def place(self, name: str) -> Path:
        """A private folder for what cannot live in the database."""
        if not self._places:
            self._places = Path(tempfile.mkdtemp(prefix="treadle-"))
            self._opened.callback(shutil.rmtree, self._places, ignore_errors=True)
        return private_folder(self._places / name)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """All of the block or none of it, with every other process kept out."""
        with self._exclusive(), self._sqlite:
            self.run("BEGIN IMMEDIATE")
            yield

    def commit(self, *, durable: bool = False) -> None:
        """Keep the transaction's work so far, through a kill, or if `durable` through a power cut. The lock is held."""
        self.run("COMMIT")
        if durable:
            self.run("PRAGMA wal_checkpoint(TRUNCATE)")
        self.run("BEGIN IMMEDIATE")

    def is_alive(self, owner: str) -> bool:
        return owner in _OWNERS_HERE or bool(self.folder and is_held(self.folder / "owners" / owner))

    def close(self, *, exiting: bool = False) -> None:
        """A process that is `exiting` leaves SQLite's log for the next one, instead of copying and syncing it."""
        self._exiting = exiting
        self._opened.close()

    def _prepare(self) -> None:
        version = self._sqlite.execute("PRAGMA user_version").fetchone()[0]
        if version > VERSION:
            raise TreadleError(f"{self.folder} has format {version}, from a newer Treadle. Upgrade to use it.")
        if not version:  # an empty store is not worth waiting for the disk
            self._sqlite.executescript(f"""
                PRAGMA synchronous = OFF; PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = WAL; BEGIN; {_SCHEMA}
                INSERT INTO notes VALUES ('id', '{new_id()}'); PRAGMA user_version = {VERSION}; COMMIT;""")
        # The log has room for a large baseline, so that the first call need not wait while that is copied out of it.
        self._sqlite.executescript(
            "PRAGMA synchronous = NORMAL; PRAGMA wal_autocheckpoint = 2000; PRAGMA journal_size_limit = 8300000;"
        )

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        """SQLite's own lock is waited for by polling, and ends at each commit."""
        if self._lock is None:
            yield
            return
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(self._lock, fcntl.LOCK_UN)


def is_held(sign: Path) -> bool:
    """Whether the process that made an owner's sign still lives. If not, the sign is removed."""
    try:
        with sign.open("rb") as stream:
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
            sign.unlink()
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def _open(file: Path, opened: ExitStack) -> int:
    descriptor = os.open(file, os.O_RDWR | os.O_CREAT, 0o600)
    opened.callback(os.close, descriptor)
    return descriptor
