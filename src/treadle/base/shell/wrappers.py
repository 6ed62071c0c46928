"""Programs whose job is to start another command."""

import os
import re
from collections.abc import Sequence
from itertools import takewhile

from msgspec import Struct
from msgspec.structs import replace

from treadle.base.shell.options import after_options
from treadle.base.shell.words import Unexpanded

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


class Wrapped(Struct, frozen=True):
    """What a command starts."""

    commands: tuple[Sequence[str], ...] = ()
    scripts: tuple[str, ...] = ()
    """Whole command lines, as `sh -c` takes."""
    assigned: tuple[str, ...] = ()
    reads_stdin: bool = False
    """It runs its standard input as a script."""
    transparent: bool = True
    """The wrapper adds no power of its own, so whatever allows the rest allows it."""


def unwrap(words: Sequence[str]) -> Wrapped | None:
    program, arguments = os.path.basename(words[0]), words[1:]
    if program in _SHELLS:
        found = _shell(arguments)
    elif program == "eval":
        found = Wrapped(scripts=(_line(after_options(arguments, ())),))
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
    """A script in a file is a program like any other. One that the line itself supplies is part of the line."""
    file = operands[0] if operands else ""
    if file.startswith("<("):
        return Wrapped(scripts=(Unexpanded(),))
    return Wrapped(reads_stdin=True) if file in ("/dev/stdin", "/dev/fd/0") else None


def _prefix(program: str, arguments: Sequence[str]) -> Wrapped | None:
    if program == "command" and arguments and arguments[0] in ("-v", "-V"):
        return None
    rest = after_options(arguments, _PREFIXES[program].split())
    for at, option in enumerate(arguments[: len(arguments) - len(rest)] if program == "env" else ()):
        if split := re.match(r"-[iv]*S|--split-string=?", option):
            return Wrapped(scripts=(_line([option[split.end() :], *arguments[at + 1 :]]),), transparent=False)
    if program == "timeout":
        rest = rest[1:]  # the duration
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
