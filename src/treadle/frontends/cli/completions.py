"""`treadle completions`: a script for the user's shell, derived from each sub-command's parser."""

import argparse
import shlex
from collections.abc import Iterator
from importlib import import_module
from typing import get_args, get_type_hints

from msgspec import Struct

from treadle import Settings
from treadle.frontends.cli.main import COMMANDS


class Word(Struct, frozen=True):
    """An option, or a fixed word such as `list` in `treadle mcp list`."""

    name: str
    help: str = ""
    takes_value: bool = False
    values: tuple[str, ...] = ()
    """What the value may be, if that is known. Otherwise the shell offers files."""


Table = dict[str, list[Word]]
"""By sub-command. The terminal app is the empty name."""


def parser() -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(
        "treadle completions", description='Print completions. Load them with: eval "$(treadle completions bash)"'
    )
    made.add_argument("shell", choices=SCRIPTS)
    return made


def main(argv: list[str]) -> int:
    script = SCRIPTS[parser().parse_args(argv).shell]
    table = {
        name: list(dict.fromkeys(_words(import_module(f"treadle.frontends.cli.{name or 'terminal'}").parser())))
        for name in (*COMMANDS, "")
    }
    print("\n".join(script(table)))
    return 0


def _words(parser: argparse.ArgumentParser) -> Iterator[Word]:
    for action in parser._actions:  # argparse has no public way to list them
        if action.help == argparse.SUPPRESS:
            continue
        choices = tuple(map(str, action.choices or ())) or _literals(get_type_hints(Settings).get(action.dest))
        for flag in action.option_strings:
            yield Word(flag, action.help or "", action.nargs != 0, choices)
        if not action.option_strings:
            yield from map(Word, choices)
        for inner in action.choices.values() if isinstance(action.choices, dict) else ():
            yield from _words(inner) if isinstance(inner, argparse.ArgumentParser) else ()


def _literals(hint: object) -> tuple[str, ...]:
    return (hint,) if isinstance(hint, str) else tuple(value for part in get_args(hint) for value in _literals(part))


def _cases(table: Table, choose: str, offer: str) -> Iterator[str]:
    """The `case` that bash and zsh share. `choose` and `offer` are templates for a value and for a new word."""
    for command, words in table.items():
        yield f"    {command or '*'})"
        yield "      case $previous in"
        for word in words:
            if word.takes_value:
                yield f"        {word.name}) {choose.format(' '.join(word.values)) if word.values else 'files=1'} ;;"
        yield f"        *) {offer.format(' '.join(word.name for word in words))} ;;"
        yield "      esac ;;"


def _bash(table: Table) -> Iterator[str]:
    yield "_treadle() {"
    yield "  local previous=${COMP_WORDS[COMP_CWORD-1]} choices= files="
    yield "  case ${COMP_WORDS[1]} in"
    yield from _cases(table, 'choices="{}"', 'choices="{}"')
    yield "  esac"
    yield f'  [ "$COMP_CWORD" = 1 ] && choices="{" ".join(COMMANDS)} $choices"'
    yield '  [ -n "$files" ] || COMPREPLY=($(compgen -W "$choices" -- "${COMP_WORDS[COMP_CWORD]}"))'
    yield "}"
    yield "complete -o default -F _treadle treadle"


def _zsh(table: Table) -> Iterator[str]:
    commands = " ".join(shlex.quote(f"{name}:{summary}") for name, summary in COMMANDS.items())
    yield "#compdef treadle"
    yield "_treadle() {"
    yield f"  local previous=$words[CURRENT-1] files= commands_=({commands})"
    yield "  (( CURRENT == 2 )) && [[ $PREFIX != -* ]] && { _describe command commands_; return }"
    yield "  case $words[2] in"
    yield from _cases(table, "compadd -- {}", "compadd -- {} || files=1")
    yield "  esac"
    yield "  [[ -z $files ]] || _files"
    yield "}"
    yield 'if [[ $funcstack[1] == _treadle ]]; then _treadle "$@"; else compdef _treadle treadle; fi'


def _fish(table: Table) -> Iterator[str]:
    for name, summary in COMMANDS.items():
        yield shlex.join(["complete", "-c", "treadle", "-f", "-n", "__fish_use_subcommand", "-a", name, "-d", summary])
    for command, words in table.items():
        seen = "__fish_seen_subcommand_from"
        when = f"{seen} {command}" if command else f"not {seen} {' '.join(COMMANDS)}"
        for word in words:
            kind = ("-a", "-s", "-l")[len(word.name) - len(name := word.name.lstrip("-"))]
            value = ["-x", "-a", " ".join(word.values)] if word.values else ["-r"] * word.takes_value
            yield shlex.join(["complete", "-c", "treadle", "-n", when, kind, name, *value, "-d", word.help])


SCRIPTS = {"bash": _bash, "zsh": _zsh, "fish": _fish}
