"""One workspace's checkpoint store: its parts, what a command says it will change, and how it keeps to its cap."""

import glob
import os
import shutil
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from hashlib import sha256
from pathlib import Path

from msgspec import Struct

from treadle.base.config.folders import Folders, folder_key
from treadle.base.config.settings import Settings
from treadle.base.shell.hazards import destructive, git_writes
from treadle.base.shell.script import Command, Script, Unexpanded, has_option
from treadle.checkpoints.changelog import ChangeLog, Coverage, IrreversibleEffect, TreeSnapshot
from treadle.checkpoints.database import EMPTY, FILE, MB, Contents, Database, is_held
from treadle.checkpoints.git import Git, GitIndex
from treadle.checkpoints.reflog import GitLog
from treadle.checkpoints.versions import CHUNKED, COPY, ID_SIZE, IN_GIT, LINKED, pieces
from treadle.kernel.errors import TreadleError

_DESTROY = ("rm", "unlink", "trash", "shred", "truncate", "tee")
_CHANGE = ("mv", "cp", "ln", "sed", "perl", "touch", "mkdir", "rmdir", "chmod", "install", "patch")
_LATEST_WINDOWS = "SELECT id FROM acts WHERE turn = (SELECT turn FROM acts WHERE id = (SELECT max(act) FROM edits))"


class Intent(Struct):
    """What a command line means to do. Its paths are relative to the workspace."""

    destroys: list[str] = []
    touches: list[str] = []
    """Whatever its words say that it changes. A line of git commands names the whole workspace."""
    works_in: list[str] = []
    writes_git: bool = False
    reaches_git: bool = False
    """Nothing keeps it from deleting `.git`, whatever its words say."""
    already_asked: bool = False
    """The policy asks about it of its own accord."""


def intent_of(script: Script, cwd: Path, workspace: Path) -> Intent:
    intent = Intent()

    def paths(command: Command, words: Sequence[str], *, follow: bool = False) -> list[str]:
        found = (relative(path, workspace, follow=follow) for path in _expanded(command, words, cwd))
        return [path for path in found if path is not None]

    for write in script.writes:
        intent.destroys += paths(write, write.words[1:], follow=True)
    for command in script.commands:
        program, words = command.program, command.words
        operands = [word for word in words[1:] if word and not word.startswith("-")]
        if program in _DESTROY or (program in ("sed", "perl") and has_option(words, "-i", "--in-place")):
            intent.destroys += paths(command, operands, follow=program in ("shred", "truncate", "tee"))
        elif program == "find" and "-delete" in words:
            is_choosy = has_option(words, "-name", "-iname", "-path", "-empty")
            (intent.touches if is_choosy else intent.destroys).extend(paths(command, operands[:1]))
        elif program in ("cp", "mv", "dd"):
            targets = [word[3:] for word in words if word.startswith("of=")] or operands[-1:]
            intent.destroys += (path for path in paths(command, targets, follow=True) if (workspace / path).is_file())
        intent.touches += paths(command, operands if program in _CHANGE else ())
        intent.works_in += paths(command, ["."], follow=True)
        intent.writes_git |= git_writes(command)
        intent.already_asked |= program != "git" and bool(destructive(command, cwd, workspace))
    intent.touches += intent.destroys
    if {command.program for command in script.commands} - {"cd"} == {"git"}:
        intent.touches.append("")
    return intent


def relative(path: Path, workspace: Path, *, follow: bool) -> str | None:
    """None if it is outside. `follow` goes through a final link."""
    if path == workspace:
        return ""
    real = os.path.realpath(path) if follow else os.path.join(os.path.realpath(path.parent), path.name)
    inside = os.path.join(workspace, "")
    return "" if real == str(workspace) else real.removeprefix(inside) if real.startswith(inside) else None


def _expanded(command: Command, words: Sequence[str], cwd: Path) -> Iterator[Path]:
    for word in (word for word in words if len(word) <= 4096 and "\0" not in word):
        matches: Iterable[str] = [word]
        if isinstance(word, Unexpanded):
            pattern = str(command.path(word, cwd)) if word.startswith(("/", "~", "$")) else word
            matches = glob.iglob(pattern, root_dir=command.path(".", cwd))
        yield from (command.path(match, cwd) for match in matches)


class CheckpointStore:
    """The parts of one workspace's store, put together."""

    def __init__(
        self, workspace: Path, folders: Folders, settings: Settings, check: Callable[[], None], *, ephemeral: bool
    ) -> None:
        self.workspace = workspace
        self.check = check
        """Raises once the work is no longer wanted."""
        self.cap = int(settings.checkpoint_store_mb * MB)
        self.database = Database(None if ephemeral else folder_of(folders, workspace))
        self.contents = Contents(self.database, int(settings.checkpoint_file_mb * MB), check)
        self.snapshot = TreeSnapshot(self.database)
        self.changelog = ChangeLog(self.database)
        self.git = Git(workspace)
        self.git_log = GitLog(self.database, self.git)
        self.index = GitIndex(self.git, self.contents.max_file_bytes, check)
        self.coverage = Coverage(workspace, folders, self.snapshot, self.index.tracks)

    def copy_blobs(self, ids: Iterable[bytes]) -> dict[bytes, bytes]:
        """Copy git's blobs into the store. Returns the content id of each that it could."""
        return {id: self.contents.put(data) for id, data in self.git.blobs(ids, self.cap)}

    def measure_room(self) -> int:
        """Tell `contents` how many more bytes fit under the cap, and return that."""
        self.contents.room = self.cap - self.database.size
        return self.contents.room


def folder_of(folders: Folders, workspace: Path) -> Path:
    return folders.data / "checkpoints" / folder_key(workspace)


def staged_only(store: CheckpointStore) -> list[IrreversibleEffect]:
    """Copies of what is in git's index and in neither the last commit nor the working file."""
    staged = store.git.staged()
    working = {path: entry.content for path, entry in store.snapshot.lookup(staged).items()}
    staged = {path: id for path, id in staged.items() if not working.get(path, b"").startswith(IN_GIT + id)}
    copies = store.copy_blobs(staged.values())
    # An empty blob holds no work, and is all that `git add --intent-to-add` stages.
    effects = (IrreversibleEffect(id.hex(), path, copies.get(id, EMPTY)) for path, id in staged.items())
    return [effect for effect in effects if effect.content not in (EMPTY, working.get(effect.path))]


def prune(store: CheckpointStore, *, if_grown: bool = False) -> None:
    """Drop what is oldest in all stores, down to three quarters of the cap. Each keeps its latest turn."""
    database, limit = store.database, store.cap * 3 // 4
    if if_grown and database.size - (database.note("size when pruned") or 0) <= store.cap // 50:
        return
    others = sorted(_other_stores(database.folder)) if database.folder else []
    elsewhere = sum(size for _, size, _ in others)
    if database.size + elsewhere > limit:
        collect(database)
    while database.size + elsewhere > limit:
        oldest = database.value("SELECT at FROM edits ORDER BY id")
        another_is_older = others and oldest and others[0][0] < oldest
        if not another_is_older and _drop_oldest(database):
            collect(database)
        elif others:
            _, size, folder = others.pop(0)
            elsewhere -= _evict(folder) if size > store.cap // 1000 else 0
        else:
            break
    database.set_note("size when pruned", database.size)


def replace_links(store: CheckpointStore) -> None:
    """Remove the hard links that release 0.1 kept to large files and to git's objects. Copy those that undo needs."""
    database = store.database
    if not database.folder:
        return
    for link in (database.folder / "large").glob("*"):
        content, status = bytes.fromhex(link.name), link.stat()
        if database.value("SELECT 1 FROM edits WHERE act IS NOT NULL AND substr(old, 5) = ?", content):
            with link.open("rb") as stream:
                ends = b"".join(os.pread(stream.fileno(), 65_536, at) for at in (0, max(0, status.st_size - 65_536)))
                is_intact = content == LINKED + sha256(b"%d %d " % (status.st_size, status.st_mtime_ns) + ends).digest()
                if is_intact and (copy := store.contents.copy(stream, status.st_size)):
                    store.changelog.replace_contents({content: copy})
                    database.sync()
        link.unlink()
    shutil.rmtree(database.folder / "git", ignore_errors=True)


def _drop_oldest(database: Database) -> bool:
    """Drop the oldest quarter of the edits. A window that loses any is marked, so that undo refuses it."""
    spared = database.value(f"SELECT min(id) FROM edits WHERE act IN ({_LATEST_WINDOWS})")
    first, last = database.run("SELECT min(id), max(id) FROM edits WHERE id < ?", (spared or 1 << 62,)).fetchone()
    if first is None:
        return False
    cut = first + (last - first) // 4
    at = database.value("SELECT max(at) FROM edits WHERE id <= ?", cut)
    database.run("UPDATE acts SET pruned = 1 WHERE id IN (SELECT act FROM edits WHERE id <= ?)", (cut,))
    database.run("DELETE FROM edits WHERE id <= ?", (cut,))
    database.run("DELETE FROM remarks WHERE act IN (SELECT id FROM acts WHERE pruned)")
    database.run("DELETE FROM git_steps WHERE act < (SELECT min(id) FROM acts WHERE NOT pruned)")
    database.run("DELETE FROM rewinds WHERE at <= ? AND status != 'begun'", (at,))
    database.run("DELETE FROM moves WHERE rewind NOT IN (SELECT id FROM rewinds)")
    database.set_note("pruned through", cut)
    return True


def collect(database: Database) -> None:
    """Remove every blob that nothing refers to."""
    run, parts = database.run, Contents(database, 0, lambda: None).parts
    columns = [f"SELECT substr({side}, 5) FROM {table}" for table in ("edits", "moves") for side in ("old", "new")]
    rows = run(" UNION ALL ".join(("SELECT contents FROM folders", "SELECT content FROM remarks", *columns)))
    live = {content for (data,) in rows for content in pieces(data or b"", ID_SIZE) if content[:1] in (COPY, CHUNKED)}
    live.update(*(parts(content) for content in tuple(live) if content.startswith(CHUNKED)))
    dead = [row for row in run("SELECT id FROM blobs") if row[0] not in live]
    database.run_many("DELETE FROM blobs WHERE id = ?", dead)


def _other_stores(own: Path) -> Iterator[tuple[float, int, Path]]:
    """The time of the last write, the size and the folder of each other workspace's store."""
    for folder in own.parent.iterdir():
        with suppress(OSError):
            # A store's latest writes may be in SQLite's log alone.
            if folder != own and (files := [file.stat() for file in folder.glob(f"{FILE}*")]):
                yield max(file.st_mtime for file in files), sum(file.st_size for file in files), folder


def _evict(folder: Path) -> int:
    """Drop all but the latest turn from another workspace's store, unless it is in use. Returns the bytes freed."""
    with suppress(OSError, sqlite3.Error, TreadleError):
        if any(map(is_held, (folder / "owners").iterdir())):  # its owner may be waiting for this store's lock
            return 0
        with closing(Database(folder)) as database, database.transaction():
            if sum(map(is_held, (folder / "owners").iterdir())) > 1:
                return 0
            size = database.size
            while _drop_oldest(database):
                pass
            if not database.value("SELECT 1 FROM acts WHERE owner IS NOT NULL"):  # a killed call needs the baseline
                database.run("DELETE FROM folders")
                # What changes until the next baseline is not recorded. The gap takes an edit's number.
                gap = database.run("INSERT INTO edits DEFAULT VALUES").lastrowid
                database.set_note("pruned through", gap)
                database.run("DELETE FROM edits WHERE act IS NULL")
            collect(database)
            return size - database.size
    return 0
