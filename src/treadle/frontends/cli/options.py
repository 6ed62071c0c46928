"""Declares the sub-commands' options, on argparse, since a library for that would slow every start.

A sub-command is a function of its parsed options, under decorators that declare them. Its docstring is its help.
"""

import argparse
import os
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

Command = Callable[[argparse.Namespace], int | None]


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        from difflib import get_close_matches

        unknown = message.partition("unrecognized arguments: ")[2].replace("=", " ").split()
        flags = (word for word in unknown if word.startswith("-"))
        meant = get_close_matches(next(flags, ""), self._option_string_actions, cutoff=0.75)
        super().error(f"{message}. Did you mean {meant[0]}?" if meant else message)

    def parse(self, argv: list[str]) -> argparse.Namespace:
        """The options, with this `parser` and the `argv`. Where any number of words may come, options mix with them."""
        options = argparse.Namespace(parser=self, argv=argv)
        if self._subparsers:  # the words that no action takes, and all after `--`, are for another program
            split = (*argv, "--").index("--")
            options.unknown, options.passed = self.parse_known_args(argv[:split], options)[1], argv[split + 1 :]
            return options
        has_words = any(action.nargs in ("*", "+") for action in self._actions)
        return (self.parse_intermixed_args if has_words else self.parse_args)(argv, options)


class Options:
    """A part of a command line, and the decorator that gives it to a sub-command."""

    def __init__(self, add_to: Callable[[Any], object]) -> None:
        self.add_to = add_to

    def __call__(self, command: Command) -> Command:
        vars(command).setdefault("options", []).insert(0, self)
        return command


def parser_of(name: str, command: Command) -> Parser:
    # With no width given, argparse imports shutil and three compressors at every start, to measure the terminal.
    formatter = partial(argparse.HelpFormatter, width=80)
    parser = Parser(f"treadle {name}", description=command.__doc__, formatter_class=formatter, allow_abbrev=False)
    parser.add_argument("--cwd", type=_folder, default=".", metavar="DIR", help="work in this folder")
    for part in getattr(command, "options", ()):
        part.add_to(parser)
    return parser


def option(*names: str, **how: Any) -> Options:
    return Options(lambda parser: parser.add_argument(*names, **how))


flag = partial(option, action="store_true")
repeated = partial(option, action="append", default=[])


def together(*parts: Options) -> Options:
    return Options(lambda parser: [part.add_to(parser) for part in parts])


def one_of(*parts: Options) -> Options:
    return Options(lambda parser: together(*parts).add_to(parser.add_mutually_exclusive_group()))


def usage(text: str) -> Options:
    return Options(lambda parser: setattr(parser, "usage", f"%(prog)s {text}"))


def _folder(given: str) -> str:
    return os.path.realpath(os.path.expanduser(given))


def _table(given: str) -> Any:
    import tomli

    try:
        return dict(**tomli.loads(f"table = {given}")["table"])
    except (ValueError, TypeError, RecursionError):
        raise argparse.ArgumentTypeError("give a TOML table, such as '{key = \"text\"}'") from None


@Options
def other_settings(parser: Parser) -> None:
    """An option for each setting that has none yet. One sentence of the help stands for them all."""
    from msgspec.structs import asdict

    from treadle.base.config.settings import Settings

    parser.epilog = "Any other setting is an option too: --until-rounds 3, --checkpoints false, --env '{CI = \"1\"}'."
    for name, default in asdict(Settings()).items():
        if (spelled := f"--{name.replace('_', '-')}") not in parser._option_string_actions:
            action = "append" if isinstance(default, tuple) else "store"
            kind = _table if isinstance(default, dict) or name == "web_search" else str
            parser.add_argument(spelled, action=action, type=kind, help=argparse.SUPPRESS)


# Each of these sets the setting that its `dest` names.
confinement = together(
    option("--sandbox", metavar="MODE", help="read-only, workspace-write (the default) or off"),
    option("--allow", action="append", metavar="RULE", help="allow without asking, such as 'git commit'"),
    option("--allow-host", action="append", dest="allow_hosts", metavar="HOST", help="let commands reach this host"),
)
settings = together(
    option("--model", "-m", metavar="PROVIDER/MODEL", help="`treadle models` lists those that you can use"),
    option("--effort", metavar="LEVEL", help="how hard to reason: none, minimal, low, medium, high, xhigh, max"),
    option("--profile", metavar="NAME", help="default, plan, minimal, or one of your own"),
    option("--approval", metavar="POLICY", help="on-request (the default), always or never"),
    confinement,
    option("--deny", action="append", metavar="RULE", help="never allow"),
    option("--add-dir", action="append", dest="writable_roots", metavar="DIR", help="let commands write here too"),
    flag("--restricted", default=None, help="offer only the tools that are marked safe"),
    option("--max-cost", metavar="USD", help="stop before spending more than this"),
    option("--max-tokens", metavar="N", help="stop before using more tokens, in and out together"),
    option("--max-steps", metavar="N", help="stop a turn after this many requests to the model"),
    option("--until", metavar="COMMAND", help="keep working until this command passes"),
)
image = repeated("--image", metavar="FILE", help="show the model this image")
thread_options = together(
    one_of(
        flag("--continue", "-c", dest="latest", help="go on with this folder's latest thread"),
        option("--resume", metavar="ID", help="go on with this thread"),
        flag("--ephemeral", help="save nothing of this thread"),
    ),
    repeated("--lift", metavar="SETTING", help="drop a restriction that the thread has kept, such as max_cost, or all"),
    settings,
    image,
)
