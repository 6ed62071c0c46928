"""`treadle review`: located findings on uncommitted work, a commit or a branch."""

import argparse

from treadle import TextDelta, TurnFinished, review
from treadle.automation import Finding
from treadle.frontends.cli import shared
from treadle.frontends.cli.exec import exit_code, ready_to_run
from treadle.frontends.cli.progress import Progress

FOUND = 5


def parser() -> argparse.ArgumentParser:
    made = shared.parser("review", "Review changes. The findings go to stdout, and progress to stderr.")
    choose = made.add_mutually_exclusive_group().add_argument
    choose("target", nargs="?", default="", help="a commit, a range A..B or a branch; by default, uncommitted work")
    choose("--commit", metavar="REVISION", help="review this one commit")
    choose("--base", metavar="BRANCH", help="review what the current branch adds to this one")
    add = made.add_argument
    add("--focus", default="", metavar="TEXT", help="what to look at most closely")
    add("--json", action="store_true", help="print the findings as one JSON object")
    add("--fail-on", type=str.lower, choices=Finding.SEVERITIES, help=f"exit {FOUND} if a finding is this bad or worse")
    add("--ephemeral", action="store_true", help="save nothing of this review")
    shared.add_settings(made)
    return made


def main(argv: list[str]) -> int:
    options = parser().parse_args(argv)
    target = f"{options.commit}^0" if options.commit else f"{options.base}...HEAD" if options.base else options.target
    with shared.open_agent(options, "review") as agent:
        thread = agent.thread(ephemeral=options.ephemeral)
        ready_to_run(thread)
        progress = Progress(None if options.ephemeral else agent.cwd)
        with thread.events() as events:
            turn = review(thread, target, options.focus)
            for event in events:
                if not isinstance(event, TextDelta):
                    progress.show(event)
                if isinstance(event, TurnFinished):
                    break
        result = turn.wait()
        thread.rename(f"Review of {target or 'uncommitted work'}")
    if not result.value:
        return exit_code(result.stop, result.denied)
    if options.json:
        shared.print_json(result.value)
    else:
        shared.say(result.text)
    severe = Finding.SEVERITIES[: Finding.SEVERITIES.index(options.fail_on) + 1] if options.fail_on else ()
    return (
        FOUND
        if any(finding.severity in severe for finding in result.value.findings)
        else exit_code(result.stop, result.denied)
    )
