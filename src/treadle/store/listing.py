"""What a list of threads shows. Importing the kernel would take longer than listing, so this reads plain JSON."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

LONGEST_TITLE = 80


class ThreadInfo(NamedTuple):
    id: str
    title: str
    updated: float
    cwd: str
    face: str
    excerpt: str = ""
    """In the result of a search, the words around the match."""


def latest_first(folders: Iterable[Path]) -> Iterator[Path]:
    """The journals in `folders`. None is opened."""
    found = []
    for folder in folders:
        with suppress(FileNotFoundError, NotADirectoryError):
            handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            try:
                for name in os.listdir(handle):
                    if name.endswith(".jsonl"):
                        try:
                            found.append((os.stat(name, dir_fd=handle).st_mtime_ns, name, folder))
                        except FileNotFoundError:
                            continue
            finally:
                os.close(handle)
    return (folder / name for _, name, folder in sorted(found, reverse=True))


def describe(journal: Path) -> ThreadInfo | None:
    """Reads as far as the first prompt. None for a thread in which nothing has happened, or that is gone."""
    cwd = face = prompt = ""
    lines = 0
    try:
        with journal.open("rb") as stream:
            updated = os.fstat(stream.fileno()).st_mtime
            for line in stream:
                lines += 1
                with suppress(ValueError, LookupError, TypeError, RecursionError):  # a resume reports the damage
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
