"""`treadle completions`: a script for the user's shell, which shtab derives from each sub-command's parser."""

import argparse
from typing import get_args, get_type_hints

import shtab

from treadle.features import Settings
from treadle.frontends.cli.main import COMMANDS, subcommand


def parser() -> argparse.ArgumentParser:
    description = 'Print completions. Load them with: eval "$(treadle completions bash)"'
    made = argparse.ArgumentParser("treadle completions", description=description)
    made.add_argument("shell", choices=("bash", "zsh", "fish"))
    return made


def main(argv: list[str]) -> int:
    shell = parser().parse_args(argv).shell
    root = subcommand("terminal", "parser")()
    root._actions[:] = [action for action in root._actions if action.option_strings]  # a prompt is not completed
    commands = root.add_subparsers()
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary, add_help=False, parents=[subcommand(name, "parser")()])
    _add_values(root)
    # In zsh, shtab registers its function only under `eval`. A script that is sourced should do so too.
    print(shtab.complete(root, shell).replace("$zsh_eval_context[-1] == eval", "$funcstack[1] != _treadle"))
    return 0


def _add_values(parser: argparse.ArgumentParser) -> None:
    """Have each argument offer the values of its setting, or else files."""
    settings = get_type_hints(Settings)
    for action in parser._actions:  # argparse has no public way to list them
        if isinstance(action.choices, dict):
            for inner in action.choices.values():
                _add_values(inner)
        elif values := action.choices or _literals(settings.get(action.dest)):
            action.choices = values
        elif action.nargs != 0:
            vars(action)["complete"] = shtab.FILE


def _literals(hint: object) -> tuple[str, ...]:
    return (hint,) if isinstance(hint, str) else tuple(value for part in get_args(hint) for value in _literals(part))
