"""Reads a journal backwards, so that the end of a long thread is shown as soon as that of a short one."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from treadle.journal.file import mapped
from treadle.kernel.state import Added, Record, Snapshot, StateSet


def start_of_last(journal: Path, count: int, end: int | None = None) -> int | None:
    """The byte at which the last `count` messages before `end` begin, results apart. None if there are no more."""
    starts: dict[str, int] = {}
    for at, record in _backwards(journal, b'\n{"type":"message"', end):
        if isinstance(record, Added) and record.message.role != "tool":
            if len(starts) == count and record.message.id not in starts:
                return min(starts.values())
            starts[record.message.id] = at  # a reply with calls comes in parts
    return None


def latest_value(journal: Path, key: str) -> Any:
    """A slot's JSON value, or None if it was never set."""
    facts = ((at, r.value) for at, r in _backwards(journal, b',"key":"%b"' % key.encode()) if isinstance(r, StateSet))
    set_at, value = next(facts, (0, None))
    snapshots = _backwards(journal, b'\n{"type":"snapshot"', start=set_at)
    return next((r.state.slots.get(key) for _, r in snapshots if isinstance(r, Snapshot)), value)


def has_rewind(journal: Path, start: int) -> bool:
    """Whether an undo or a redo may have been recorded after that byte."""
    with mapped(journal) as data:
        return data.find(b',"undo":"', start) >= 0 or data.find(b',"reason":"undo ', start) >= 0


def _backwards(journal: Path, mark: bytes, end: int | None = None, start: int = 0) -> Iterator[tuple[int, Record]]:
    """The sound records that hold `mark`, latest first, each after its first byte's offset."""
    with mapped(journal) as data:
        end = len(data) if end is None else end
        while (end := data.rfind(mark, start, end)) >= 0:
            at = data.rfind(b"\n", 0, end + 1) + 1
            with suppress(msgspec.DecodeError, UnicodeDecodeError):
                yield at, msgspec.json.decode(data[at : data.find(b"\n", at)], type=Record)
