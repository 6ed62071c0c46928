"""A thread as a document: HTML, Markdown or ATIF. It is made to be passed on, so it leaves out secrets."""

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from treadle import ConfigError, Transcript
from treadle.automation import ToolUse
from treadle.base.secrets import is_secret_path
from treadle.events import Diff
from treadle.frontends.export import atif, markdown

WITHHELD = "[Left out, because it involves a secret file.]"


def _html(transcript: Transcript, changes: Sequence[Diff]) -> str:
    from treadle.frontends.web.rendering import document

    return document("export.html", title=transcript.title, transcript=transcript, changes=changes)


FORMATS = {"html": _html, "markdown": markdown.render, "atif": atif.render}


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
    _withhold_secrets(transcript, redact)
    return FORMATS[format](transcript, [replace(diff, unified=redact(diff.unified)) for diff in changes])


def _withhold_secrets(transcript: Transcript, redact: Callable[[str], str]) -> None:
    """Remove secret values, and what went into or out of a secret file. The journal redacted only its inputs."""
    transcript.title, transcript.system = redact(transcript.title), redact(transcript.system)
    for entry in transcript.entries:
        entry.text, entry.reasoning = redact(entry.text), redact(entry.reasoning)
    for use in transcript.uses:
        if secret := next(filter(is_secret_path, _files_named(use)), None):
            arguments = {"path": secret}
            use.result = use.result and replace(use.result, output=WITHHELD, images=(), diffs=(), details=None)
        else:
            arguments = _redacted(use.arguments, redact)
            use.result = use.result and replace(use.result, output=_without_secret_matches(redact(use.result.output)))
        use.call = replace(use.call, arguments=msgspec.json.encode(arguments).decode())


def _files_named(use: ToolUse) -> Iterator[str]:
    arguments = use.arguments
    if isinstance(wrapped := arguments.get("arguments"), dict):
        arguments = wrapped
    yield str(arguments.get("path", ""))
    for word in re.findall(r"[\w./~*-]+", str(arguments.get("command", ""))):
        yield word.rstrip("*")
    yield from re.findall(r"(?m)^\*\*\* [\w ]+: (.+?)\s*$", str(arguments.get("patch", "")))
    if use.result:
        yield from (diff.path for diff in use.result.diffs)
        yield from re.findall(r"(?m)^(?:---|\+\+\+) [ab]/([^\t\n]+)", use.result.output)  # as `git diff` prints them


def _without_secret_matches(output: str) -> str:
    """A search's output less the lines of secret files, which begin `PATH:` if they match and `PATH-12-` if near."""
    return re.sub(
        r"(?m)^(.{1,300}?)(:|-\d+-).*",
        lambda line: f"{line[1]}: {WITHHELD}" if is_secret_path(line[1]) else line[0],
        output,
    )


def _redacted(value: Any, redact: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {name: _redacted(inner, redact) for name, inner in value.items()}
    if isinstance(value, list):
        return [_redacted(inner, redact) for inner in value]
    return redact(value) if isinstance(value, str) else value
