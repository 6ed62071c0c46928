"""`treadle review`: located findings on uncommitted work, a commit or a branch."""

import argparse

from treadle import TextDelta, review
from treadle.automation import Finding
from treadle.frontends.cli import shared
from treadle.frontends.cli.exec import exit_code, ready_to_run
from treadle.frontends.cli.options import flag, one_of, option, settings
from treadle.frontends.cli.progress import Progress

FOUND = 5


@one_of(
    option("target", nargs="?", default="", help="a commit, a range A..B or a branch; by default, uncommitted work"),
    option("--commit", metavar="REVISION", help="review this one commit"),
    option("--base", metavar="BRANCH", help="review what the current branch adds to this one"),
)
@option("--focus", default="", metavar="TEXT", help="what to look at most closely")
@flag("--json", help="print the findings as one JSON object")
@option("--fail-on", type=str.lower, choices=Finding.SEVERITIES, help=f"exit {FOUND} at a finding this bad or worse")
@flag("--ephemeral", help="save nothing of this review")
@settings
def review_command(options: argparse.Namespace) -> int:
    """Review changes. The findings go to stdout, and progress to stderr."""
    target = f"{options.commit}^0" if options.commit else f"{options.base}...HEAD" if options.base else options.target
    with shared.open_agent(options, "review") as agent:
        thread = agent.thread(ephemeral=options.ephemeral)
        ready_to_run(thread)
        progress = Progress(None if options.ephemeral else agent.cwd)
        thread.listen(lambda event: None if isinstance(event, TextDelta) else progress.show(event))
        result = review(thread, target, options.focus).wait()
        thread.rename(f"Review of {target or 'uncommitted work'}")
    if not result.value:
        return exit_code(result.stop, result.denied)
    if options.json:
        shared.print_json(result.value)
    else:
        shared.say(result.text)
    severe = Finding.SEVERITIES[: Finding.SEVERITIES.index(options.fail_on) + 1] if options.fail_on else ()
    is_found = any(finding.severity in severe for finding in result.value.findings)
    return FOUND if is_found else exit_code(result.stop, result.denied)
