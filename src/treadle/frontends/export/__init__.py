"""A thread as a document: one HTML page, Markdown, or an ATIF trajectory."""

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from treadle import ConfigError, Diff, Story
from treadle.frontends.export.secrets import withhold_secret_files

FORMATS = ("html", "markdown", "atif")


def export(thread_path: Path, format: str, changes: Sequence[Diff] = ()) -> str:
    """`changes` is all that the thread changed, from `Checkpoints.diff`. A journal has only the file tools' part."""
    if format not in FORMATS:
        raise ConfigError(f"`{format}` is not a format. Use {', '.join(FORMATS)}.")
    story = Story(thread_path)
    withhold_secret_files(story)
    document: str = import_module(f"{__name__}.{format}").render(story, changes)
    return document
