"""`treadle export`, `replay` and `usage`, which read journals."""

import argparse
import os
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from treadle import Agent, Checkpoints, ConfigError, Transcript, TreadleError, replay, save_replay
from treadle.automation import Spending, Tally
from treadle.events import Diff
from treadle.frontends.cli import shared
from treadle.frontends.cli.options import confinement, flag, one_of, option, repeated
from treadle.frontends.cli.progress import Progress
from treadle.frontends.export import FORMATS, export, format_of
from treadle.frontends.phrases import as_columns, exact_dollars, hit_rate

HEADINGS = ("REQUESTS", "INPUT", "OUTPUT", "CACHE HITS", "COST")
MAX_TITLE_CHARS = 36
which_journal = one_of(
    option("source", nargs="?", metavar="THREAD", help="an id or a journal's path; by default this folder's latest"),
    option("--thread", metavar="ID", help="the same, as an option"),
)


def _format(name: str) -> str:
    return "markdown" if name.lower() == "md" else name.lower()


@which_journal
@option("--format", type=_format, choices=[*FORMATS], help="by default the one that FILE's name implies, else markdown")
@option("--output", "-o", type=Path, metavar="FILE", help="write here, and not to stdout")
def export_command(options: argparse.Namespace) -> None:
    """Write a thread as one HTML page, as Markdown or as an ATIF trajectory."""
    output: Path | None = options.output
    format = options.format or (format_of(output) if output else "markdown")
    with shared.open_agent(options, "export") as agent:
        transcript = Transcript(_chosen_journal(agent, options))
        if output and output.exists() and output.samefile(transcript.journal):
            raise ConfigError(f"{output} is the journal itself. Name another file.")
        with agent.thread(ephemeral=True, cwd=transcript.cwd if transcript.cwd.is_dir() else None) as blank:
            document = export(transcript.journal, format, _changes(agent, transcript), blank.redact).encode()
    if output:
        with open(output, "wb", opener=partial(os.open, mode=0o600)) as stream:
            stream.write(document)
    else:
        sys.stdout.buffer.write(document)


def _chosen_journal(agent: Agent, options: argparse.Namespace) -> Path:
    name: str | None = options.source or options.thread
    return Path(name) if name and (not name.isalnum() or os.path.exists(name)) else agent.threads.path(name)


def _changes(agent: Agent, transcript: Transcript) -> Sequence[Diff]:
    """The thread's diffs from its checkpoints, with what commands changed. None if it ran in a copy, or elsewhere."""
    with suppress(TreadleError):
        if transcript.cwd.is_dir() and agent.threads.path(transcript.id).samefile(transcript.journal):
            return Checkpoints.saved_diff(agent, transcript.id)
    shared.note("Its checkpoints are not here, so the export may lack what its commands changed.")
    return ()


@which_journal
@option("--files", type=Path, metavar="DIR", help="start from a copy of this folder, and not of the thread's own files")
@repeated("--ignore", metavar="REGEX", help="let text that matches differ")
@option("--save", type=Path, metavar="DIR", help="keep the thread and its starting files here, and run nothing")
@confinement
def replay_command(options: argparse.Namespace) -> int:
    """Run a thread's replies again in a scratch copy, and show the results that differ."""
    with Agent(options.cwd) as agent:
        journal = _chosen_journal(agent, options)
    if options.save:
        save_replay(journal, options.save, options.files)
        shared.say(f"Saved. In a test: treadle.testing.assert_replays({str(options.save)!r})")
        return 0
    settings = shared.given_settings(options)
    report = replay(journal, files=options.files, ignore=options.ignore, on_warning=Progress(None).show, **settings)
    shared.say(report.describe())
    return 1 if report.differences else 0


@option("--thread", metavar="ID", help="only this thread")
@flag("--all", "-a", help="the threads of every folder")
@option("--days", type=float, metavar="N", help="only the last N days")
@flag("--json", help="print one JSON object")
def usage_command(options: argparse.Namespace) -> None:
    """Show tokens, cache hits and cost by thread, model and tool, for this folder."""
    if options.days is not None and not options.days > 0:
        raise ConfigError("--days must be a number above 0.")
    with shared.open_agent(options, "exec") as agent:
        saved = agent.threads
    chosen = [saved.get(options.thread)] if options.thread else saved.list(everywhere=options.all)
    batches = agent.folders.batch_logs.glob("*.log") if options.all and not options.thread else ()
    spending = Spending.of(saved, chosen, 0 if options.days is None else time.time() - options.days * 86_400, batches)
    if options.json:
        shared.print_json(spending)
    elif not spending.total.requests:
        print("No requests were found." + ("" if options.all else " --all looks in every folder."))
    else:
        labels = {thread.id: f"{thread.id}  {thread.title[:MAX_TITLE_CHARS]}" for thread in chosen}
        rows = []
        for heading, view in (("THREAD", spending.threads), ("MODEL", spending.models), ("TOOL", spending.tools)):
            ranked = sorted(view.items(), key=lambda entry: -entry[1].usage.total_tokens)
            rows += [(heading, *HEADINGS), *(_row(labels.get(key, key), tally) for key, tally in ranked), ("",) * 6]
        shared.say(as_columns([*rows, _row("Total", spending.total)]))
        if spending.misses:
            misses = [("CACHE MISS", "THREAD", "CAUSE", "TOKENS", "EXTRA COST")]
            for miss in sorted(spending.misses, key=lambda miss: miss.at):
                when = time.strftime("%Y-%m-%d %H:%M", time.localtime(miss.at))
                misses.append((when, miss.thread, miss.cause, f"{miss.tokens:,}", exact_dollars(miss.cost)))
            shared.say(f"\n{as_columns(misses)}")


def _row(name: str, tally: Tally) -> tuple[str, ...]:
    usage = tally.usage
    counts = (f"{count:,}" for count in (tally.requests, usage.input_tokens, usage.output_tokens))
    bound = "at least " if tally.unpriced and usage.cost is not None else ""
    return name, *counts, f"{hit_rate(usage):.0%}", bound + exact_dollars(usage.cost)
