"""`treadle redo`."""

import argparse

from treadle.frontends.cli.undo import checkpoints_of, kept, report, rewind_parser


def parser() -> argparse.ArgumentParser:
    return rewind_parser("redo", "Reverse the last undo.")


def main(argv: list[str]) -> int:
    options = parser().parse_args(argv)
    with checkpoints_of(options) as checkpoints:
        result = checkpoints.redo(keep=kept(options, checkpoints.redo), preview=options.dry_run)
    return report(result, "Would redo from" if options.dry_run else "Redid from")
