"""The SQLite file that every Treadle process in a workspace shares, and the file contents that are stored in it."""

import fcntl
import os
import sqlite3
import stat
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from hashlib import sha256
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO

from treadle.base.config.folders import private_folder
from treadle.base.descriptors import locked
from treadle.checkpoints.versions import CHUNKED, COPY, FOLDER, ID_SIZE, UNSAVED, Version, pieces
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
"""The owners in this process. Testing their lock files at each scan would slow each thread with every other."""

MB = 1_000_000
CHUNK = 1 << 20
EMPTY = COPY + sha256(b"").digest()
_ROW_BYTES = 100
"""About what a blob takes in the database besides its bytes."""


class Database:
    """The store's SQLite file. With no `folder` it has no name, so the system removes it however the process ends."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self.owner = new_id()
        """The id of this user of the store. Others can tell whether it is still alive."""
        self._synced = -1
        with ExitStack() as opened:
            _OWNERS_HERE.add(self.owner)
            opened.callback(_OWNERS_HERE.discard, self.owner)
            # SQLite's own lock is waited for by polling, and ends at each commit.
            self._exclusive = partial(locked, private_folder(folder) / "lock", os.O_CREAT) if folder else nullcontext
            with self._exclusive():
                if folder:
                    lock_file = private_folder(folder / "owners") / self.owner
                    opened.enter_context(locked(lock_file, os.O_CREAT))
                    opened.callback(lock_file.unlink, missing_ok=True)
                    with suppress(FileExistsError):
                        os.close(os.open(folder / FILE, os.O_CREAT | os.O_EXCL, 0o600))
                file = folder / FILE if folder else ""
                self._sqlite = sqlite3.connect(file, isolation_level=None, timeout=30, check_same_thread=False)
                opened.callback(self._sqlite.close)
                self._prepare()
            self._opened = opened.pop_all()
        self.run, self.run_many = self._sqlite.execute, self._sqlite.executemany
        self.close = self._opened.close
        self._page_size = self.value("PRAGMA page_size")
        self.id: str = self.note("id")

    def value(self, query: str, *parameters: object) -> Any:
        row = self.run(query, parameters).fetchone()
        return row and row[0]

    def note(self, key: str | bytes) -> Any:
        return self.value("SELECT value FROM notes WHERE key = ?", key)

    def set_note(self, key: str | bytes, value: object) -> None:
        self.run("REPLACE INTO notes VALUES (?, ?)", (key, value))

    @property
    def size(self) -> int:
        pages = self.value("PRAGMA page_count") - self.value("PRAGMA freelist_count")
        return int(pages * self._page_size)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Run the block as one transaction, with every other process kept out."""
        with self._exclusive(), self._sqlite:
            self.run("BEGIN IMMEDIATE")
            yield

    def commit(self, then: str = "") -> None:
        """Keep the transaction's work so far through a kill, and `then` run a script outside it. The lock is held."""
        self._sqlite.executescript(f"{then} BEGIN IMMEDIATE")

    def sync(self) -> None:
        """Commit, and wait until the log is on the disk, so that the work is kept through a power cut."""
        if self._synced != self._sqlite.total_changes:
            write = f"REPLACE INTO notes VALUES ('synced', '{new_id()}');"
            self.commit(f"PRAGMA synchronous = FULL; {write} PRAGMA synchronous = NORMAL;")
            self._synced = self._sqlite.total_changes

    def is_alive(self, owner: str) -> bool:
        return owner in _OWNERS_HERE or bool(self.folder and is_held(self.folder / "owners" / owner))

    def _prepare(self) -> None:
        if (version := self._sqlite.execute("PRAGMA user_version").fetchone()[0]) > VERSION:
            raise TreadleError(f"{self.folder} has format {version}, from a newer Treadle. Upgrade to use it.")
        if not version:
            self._sqlite.executescript(f"""
                PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = WAL; BEGIN; {_SCHEMA}
                INSERT INTO notes VALUES ('id', '{new_id()}'); PRAGMA user_version = {VERSION}; COMMIT;""")
        # The log has room for a large baseline, so that the first call need not wait while that is copied out of it.
        self._sqlite.executescript(
            "PRAGMA synchronous = NORMAL; PRAGMA wal_autocheckpoint = 2000; PRAGMA journal_size_limit = 8300000;"
            "CREATE TABLE IF NOT EXISTS git_steps (act INTEGER, own INTEGER, details BLOB);"
        )


def is_held(lock_file: Path) -> bool:
    """Whether the process that made an owner's lock file still lives. If not, the file is removed."""
    try:
        with suppress(FileNotFoundError), lock_file.open("rb") as stream:
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
            lock_file.unlink()
    except BlockingIOError:
        return True
    return False


class Contents:
    """What files held, each stored once under a hash of it. `check` raises once the work is no longer wanted."""

    def __init__(self, database: Database, max_file_bytes: int, check: Callable[[], None]) -> None:
        self._database, self._check, self._own_ids = database, check, (os.geteuid(), os.getegid())
        self.max_file_bytes = max_file_bytes
        self.room = 0
        """How many more bytes of files may be copied."""

    def save(self, folder: int, name: str, status: os.stat_result, max_bytes: int) -> bytes:
        """Keep a link, a folder, or a file of up to `max_bytes`. Returns its id."""
        if stat.S_ISDIR(status.st_mode):
            return FOLDER
        with suppress(OSError):
            if stat.S_ISLNK(status.st_mode):
                return self.put(os.readlink(os.fsencode(name), dir_fd=folder))
            if status.st_size <= max_bytes:
                # It may have become a link or a pipe since it was listed, and may be growing.
                with open(os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder), "rb", 0) as stream:
                    if content := self.copy(stream, max_bytes):
                        return content
        return UNSAVED + sha256(b"%d %d %d" % (status.st_ino, status.st_size, status.st_mtime_ns)).digest()

    def copy(self, stream: BinaryIO, max_bytes: int) -> bytes | None:
        parts = []
        while piece := stream.read(CHUNK):
            self._check()
            parts.append(self._put(COPY, piece))
            if (max_bytes := max_bytes - len(piece)) < 0:
                return None
        return parts[0] if len(parts) == 1 else self._put(CHUNKED if parts else COPY, b"".join(parts))

    def put(self, data: bytes) -> bytes:
        return self.copy(BytesIO(data), len(data)) or EMPTY

    def chunks(self, content: bytes) -> Iterator[bytes]:
        return map(self._get, self.parts(content))

    def parts(self, content: bytes) -> list[bytes]:
        return pieces(self._get(content), ID_SIZE) if content.startswith(CHUNKED) else [content]

    def read(self, content: bytes) -> bytes:
        return b"".join(self.chunks(content))

    def text(self, version: Version) -> bytes | None:
        """The bytes of a copy, if it is text that is short enough to compare line by line."""
        if version.copied and not version.is_folder and len(self.parts(version.content)) <= 4:
            data = self.read(version.content)
            return None if b"\0" in data else data
        return None

    def keep_owner(self, path: str, status: os.stat_result) -> None:
        """Note whose a path is, unless it is ours. A file that the agent has replaced then gets its owner back."""
        if (status.st_uid, status.st_gid) != self._own_ids:
            self._database.set_note(b"owner " + os.fsencode(path), f"{status.st_uid} {status.st_gid}")

    def owner(self, path: str) -> tuple[int, int]:
        user, group = (self._database.note(b"owner " + os.fsencode(path)) or "-1 -1").split()
        return int(user), int(group)

    def _put(self, tag: bytes, data: bytes) -> bytes:
        content = tag + sha256(data).digest()
        if self._database.run("INSERT OR IGNORE INTO blobs VALUES (?, ?)", (content, data)).rowcount:
            self.room -= len(data) + _ROW_BYTES
        return content

    def _get(self, content: bytes) -> bytes:
        return bytes(self._database.value("SELECT data FROM blobs WHERE id = ?", content))
