"""What a list of threads shows. Importing the kernel would take longer than listing, so this reads plain JSON."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

LONGEST_TITLE = 80
USE_LOG = "used.v1"
LOG_TAIL = 65_536
RECENT = 100


class ThreadInfo(NamedTuple):
    id: str
    title: str
    updated: float
    cwd: str
    face: str
    excerpt: str = ""
    """In the result of a search, the words around the match."""


def mark_used(journal: Path) -> None:
    """Log the thread's id in its folder. The log only saves time, so a failure to write it costs nothing else."""
    with suppress(OSError), open(journal.with_name(USE_LOG), "ab", 0, opener=partial(os.open, mode=0o600)) as log:
        log.write(os.fsencode(journal.stem) + b"\n")


def latest_first(folders: Sequence[Path]) -> Iterator[Path]:
    """The journals in `folders`. Of thousands, the latest come from the log, and the rest are looked at on demand."""
    recent = _recently_used(folders[0]) if len(folders) == 1 else []
    yield from map(Path, recent)
    every = []
    for folder in map(str, folders):
        with suppress(FileNotFoundError, NotADirectoryError):
            every += [f"{folder}/{name}" for name in os.listdir(folder) if name.endswith(".jsonl")]
    yield from map(Path, _by_time(set(every).difference(recent)))


def _recently_used(folder: Path) -> list[str]:
    """Nothing, unless the log names enough threads to be worth trusting."""
    with suppress(OSError), (folder / USE_LOG).open("rb") as log:
        log.seek(max(0, log.seek(0, os.SEEK_END) - LOG_TAIL))
        ids = [name for name in dict.fromkeys(reversed(log.read().split())) if name.isalnum()][:RECENT]
        if len(ids) == RECENT:
            return _by_time(f"{folder}/{name.decode()}.jsonl" for name in ids)
    return []


def _by_time(journals: Iterable[str]) -> list[str]:
    times = {}
    for journal in journals:
        try:
            times[journal] = os.stat(journal).st_mtime_ns
        except FileNotFoundError:
            continue
    return sorted(times, key=times.__getitem__, reverse=True)


def describe(journal: Path) -> ThreadInfo | None:
    """Reads as far as the first prompt. None for a thread in which nothing has happened, or that is gone."""
    import json

    cwd = face = prompt = ""
    lines = 0
    try:
        with journal.open("rb") as stream:
            updated = os.fstat(stream.fileno()).st_mtime
            for line in stream:
                lines += 1
                with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):  # it is damaged
                    record = json.loads(line)
                    if record["type"] == "thread":
                        cwd, face = record["cwd"], record["face"]
                    elif record["type"] == "message" and "kind" not in (message := record["message"]):
                        prompt = message["items"][0].get("text", "")
                        break
    except OSError:
        return None
    title = saved_title(journal) or as_title(prompt) or "Untitled"
    return ThreadInfo(journal.stem, title, updated, cwd, face) if lines > 1 else None


def title_file(journal: Path) -> Path:
    """A title is kept beside the journal, so that it can be read at once, and changed while the thread is open."""
    return journal.with_suffix(".title")


def saved_title(journal: Path) -> str:
    try:
        return as_title(title_file(journal).read_text("utf-8-sig", "replace"))
    except FileNotFoundError:
        return ""


def as_title(text: str) -> str:
    line = " ".join(text.lstrip()[: LONGEST_TITLE * 8].split())
    return line if len(line) <= LONGEST_TITLE else line[: LONGEST_TITLE - 1] + "…"
