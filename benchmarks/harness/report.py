"""A benchmark's command line, and its Markdown."""

import argparse
import os
import shutil
from pathlib import Path


def parser(description, *, tree=False, peers=False):
    made = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    made.add_argument("--quick", action="store_true", help="a smoke run on small inputs, whose figures mean little")
    if tree:
        made.add_argument("--tree", type=_folder, metavar="DIR", help="also run on a copy of this source tree")
    if peers:
        made.add_argument("--codex", type=program, help="Codex's native binary, without the Node launcher")
        made.add_argument("--pi", type=program, help="pi's program, which needs Node on the PATH")
    return made


def _folder(text):
    if not os.path.isdir(text):
        raise argparse.ArgumentTypeError(f"{text} is not a folder")
    return Path(text).resolve()


def program(text):
    if not (found := shutil.which(text)):
        raise argparse.ArgumentTypeError(f"{text} is not a program")
    return os.path.abspath(found)


def table(*headings):
    """Start a table, whose first column names the rows."""
    print()
    row(*headings)
    print(f"|---|{'--:|' * (len(headings) - 1)}")


def row(*cells):
    print(f"| {' | '.join(map(_cell, cells))} |", flush=True)


def _cell(value):
    if isinstance(value, str):
        return value
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"
