"""`treadle replay`."""

import argparse
from pathlib import Path

from treadle import Agent, replay, save_replay
from treadle.base.display import plain_text
from treadle.frontends.cli import options as shared
from treadle.frontends.cli.export import chosen_journal, journal_parser
from treadle.frontends.cli.progress import Progress


def parser() -> argparse.ArgumentParser:
    made = journal_parser("replay", "Run a thread's replies again in a scratch copy, and show the results that differ.")
    add = made.add_argument
    add("--files", type=Path, metavar="DIR", help="start from a copy of this folder, and not of the thread's own files")
    add("--ignore", action="append", default=[], metavar="REGEX", help="let text that matches differ")
    add("--save", type=Path, metavar="DIR", help="keep the thread and its starting files here, and run nothing")
    add("--sandbox", metavar="MODE", help="read-only, workspace-write (the default) or off")
    add("--allow", action="append", metavar="RULE", help="allow what was approved the first time")
    add("--allow-host", action="append", dest="allow_hosts", metavar="HOST", help="let commands reach this host")
    return made


def main(argv: list[str]) -> int:
    options = parser().parse_args(argv)
    with Agent(options.cwd) as agent:
        journal = chosen_journal(agent, options)
    if options.save:
        save_replay(journal, options.save, options.files)
        print(plain_text(f"Saved. In a test: treadle.testing.assert_replays({str(options.save)!r})"))
        return 0
    settings = shared.given_settings(options)
    report = replay(journal, files=options.files, ignore=options.ignore, on_warning=Progress(None).show, **settings)
    print(plain_text(report.describe()))
    return 1 if report.differences else 0
