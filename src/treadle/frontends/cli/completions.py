"""`treadle completions`: a script for the user's shell, which shtab derives from each sub-command's parser."""

import argparse
from typing import get_args, get_type_hints

import shtab

from treadle.features import Settings
from treadle.frontends.cli.main import COMMANDS, subcommand
from treadle.frontends.cli.options import option


@option("shell", choices=("bash", "zsh", "fish"))
def completions_command(options: argparse.Namespace) -> None:
    """Print completions. Load them with: eval "$(treadle completions bash)", or the same for zsh or fish."""
    root = subcommand("terminal")[0]
    root._actions[:] = [action for action in root._actions if action.option_strings]  # a prompt is not completed
    commands = root.add_subparsers()
    for name, (_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary, add_help=False, parents=[subcommand(name)[0]])
    _add_values(root)
    # In zsh, shtab registers its function only under `eval`. A script that is sourced should do so too.
    print(shtab.complete(root, options.shell).replace("$zsh_eval_context[-1] == eval", "$funcstack[1] != _treadle"))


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
