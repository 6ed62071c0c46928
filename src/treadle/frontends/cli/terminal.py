"""The terminal app: `treadle` with no sub-command, and `treadle attach`."""

import argparse
import sys
from functools import partial

import treadle
from treadle.frontends.cli import shared
from treadle.frontends.cli.main import COMMANDS
from treadle.frontends.terminal.launch import launch


def parser() -> argparse.ArgumentParser:
    made = shared.parser("", "A coding agent that you can leave alone. With no command, it opens the terminal app.")
    made.usage = "treadle [OPTIONS] [PROMPT]\n       treadle COMMAND [--help]"
    made.epilog = "commands:\n" + "\n".join(f"  {name:22}{summary}" for name, summary in COMMANDS.items())
    made.formatter_class = partial(argparse.RawDescriptionHelpFormatter, width=80)
    made.add_argument("prompt", nargs="*", metavar="PROMPT", help="the first message")
    shared.add_thread_options(made)
    made.add_argument("--worktree", action="store_true", help="work in a copy of the workspace, until /land")
    _add_plain(made)
    made.set_defaults(attach=None, host=None)
    made.add_argument("--version", "-V", action="version", version=f"treadle {treadle.__version__}")
    return made


def main(argv: list[str]) -> int:
    options = parser().parse_intermixed_args(argv)
    if "--" not in argv:
        _refuse_a_command(options.prompt, argv)
    return _launch(options)


def attach_parser() -> argparse.ArgumentParser:
    made = shared.parser("attach", "Open a thread in the terminal app. Other windows can have it open too.")
    made.add_argument("id", nargs="?", metavar="ID", help="by default the one that most needs you, or else the latest")
    _add_plain(made)
    return made


def attach_main(argv: list[str]) -> int:
    options = attach_parser().parse_args(argv, parser().parse_args([]))
    options.attach = options.id or ""
    return _launch(options)


def _add_plain(made: argparse.ArgumentParser) -> None:
    about = "for screen readers: lines of words, with no colour or motion"
    made.add_argument("--plain", action="store_const", const="plain", dest="theme", help=about)


def _launch(options: argparse.Namespace) -> int:
    if not all(stream and stream.isatty() for stream in (sys.stdin, sys.stdout)):
        raise treadle.ConfigError('The app needs a terminal. In a script or a pipe, use: treadle exec "PROMPT"')
    return launch(options)


def _refuse_a_command(words: list[str], argv: list[str]) -> None:
    """Refuse a sub-command that is misplaced or mistyped, which would go to the model as a message."""
    if not words or " " in (word := words[0].lower()):
        return
    otherwise = "To send it as a message, put -- before it."
    if words[0] in COMMANDS:
        raise treadle.ConfigError(f"Put `{word}` first, and its options after it. {otherwise}")
    if len(words) <= 2 and words[0] == argv[0]:
        from difflib import get_close_matches  # noqa: PLC0415

        known = [*COMMANDS, "--help", "--version", "--resume"]
        jumbled = [name for name in known if sorted(name) == sorted(word)]
        if meant := jumbled or get_close_matches(word, known, cutoff=0.8):
            problem = f"There is no command `{words[0]}`. Did you mean `treadle {meant[0]}`?"
            raise treadle.ConfigError(f"{problem} {otherwise}")
