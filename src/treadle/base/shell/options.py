"""Reads a program's options as `getopt` would: short ones may be joined, and long ones cut short."""

from collections.abc import Sequence
from fnmatch import fnmatchcase


def after_options(arguments: Sequence[str], valued: Sequence[str]) -> Sequence[str]:
    """What follows the leading options, of which those in `valued` take a value."""
    index = 0
    while index < len(arguments) and (word := arguments[index]).startswith("-"):
        if word == "--":
            return arguments[index + 1 :]
        long = word.startswith("--") and any(option.startswith(word) for option in valued)
        index += 2 if long or word in valued or _value_starts(word, valued) == len(word) else 1
    return arguments[index:]


def without_values(arguments: Sequence[str], valued: Sequence[str]) -> list[str]:
    """With `-e` in `valued`, `-fenode` becomes `-fe`, so that the letters of `node` do not pass for options."""
    return [word[: _value_starts(word, valued)] for word in arguments]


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
    """Among joined short options, the first that takes a value takes the rest of the word, or else the next word."""
    letters = word[1:] if word.startswith("-") and not word.startswith("--") else ""
    return next((end for end, letter in enumerate(letters, 2) if f"-{letter}" in valued), None)
