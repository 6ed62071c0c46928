"""Reads the words of one command: its options, as `getopt` would, and any other command that it starts."""

import os
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from itertools import takewhile

from msgspec import Struct
from msgspec.structs import replace

_SHELLS = ("sh", "bash", "zsh", "dash", "ksh")
# The options of each that take the next word as their value.
_PREFIXES = {
    "!": "", "{": "", "builtin": "", "busybox": "", "command": "", "coproc": "", "nohup": "", "setsid": "",
    "doas": "-u -C",
    "env": "-a -u -C -P --argv0 --unset --chdir",
    "exec": "-a",
    "ionice": "-c -n --class --classdata",
    "nice": "-n --adjustment",
    "stdbuf": "-i -o -e --input --output --error",
    "sudo": "-a -c -g -h -p -r -t -u -C -D -R -T -U --auth-type --chdir --chroot --close-from --command-timeout "
            "--group --host --other-user --prompt --role --type --user",
    "time": "-f -o --format --output",
    "timeout": "-k -s --kill-after --signal",
    "watch": "-n -q --interval --equexit",
    "xargs": "-a -d -n -s -E -I -J -L -P -R -S --arg-file --delimiter --max-args --max-chars --max-procs "
             "--process-slot-var",
}  # fmt: skip
_FIND_ACTIONS = ("-exec", "-execdir", "-ok", "-okdir")


class Unexpanded(str):
    """A word with a variable, a substitution or a pattern, kept as written. Only the shell knows its value."""

    __slots__ = ()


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
    """The arguments without joined values, whose letters would pass for options: `-fenode` becomes `-fe`."""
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
    """Where the value starts among joined short options: after the first that takes one."""
    letters = word[1:] if word.startswith("-") and not word.startswith("--") else ""
    return next((end for end, letter in enumerate(letters, 2) if f"-{letter}" in valued), None)


class Wrapped(Struct, frozen=True):
    """What a command starts."""

    commands: tuple[Sequence[str], ...] = ()
    scripts: tuple[str, ...] = ()
    """Whole command lines, as `sh -c` takes."""
    assigned: tuple[str, ...] = ()
    reads_stdin: bool = False
    """Whether it runs its standard input as a script."""
    transparent: bool = True
    """Whether the wrapper adds no power of its own, so whatever allows the rest allows it."""


def unwrap(words: Sequence[str]) -> Wrapped | None:
    program, arguments = os.path.basename(words[0]), words[1:]
    if program in _SHELLS:
        found = _shell(arguments)
    elif program == "eval":
        found = Wrapped(scripts=(joined(after_options(arguments, ()), " "),))
    elif program in ("source", "."):
        found = _script_file(arguments)
    elif program == "trap" and len(operands := [word for word in arguments if word != "--"]) > 1:
        found = Wrapped(scripts=(operands[0],))
    elif program == "find":
        rest = iter(arguments)
        commands = (tuple(takewhile(lambda word: word not in (";", "+"), rest)) for at in rest if at in _FIND_ACTIONS)
        found = Wrapped(tuple(commands), transparent=False)
    else:
        found = _prefix(program, arguments) if program in _PREFIXES else None
    return replace(found, transparent=False) if found and not is_standard(words[0]) else found


def is_standard(program: str) -> bool:
    """Whether the word names the program that everyone means by it, rather than a file such as `./git`."""
    return os.path.dirname(program) in ("", "/bin", "/usr/bin", "/usr/local/bin", "/opt/homebrew/bin")


def _shell(arguments: Sequence[str]) -> Wrapped | None:
    arguments = [f"-{word[1:]}" if word.startswith("+") else word for word in arguments]  # `+x` turns `-x` off
    valued = [word for word in arguments if re.fullmatch(r"-\w*[oO]\w*|--rcfile|--init-file", word)]
    operands = after_options(arguments, valued)
    options = arguments[: len(arguments) - len(operands)]
    letters = "".join(word for word in options if word.startswith("-") and not word.startswith("--"))
    if "c" in letters:
        return Wrapped(scripts=tuple(operands[:1]), transparent=not any(word.endswith("file") for word in options))
    if "s" in letters or not (operands or "--version" in options):
        return Wrapped(reads_stdin=True)
    return _script_file(operands)


def _script_file(operands: Sequence[str]) -> Wrapped | None:
    """The script, if the line itself supplies it. One in a file is a program like any other."""
    file = operands[0] if operands else ""
    if file.startswith("<("):
        return Wrapped(scripts=(Unexpanded(),))
    return Wrapped(reads_stdin=True) if file in ("/dev/stdin", "/dev/fd/0") else None


def _prefix(program: str, arguments: Sequence[str]) -> Wrapped | None:
    if program == "command" and arguments and arguments[0] in ("-v", "-V"):
        return None
    rest = after_options(arguments, _PREFIXES[program].split())
    for at, option in enumerate(arguments[: len(arguments) - len(rest)]):
        if program == "env" and (split := re.match(r"-[iv]*S|--split-string=?", option)):
            return Wrapped(scripts=(joined([option[split.end() :], *arguments[at + 1 :]], " "),), transparent=False)
    if program == "timeout":
        rest = rest[1:]  # the duration
    assignments = tuple(takewhile(lambda word: "=" in word, rest))
    if not (command := rest[len(assignments) :]):
        return None
    if program == "watch":
        return Wrapped(scripts=(joined(command, " "),))
    if program == "xargs":
        command = (*command, Unexpanded("$@"))
    names = tuple(word.partition("=")[0] for word in assignments)
    return Wrapped((command,), assigned=names, transparent=program not in ("sudo", "doas"))


def joined(words: Sequence[str], separator: str = "") -> str:
    """The words as one, which is `Unexpanded` if any of them is."""
    text = separator.join(words)
    return Unexpanded(text) if Unexpanded in map(type, words) else text
