"""`treadle export`."""

import argparse
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from treadle import Agent, Checkpoints, ConfigError, Diff, Transcript, TreadleError
from treadle.frontends.cli import options as shared
from treadle.frontends.export import FORMATS, export, format_of


def parser() -> argparse.ArgumentParser:
    made = journal_parser("export", "Write a thread as one HTML page, as Markdown or as an ATIF trajectory.")
    add = made.add_argument
    add("--format", type=_format, choices=FORMATS, help="by default the one that FILE's name implies, else markdown")
    add("--output", "-o", type=Path, metavar="FILE", help="write here, and not to stdout")
    return made


def main(argv: list[str]) -> int:
    options = parser().parse_args(argv)
    output: Path | None = options.output
    format = options.format or (format_of(output) if output else "markdown")
    with shared.open_agent(options, "export") as agent:
        transcript = Transcript(chosen_journal(agent, options))
        journal = transcript.journal
        if output and output.exists() and output.samefile(journal):
            raise ConfigError(f"{output} is the journal itself. Name another file.")
        with agent.thread(ephemeral=True, cwd=transcript.cwd if transcript.cwd.is_dir() else None) as blank:
            document = export(journal, format, _changes(agent, transcript), blank.scope.redact).encode()
    if output:
        with open(output, "wb", opener=partial(os.open, mode=0o600)) as stream:
            stream.write(document)
    else:
        sys.stdout.buffer.write(document)
    return 0


def journal_parser(command: str, description: str) -> argparse.ArgumentParser:
    made = shared.parser(command, description)
    add = made.add_mutually_exclusive_group().add_argument
    add("source", nargs="?", metavar="THREAD", help="an id or a journal's path; by default this folder's latest thread")
    add("--thread", metavar="ID", help="the same, as an option")
    return made


def chosen_journal(agent: Agent, options: argparse.Namespace) -> Path:
    name: str | None = options.source or options.thread
    return Path(name) if name and (not name.isalnum() or os.path.exists(name)) else agent.threads.path(name)


def _format(name: str) -> str:
    return "markdown" if name.lower() == "md" else name.lower()


def _changes(agent: Agent, transcript: Transcript) -> Sequence[Diff]:
    """Checkpoints know what commands changed too. A thread that ran in a copy, or elsewhere, goes without."""
    with suppress(TreadleError):
        if transcript.cwd.is_dir() and agent.threads.path(transcript.id).samefile(transcript.journal):
            return Checkpoints.saved_diff(agent, transcript.id)
    return ()
