"""Programs whose job is to start another command."""

import os
from collections.abc import Sequence
from itertools import takewhile

from msgspec import Struct

from treadle.policy.words import Unexpanded

SHELLS = ("sh", "bash", "zsh", "dash", "ksh")
# The options of each that take the next word as their value.
_PREFIXES = {
    "!": "", "{": "", "builtin": "", "busybox": "", "command": "", "coproc": "", "nohup": "", "setsid": "",
    "doas": "-u -C",
    "env": "-u --unset -C --chdir",
    "exec": "-a",
    "ionice": "-c -n --class --classdata",
    "nice": "-n --adjustment",
    "stdbuf": "-i -o -e",
    "sudo": "-u -g -h -p -C -D -R -T -U --user --group --host --prompt --chdir",
    "time": "-f -o --format --output",
    "timeout": "-k -s --kill-after --signal",
    "watch": "-n --interval",
    "xargs": "-a -d -E -I -L -n -P -s --arg-file --delimiter --max-args --max-procs --max-chars",
}  # fmt: skip
_FIND_ACTIONS = ("-exec", "-execdir", "-ok", "-okdir")


class Wrapped(Struct, frozen=True):
    """What a command starts."""

    commands: tuple[Sequence[str], ...] = ()
    scripts: tuple[str, ...] = ()
    assigned: tuple[str, ...] = ()
    reads_stdin: bool = False
    transparent: bool = True
    """The wrapper adds no power of its own, so whatever allows the rest allows it."""


def unwrap(words: Sequence[str]) -> Wrapped | None:
    program, arguments = os.path.basename(words[0]), words[1:]
    if program in SHELLS:
        found = _shell(arguments)
    elif program == "eval":
        found = Wrapped(scripts=(_line(arguments),))
    elif program == "trap" and len(operands := [word for word in arguments if word != "--"]) > 1:
        found = Wrapped(scripts=(operands[0],))
    elif program == "find":
        rest = iter(arguments)
        commands = (tuple(takewhile(lambda word: word not in (";", "+"), rest)) for at in rest if at in _FIND_ACTIONS)
        found = Wrapped(tuple(commands), transparent=False)
    else:
        found = _prefix(program, arguments) if program in _PREFIXES else None
    if found and not is_standard(words[0]):
        return Wrapped(found.commands, found.scripts, found.assigned, transparent=False)
    return found


def is_standard(program: str) -> bool:
    """Whether the word names the program that everyone means by it, rather than a file such as `./git`."""
    return os.path.dirname(program) in ("", "/bin", "/usr/bin", "/usr/local/bin", "/opt/homebrew/bin")


def after_options(arguments: Sequence[str], valued: Sequence[str]) -> Sequence[str]:
    """What follows the leading options, of which those in `valued` take the next word."""
    index = 0
    while index < len(arguments) and (word := arguments[index]).startswith("-"):
        index += 2 if word in valued else 1
        if word == "--":
            break
    return arguments[index:]


def _shell(arguments: Sequence[str]) -> Wrapped | None:
    valued = [word for word in arguments if word.startswith("-") and word.endswith(("o", "O", "-rcfile", "-init-file"))]
    operands = after_options(arguments, valued)
    options = arguments[: len(arguments) - len(operands)]
    letters = "".join(word for word in options if word.startswith("-") and not word.startswith("--"))
    if "c" in letters:
        return Wrapped(scripts=tuple(operands[:1]), transparent=not any(word.endswith("file") for word in options))
    return Wrapped(reads_stdin=True) if "s" in letters or not (operands or "--version" in options) else None


def _prefix(program: str, arguments: Sequence[str]) -> Wrapped | None:
    if program == "command" and arguments and arguments[0] in ("-v", "-V"):
        return None
    if program == "env" and arguments and arguments[0].startswith(("-S", "--split-string")):
        first = arguments[0].removeprefix("-S").removeprefix("--split-string").removeprefix("=")
        return Wrapped(scripts=(_line([first, *arguments[1:]]),), transparent=False)
    rest = after_options(arguments, _PREFIXES[program].split())[program == "timeout" :]
    assignments = tuple(takewhile(lambda word: "=" in word, rest))
    if not (command := rest[len(assignments) :]):
        return None
    if program == "watch":
        return Wrapped(scripts=(_line(command),))
    if program == "xargs":
        command = (*command, Unexpanded("$@"))
    names = tuple(word.partition("=")[0] for word in assignments)
    return Wrapped((command,), assigned=names, transparent=program not in ("sudo", "doas"))


def _line(words: Sequence[str]) -> str:
    return (Unexpanded if Unexpanded in map(type, words) else str)(" ".join(words))
