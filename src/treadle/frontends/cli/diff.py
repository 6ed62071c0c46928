"""`treadle diff`."""

import argparse
import sys

from treadle import Checkpoints
from treadle.base.display import plain_text
from treadle.frontends.cli.options import open_agent
from treadle.frontends.cli.undo import chosen_thread, thread_parser


def parser() -> argparse.ArgumentParser:
    made = thread_parser("diff", "Show what the thread changed, or one of its turns or steps.")
    made.add_argument("point", nargs="?", metavar="TURN[.STEP]", help="`treadle undo --list` shows them")
    return made


def main(argv: list[str]) -> int:
    options = parser().parse_args(argv)
    with open_agent(options, "exec") as agent:
        diffs = Checkpoints.saved_diff(agent, chosen_thread(agent, options), options.point)
    for diff in diffs:
        sys.stdout.write(plain_text(diff.unified) if sys.stdout.isatty() else diff.unified)
    if not diffs:
        print("No file changes.", file=sys.stderr)
    return 0
