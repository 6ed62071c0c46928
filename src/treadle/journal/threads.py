"""The saved threads. A journal is `threads/<folder>/<id>.jsonl`, and a sub-agent's is in `agents/` beside it."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from itertools import chain, dropwhile, islice, takewhile
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from treadle.base.config.folders import Folders, folder_key, private_folder, workspace_of, write_private
from treadle.base.descriptors import locked
from treadle.journal.conversation import Query, all_messages, as_text, locate, prompts
from treadle.journal.copies import copy_of
from treadle.journal.file import FileJournal, Header, read_header, read_records, read_state
from treadle.kernel.errors import ConfigError, JournalError
from treadle.kernel.messages import Message, Usage, new_id
from treadle.kernel.state import (
    Added,
    PromptOpened,
    Queued,
    Record,
    Snapshot,
    StateSet,
    TurnBegan,
    TurnEnded,
    UsageRecorded,
    WarningRecorded,
)

MAX_TITLE_CHARS = 80
Forget = Callable[[str, Collection[str], Path, Folders], None]
"""Removes a deleted thread's checkpoints, given its id, the ids of the turns that only it has, and its workspace."""


class ThreadInfo(NamedTuple):
    """What a list shows of a saved thread."""

    id: str
    title: str
    updated: float
    cwd: str
    face: str
    excerpt: str = ""
    """In the result of a search, the words around the match."""


class Threads:
    """The saved threads, as seen from one working folder. A thread is named by its id, or by the start of it."""

    def __init__(self, folders: Folders, cwd: Path, forget: Forget) -> None:
        self._folders, self._cwd, self._forget = folders, cwd, forget
        self._root = folders.data / "threads"
        self._here = self._root / folder_key(cwd)

    def list(self, limit: int | None = None, *, everywhere: bool = False) -> Sequence[ThreadInfo]:
        """This folder's threads, or those of every folder, latest first."""
        return [*islice(filter(None, map(describe, self.journals(everywhere))), limit)]

    def search(self, query: str, limit: int | None = None, *, everywhere: bool = False) -> Sequence[ThreadInfo]:
        """The threads whose title, or one of whose messages, holds every word of `query` in any letter case."""
        words = Query(query)
        return [*islice(filter(None, (_first_match(path, words) for path in self.journals(everywhere))), limit)]

    def get(self, thread_id: str | None = None) -> ThreadInfo:
        path = self.path(thread_id)
        return describe(path) or ThreadInfo(path.stem, "Untitled", path.stat().st_mtime, str(self._cwd), "")

    def turns(self, thread_id: str | None = None) -> dict[int, str]:
        """The start of each prompt, by the number of its turn."""
        return {turn: as_title(text) for turn, text in prompts(read_records(self.path(thread_id)))}

    def rename(self, thread_id: str | None, title: str) -> None:
        if not title.strip():
            raise ConfigError("A title cannot be empty.")
        write_private(_title_file(self.path(thread_id)), as_title(title).encode(errors="replace"))

    def fork(self, thread_id: str | None = None, turn: int | None = None) -> str:
        """Copy a thread, whole or to the end of `turn`, and return the copy's id. The original may be in use."""
        _require_no_copy(source := self.path(thread_id))
        original = read_header(source) or Header(source.stem, str(self._cwd), "library")
        header = Header(new_id(), original.cwd, original.face)
        # Queued messages and prompts are the original's to carry out.
        past = (it for it in _through(read_records(source), turn) if not isinstance(it, Queued | PromptOpened))
        # What an undo would keep, such as restrictions, holds in a fork of an earlier turn too.
        state = read_state(source)
        lasting = (StateSet(key=key, value=state.slots[key], lasting=True) for key in sorted(state.lasting))
        folder, records = source.parent.parent if original.parent else source.parent, map(_without_usage, past)
        self._write_whole(folder, header, chain(records, lasting), StateSet(key="forked_from", value=original.id))
        self.rename(header.id, f"Fork of {self.get(source.stem).title.removeprefix('Fork of ')}")
        return header.id

    def add(self, messages: Iterable[Message]) -> str:
        """Save a conversation as one of this folder's threads, and return its id. A reply's parts share one id."""
        header, records = Header(new_id(), str(self._cwd), "import"), list[Record]()
        for message in messages:
            if not records or (message.role, message.kind) == ("user", "said"):
                records += TurnEnded(stop="end_turn"), TurnBegan(turn_id=(turn := new_id()))
            records.append(Added(message=replace(message, id=f"{turn}-{message.id}")))
        self._write_whole(self._here, header, records[1:], TurnEnded(stop="end_turn"))
        return header.id

    def delete(self, thread_id: str) -> None:
        """Remove a thread for good, with its sub-agents and checkpoints. Raises `ThreadBusy` while it is open."""
        import shutil  # noqa: PLC0415 - slow, and this module loads before the first request

        with closing(FileJournal(journal := self.path(thread_id))):
            _require_no_copy(journal)
            if header := read_header(journal):
                self._forget(journal.stem, _unshared_turns(journal), workspace_of(Path(header.cwd)), self._folders)
            for member in reversed([journal, *descendants(journal.stem, self._root.glob("*/agents/*.jsonl"))]):
                # Whatever is named `<id>.*` belongs to the journal, which goes last so that a failure can be retried.
                for path in sorted(member.parent.glob(f"{member.stem}.*"), key=member.__eq__):
                    if path.is_dir() and not path.is_symlink():
                        shutil.rmtree(path)
                    else:
                        path.unlink()
        with locked(self._root):
            self._remove_drafts()  # one may hold a copy of this thread

    def new_path(self, thread_id: str, *, sub_agent: bool = False, cwd: Path | None = None) -> Path:
        """Where a new journal goes: among this folder's, or those of another `cwd`."""
        folder = self._root / folder_key(cwd) if cwd else self._here
        return (folder / "agents" if sub_agent else folder) / f"{thread_id}.jsonl"

    def path(self, thread_id: str | None = None) -> Path:
        """The journal of the thread whose id starts so, or by default of this folder's latest."""
        if thread_id is None:
            if latest := next(filter(describe, self.journals(everywhere=False)), None):
                return latest
            raise ConfigError(f"There is no thread in {self._cwd} yet. `treadle threads --all` lists those elsewhere.")
        found = self.paths(thread_id.lower()) if thread_id.isalnum() else []
        if len(found) != 1:
            problem = "Several threads start with" if found else "There is no thread"
            raise ConfigError(f"{problem} `{thread_id}`. `treadle threads` lists them.")
        return found[0]

    def paths(self, prefix: str = "") -> Sequence[Path]:
        """The journals of every folder, sub-agents' too, whose ids start with `prefix`."""
        name = prefix if len(prefix) == len(new_id()) else f"{prefix}*"  # a whole id needs no folder to be listed
        return [*self._root.glob(f"*/{name}.jsonl"), *self._root.glob(f"*/agents/{name}.jsonl")]

    def marked(self, suffix: str, *, everywhere: bool = False) -> Iterator[Path]:
        """The journals that have a file with this suffix beside them."""
        return (Path(entry.path).with_suffix(".jsonl") for entry in self._files(suffix, everywhere))

    def journals(self, everywhere: bool) -> Iterator[Path]:
        """The journals, latest first. There may be thousands, so a `Path` is made only for those that are wanted."""
        times = {}
        for entry in self._files(".jsonl", everywhere):
            with suppress(FileNotFoundError):  # another process has deleted it
                times[entry.path] = entry.stat().st_mtime_ns
        return map(Path, sorted(times, key=times.__getitem__, reverse=True))

    def _files(self, suffix: str, everywhere: bool) -> Iterator[os.DirEntry[str]]:
        for folder in self._root.glob("*") if everywhere else [self._here]:
            with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
                yield from [entry for entry in entries if entry.name.endswith(suffix)]

    def _write_whole(self, folder: Path, header: Header, records: Iterable[Record], last: Record) -> None:
        """Write a journal through a draft, so that it appears whole or not at all."""
        draft = folder / f"{header.id}.draft"
        with locked(private_folder(self._root)):
            try:
                with closing(FileJournal(draft, header)) as journal:
                    for record in records:
                        journal.append(record)
                    journal.append(last, durable=True)
                draft.rename(draft.with_suffix(".jsonl"))
            finally:
                self._remove_drafts()

    def _remove_drafts(self) -> None:
        """Remove every draft, such as a kill leaves. Hold the root's lock, so that none is still being written."""
        for draft in self._root.glob("*/*.draft"):
            with suppress(OSError):
                draft.unlink()


def describe(journal: Path) -> ThreadInfo | None:
    """A thread's row in a list, read from the head of its journal. None if it is empty or gone."""
    try:
        updated = journal.stat().st_mtime
        records = dropwhile(lambda record: isinstance(record, StateSet | WarningRecorded), read_records(journal))
        if not (first := next(records, None)):
            return None
        texts = [first.message.text] if isinstance(first, Queued) else (t for _, t in prompts(chain([first], records)))
        title = saved_title(journal) or next(map(as_title, texts), "")
    except (OSError, JournalError):
        return None
    cwd = face = ""
    with suppress(JournalError):  # a newer Treadle's thread is listed, though it cannot be opened
        if header := read_header(journal):
            cwd, face = header.cwd, header.face
    return ThreadInfo(journal.stem, title or "Untitled", updated, cwd, face)


def _require_no_copy(journal: Path) -> None:
    if copy_of(journal):
        raise ConfigError(f"Thread {journal.stem} works in a copy of the workspace. Land or discard that first.")


def saved_title(journal: Path) -> str:
    """The title that the user or a model gave a thread, if any."""
    try:
        return as_title(_title_file(journal).read_text("utf-8-sig", "replace"))
    except FileNotFoundError:
        return ""


def as_title(text: str) -> str:
    line = " ".join(text.lstrip()[: MAX_TITLE_CHARS * 8].split())
    return line if len(line) <= MAX_TITLE_CHARS else line[: MAX_TITLE_CHARS - 1] + "…"


def descendants(thread_id: str, journals: Iterable[Path]) -> list[Path]:
    """Those of `journals` that belong to a thread's sub-agents, at any depth, oldest first."""
    children = defaultdict(list)
    for path in journals:
        with suppress(JournalError):  # another process has deleted it
            if header := read_header(path):
                children[header.parent].append((header.created, header.id, path))
    found = children.pop(thread_id, [])
    for _, child_id, _ in found:
        found += children.pop(child_id, [])
    return [path for _, _, path in sorted(found)]


def _title_file(journal: Path) -> Path:
    """The title's file. It is apart from the journal, to be read at once and changed while the thread is open."""
    return journal.with_suffix(".title")


def _first_match(journal: Path, query: Query) -> ThreadInfo | None:
    if not (info := describe(journal)) or query.found(info.title) == query.words:
        return info
    with suppress(JournalError):  # another process has deleted it
        for message in all_messages(read_records(journal)):
            if message.kind != "note" and query.found(text := as_text(message)) == query.words:
                return info._replace(excerpt=" ".join(query.excerpt(text, 100).split()))
    return None


def _through(records: Iterator[Record], last_turn: int | None) -> Iterator[Record]:
    turn = 0
    for record, turn, _, _ in locate(records):
        yield record
        if turn == last_turn and isinstance(record, TurnEnded):
            return
    if last_turn not in (None, turn):
        raise ConfigError(f"There is no turn {last_turn}: the thread has {turn}.")


def _without_usage(record: Record) -> Record:
    """The record for a fork, in which what the original spent must not be counted again."""
    if isinstance(record, Snapshot):
        return replace(record, state=replace(record.state, usage=Usage(), queued=()))
    return replace(record, usage=Usage()) if isinstance(record, UsageRecorded) else record


def _unshared_turns(journal: Path) -> set[str]:
    """The ids of the turns that no other thread can undo. A fork shares its original's, from the first on."""
    turns = set(_turn_ids(journal))
    own = turns.copy()
    for other in set(journal.parent.glob("*.jsonl")) - {journal}:
        with suppress(JournalError):  # another process has deleted it
            own.difference_update(takewhile(turns.__contains__, _turn_ids(other)))
    return own


def _turn_ids(journal: Path) -> Iterator[str]:
    return (record.turn_id for record in read_records(journal) if isinstance(record, TurnBegan))
