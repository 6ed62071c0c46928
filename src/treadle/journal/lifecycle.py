"""Copies and removes journals."""

import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import takewhile
from pathlib import Path

from msgspec.structs import replace

from treadle.base.config.folders import Folders, workspace_of
from treadle.journal.file import FileJournal, Header, read_header, read_records
from treadle.kernel.errors import ConfigError, JournalError
from treadle.kernel.messages import Usage, new_id
from treadle.kernel.state import Record, Snapshot, StateSet, TurnBegan, TurnEnded, UsageRecorded
from treadle.runtime.undo.saved import forget


def fork(source: Path, cwd: Path, last_turn: int | None) -> str:
    """The source is only read, so its writer's lock is no obstacle. The copy appears whole or not at all."""
    original = read_header(source) or Header(source.stem, str(cwd), "library")
    header = Header(new_id(), original.cwd, original.face)
    draft = (source.parent.parent if original.parent else source.parent) / f"{header.id}.draft"
    try:
        with closing(FileJournal(draft, header)) as journal:
            for record in _through(read_records(source), last_turn):
                journal.append(_unpaid(record))
            journal.append(StateSet(key="forked_from", value=original.id), durable=True)
        draft.rename(draft.with_suffix(".jsonl"))
    finally:
        draft.unlink(missing_ok=True)
    return header.id


def _through(records: Iterator[Record], last_turn: int | None) -> Iterator[Record]:
    turns = 0
    for record in records:
        turns += isinstance(record, TurnBegan)
        yield record
        if turns == last_turn and isinstance(record, TurnEnded):
            return
    if last_turn not in (None, turns):
        raise ConfigError(f"There is no turn {last_turn}: the thread has {turns}.")


def _unpaid(record: Record) -> Record:
    """What the original spent must not be counted twice."""
    if isinstance(record, Snapshot):
        return replace(record, state=replace(record.state, usage=Usage()))
    return replace(record, usage=Usage()) if isinstance(record, UsageRecorded) else record


def delete(journal: Path, folders: Folders) -> None:
    """Whatever is named `<id>.*` beside a journal belongs to it."""
    with closing(FileJournal(journal)):
        if header := read_header(journal):
            forget(journal.stem, _turns_of_its_own(journal), workspace_of(Path(header.cwd)), folders)
        for member in reversed(_family(journal)):
            for path in sorted(member.parent.glob(f"{member.stem}.*"), key=member.__eq__):
                if path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path)
                else:
                    path.unlink()


def _turns_of_its_own(journal: Path) -> set[str]:
    """A fork has the same turns as its original, from the first on, and can undo them too."""
    turns = set(_turn_ids(journal))
    own = turns.copy()
    for other in set(journal.parent.glob("*.jsonl")) - {journal}:
        with suppress(JournalError):  # another process has deleted it
            own.difference_update(takewhile(turns.__contains__, _turn_ids(other)))
    return own


def _turn_ids(journal: Path) -> Iterator[str]:
    return (record.turn_id for record in read_records(journal) if isinstance(record, TurnBegan))


def _family(journal: Path) -> list[Path]:
    """The journal, then those of its sub-agents at any depth."""
    children = defaultdict(list)
    for path in journal.parents[2 if journal.parent.name == "agents" else 1].glob("*/agents/*.jsonl"):
        with suppress(JournalError):
            if header := read_header(path):
                children[header.parent].append(path)
    family = [journal]
    for member in family:
        family.extend(children.pop(member.stem, ()))
    return family
