"""A thread as a document: one HTML page, Markdown, or an ATIF trajectory."""

from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path

from msgspec.structs import replace

from treadle import ConfigError, Diff, Transcript
from treadle.frontends.export.secrets import withhold_secrets

FORMATS = ("html", "markdown", "atif")


def format_of(file: Path) -> str:
    return {".html": "html", ".htm": "html", ".json": "atif"}.get(file.suffix.lower(), "markdown")


def export(journal: Path, format: str, changes: Sequence[Diff] = (), redact: Callable[[str], str] = str) -> str:
    """The thread as a document.

    `changes` is all that it changed, from `Checkpoints.diff`, since a journal has only the file tools' part.
    Those diffs are as the files were, so give a thread's `redact` with them.
    """
    if format not in FORMATS:
        raise ConfigError(f"`{format}` is not a format. Use {', '.join(FORMATS)}.")
    transcript = Transcript(journal)
    withhold_secrets(transcript, redact)
    changes = [replace(diff, unified=redact(diff.unified)) for diff in changes]
    document: str = import_module(f"{__name__}.{format}").render(transcript, changes)
    return document
