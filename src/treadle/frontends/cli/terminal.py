"""The terminal app: `treadle` with no sub-command, and `treadle attach`."""

import argparse
import sys
from functools import partial

import treadle
from treadle.frontends.cli.main import COMMANDS
from treadle.frontends.cli.options import Options, Parser, flag, option, parser_of, thread_options
from treadle.frontends.terminal.launch import launch

plain = option("--plain", action="store_const", const="plain", dest="theme", help="plain lines, for screen readers")


@Options
def as_the_program(parser: Parser) -> None:
    parser.prog, parser.usage = "treadle", "treadle [OPTIONS] [PROMPT]\n       treadle COMMAND [--help]"
    parser.epilog = "commands:\n" + "\n".join(f"  {name:22}{summary}" for name, (_, summary) in COMMANDS.items())
    parser.formatter_class = partial(argparse.RawDescriptionHelpFormatter, width=80)
    parser.set_defaults(attach=None, host=None)


@as_the_program
@option("prompt", nargs="*", metavar="PROMPT", help="the first message")
@thread_options
@flag("--worktree", help="work in a copy of the workspace, until /land")
@plain
@option("--version", "-V", action="version", version=f"treadle {treadle.__version__}")
def terminal_command(options: argparse.Namespace) -> int:
    """A coding agent that you can leave alone. With no command, it opens the terminal app."""
    if "--" not in options.argv:
        _refuse_a_command(options.prompt, options.argv)
    return _launch(options)


@option("id", nargs="?", metavar="ID", help="by default the one that most needs you, or else the latest")
@plain
def attach_command(options: argparse.Namespace) -> int:
    """Open a thread in the terminal app. Other windows can have it open too."""
    options.attach = options.id or ""
    return _launch(parser_of("terminal", terminal_command).parse_args([], options))  # which adds the app's defaults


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
