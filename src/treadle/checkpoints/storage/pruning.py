"""Keeps the stores of all workspaces together under the cap, by dropping what is oldest."""

import fcntl
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from treadle.checkpoints.storage.database import FILE, Database, is_held
from treadle.checkpoints.storage.versions import CHUNKED, COPY, ID_SIZE, pieces
from treadle.checkpoints.store import Store

LARGE_FILE_DAYS = 7
"""How long a large file is held after the agent deleted it. One of them may be larger than the whole cap."""
_NEWEST_TURN = "SELECT turn FROM acts WHERE id = (SELECT max(act) FROM edits)"


def prune_if_grown(store: Store) -> None:
    if store.database.size - (store.database.note("size when pruned") or 0) > store.cap // 50:
        prune(store)


def prune(store: Store) -> None:
    """It begins at three quarters of the cap, to leave room for a step. The latest turn is never dropped."""
    database, limit = store.database, store.cap * 3 // 4
    others = sorted(_other_stores(database))
    elsewhere = sum(size for _, size, _ in others)
    if database.size + elsewhere > limit:
        collect(store)
    while database.size + elsewhere > limit:
        oldest = database.value("SELECT at FROM edits ORDER BY id")
        another_is_older = others and oldest and others[0][0] < oldest
        if not another_is_older and _drop_oldest(database):
            collect(store)
        elif others:
            _, size, folder = others.pop(0)
            elsewhere -= size if _evict(folder) else 0
        else:
            break
    database.set_note("size when pruned", database.size)


def release_large_files(store: Store) -> None:
    """Let go of each link that protects no file in the workspace, and no recent step."""
    database, recent = store.database, time.time() - LARGE_FILE_DAYS * 86_400
    needed = """SELECT 1 FROM folders WHERE instr(contents, ?)
        UNION ALL SELECT 1 FROM edits WHERE act IS NOT NULL AND at > ? AND ? IN (substr(old, 5), substr(new, 5))"""
    for link in (database.folder / "large").glob("*") if database.folder else ():
        content = bytes.fromhex(link.name)
        if not (store.contents.link_of(content) and database.value(needed, content, recent, content)):
            link.unlink()


def _drop_oldest(database: Database) -> bool:
    """The oldest quarter of the edits. An act that loses any is marked, so that undo refuses it."""
    spared = database.value(
        f"SELECT min(id) FROM edits WHERE act IN (SELECT id FROM acts WHERE turn = ({_NEWEST_TURN}))"
    )
    first, last = database.run("SELECT min(id), max(id) FROM edits WHERE id < ?", (spared or 1 << 62,)).fetchone()
    if first is None:
        return False
    cut = first + (last - first) // 4
    at = database.value("SELECT max(at) FROM edits WHERE id <= ?", cut)
    database.run("UPDATE acts SET pruned = 1 WHERE id IN (SELECT act FROM edits WHERE id <= ?)", (cut,))
    database.run("DELETE FROM edits WHERE id <= ?", (cut,))
    database.run("DELETE FROM remarks WHERE act IN (SELECT id FROM acts WHERE pruned)")
    database.run("DELETE FROM rewinds WHERE at <= ? AND status != 'begun'", (at,))
    database.run("DELETE FROM moves WHERE rewind NOT IN (SELECT id FROM rewinds)")
    database.set_note("pruned through", cut)
    return True


def collect(store: Store) -> None:
    """Remove every blob that nothing refers to."""
    run = store.database.run
    columns = [f"SELECT substr({side}, 5) FROM {table}" for table in ("edits", "moves") for side in ("old", "new")]
    rows = run(" UNION ALL ".join(("SELECT contents FROM folders", "SELECT content FROM remarks", *columns)))
    live = {content for (data,) in rows for content in pieces(data or b"", ID_SIZE) if content[:1] in (COPY, CHUNKED)}
    live.update(*(store.contents.parts(content) for content in tuple(live) if content.startswith(CHUNKED)))
    dead = [row for row in run("SELECT id FROM blobs") if row[0] not in live]
    store.database.run_many("DELETE FROM blobs WHERE id = ?", dead)


def _other_stores(database: Database) -> list[tuple[float, int, Path]]:
    """When each was last written, and its size."""
    found = []
    for folder in database.folder.parent.iterdir() if database.folder else ():
        with suppress(OSError):
            # A store's latest writes may be in SQLite's log alone.
            if folder != database.folder and (files := [file.stat() for file in folder.glob(f"{FILE}*")]):
                found.append((max(file.st_mtime for file in files), sum(file.st_size for file in files), folder))
    return found


def _evict(folder: Path) -> bool:
    """Empty another workspace's store, unless it is in use. Its lock stays, as someone may be waiting for it."""
    with suppress(OSError), (folder / "lock").open("rb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not any(map(is_held, (folder / "owners").iterdir())):
            for path in sorted(set(folder.iterdir()) - {folder / "lock"}, reverse=True):
                (shutil.rmtree if path.is_dir() else os.unlink)(path)
            return True
    return False
