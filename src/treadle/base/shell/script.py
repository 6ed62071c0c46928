"""A parsed command line: its simple commands, and how to read their words and options."""

import os
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from msgspec import Struct


class Unexpanded(str):
    """A word with a variable, a substitution or a pattern, kept as written. Only the shell knows its value."""

    __slots__ = ()


class Command(Struct, frozen=True):
    """One simple command, with its quotes removed. A word that the shell will still expand is `Unexpanded`."""

    words: tuple[str, ...]
    folder: str = "."
    """Where it runs if each earlier `cd` succeeds, from where the line starts."""
    wrapper: bool = False
    """Whether it only starts other commands of the script, as `env` and `sh -c` do."""

    @property
    def program(self) -> str:
        return self.words[0].rpartition("/")[2]

    @property
    def plain(self) -> bool:
        return Unexpanded not in map(type, self.words)

    def __str__(self) -> str:
        return " ".join(self.words)[:100]

    def path(self, word: str, cwd: Path) -> Path:
        """What one of its words names as a path, when the line starts in `cwd`."""
        return path_of(word, path_of(self.folder, cwd))


class Script(Struct):
    """What a line does. `parse` shares one among its callers, so none may change it."""

    commands: list[Command] = []
    writes: list[Command] = []
    """Each redirection into a file, as the operator and the file: `(">>", "log")`."""
    reads: list[Command] = []
    assigned: list[str] = []
    """The variables that it sets."""
    understood: bool = True
    """False if it may run something that `commands` lacks."""
    loops: bool = False
    """Whether a command of it may run more than once."""
    literal: bool = True
    """Whether it is only chains and pipes of plain words. Anything richer can run text, such as arithmetic."""


def path_of(word: str, folder: Path) -> Path:
    """What a word names as a path, with `~`, `$HOME` and `$PWD` expanded."""
    if word in ("", "."):
        return folder
    word = re.sub(r"^\$(PWD\b|\{PWD\})", ".", word.replace("\0", ""))
    word = re.sub(r"^\$(HOME\b|\{HOME(:?[-?=][^}]*)?\})", "~", word)
    return Path(os.path.normpath(os.path.join(folder, os.path.expanduser(word))))


def is_standard(program: str) -> bool:
    """Whether the word names the program that everyone means by it, rather than a file such as `./git`."""
    return os.path.dirname(program) in ("", "/bin", "/usr/bin", "/usr/local/bin", "/opt/homebrew/bin")


def after_options(arguments: Sequence[str], valued: Sequence[str]) -> Sequence[str]:
    """What follows the leading options, of which those in `valued` take a value."""
    index = 0
    while index < len(arguments) and (word := arguments[index]).startswith("-"):
        if word == "--":
            return arguments[index + 1 :]
        long = word.startswith("--") and any(option.startswith(word) for option in valued)
        index += 2 if long or word in valued or _value_starts(word, valued) == len(word) else 1
    return arguments[index:]


def without_values(arguments: Sequence[str], valued: Sequence[str]) -> tuple[str, ...]:
    """The arguments without joined values, whose letters would pass for options: `-fenode` becomes `-fe`."""
    return tuple(word[: _value_starts(word, valued)] for word in arguments)


def has_option(arguments: Sequence[str], *options: str) -> bool:
    """Whether any of `options` is given. `-rf` is found in `-f -r`, and `--force` in `--force=yes` and `--for`."""
    words = arguments[: (*arguments, "--").index("--") + 1]
    given = [word for word in words if word.startswith("-") and word != "--"]
    names = [word.partition("=")[0] for word in given if word.startswith("--")]
    letters = {letter for word in given if not word.startswith("--") for letter in word[1:]}
    return any(
        option in words
        or any(fnmatchcase(word.partition("=")[0], option) or fnmatchcase(word, option) for word in given)
        or ("=" not in option and any(map(option.startswith, names)))
        or (option[1:].isalpha() and set(option[1:]) <= letters)
        for option in options
    )


def _value_starts(word: str, valued: Sequence[str]) -> int | None:
    """Where the value starts among joined short options: after the first that takes one."""
    letters = word[1:] if word.startswith("-") and not word.startswith("--") else ""
    return next((end for end, letter in enumerate(letters, 2) if f"-{letter}" in valued), None)
