"""The built-in rules: what never runs, and what asks first because it throws work away."""

import os
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import Path

from treadle.base.shell import git
from treadle.base.shell.options import after_options, has_option
from treadle.base.shell.parser import Command

_SYSTEM = ("/bin", "/boot", "/dev", "/etc", "/lib", "/usr", "/var", "/Applications", "/Library", "/System")
_DISKS = ("/dev/sd", "/dev/hd", "/dev/vd", "/dev/xvd", "/dev/nvme", "/dev/mmcblk", "/dev/disk", "/dev/rdisk")


def forbidden(command: Command, cwd: Path, home: Path) -> str:
    """Why the command may never run, or nothing."""
    recursive = command.program in ("chmod", "chown", "chgrp") and has_option(command.words, "-R", "--recursive")
    for target in _operands(command, cwd) if recursive else _removed(command, cwd):
        if any(_takes(target, precious) for precious in (str(home), *_SYSTEM)):
            return f"it would wipe out {target}"
    disks = (path for path in _overwritten(command) if path.startswith(_DISKS))
    return next((f"it would overwrite the disk {disk}" for disk in disks), "")


def destructive(command: Command, cwd: Path, workspace: Path) -> str:
    """What the command would throw away, or nothing."""
    if git.discards(command, cwd):
        return f"`{' '.join(git.normalized(command)[:2])}` in this form discards work or history."
    for target in _removed(command, cwd):
        if workspace.is_relative_to(target) or (target.name == ".git" and target.is_relative_to(workspace)):
            return f"It removes {target}."
    return ""


def _overwritten(command: Command) -> list[str]:
    """The files that it overwrites in place. A redirection counts as a command named by its operator."""
    if command.program == "dd":
        return [word.removeprefix("of=") for word in command.words if word.startswith("of=")]
    return [*command.words[1:]] if command.program.startswith(("mkfs", "wipefs", "shred", ">", "&>")) else []


def _removed(command: Command, cwd: Path) -> list[Path]:
    """The trees that the command removes whole."""
    words = command.words
    if command.program == "rm" and has_option(words, "-r", "-R", "--recursive"):
        return _operands(command, cwd)
    if command.program == "mv" and not has_option(words, "-t", "--target-directory"):
        return _operands(command, cwd)[:-1]
    if command.program == "find":
        rest = after_options(words[1:], ()) if words[1:2] in (("-H",), ("-L",), ("-P",)) else words[1:]
        starts = list(takewhile(lambda word: not word.startswith(("-", "(", "!")), rest))
        tests = [word for word in rest[len(starts) :] if word not in ("-depth", "-xdev", "-mindepth", "1")]
        if tests[:1] == ["-delete"] or tests[:2] == ["-exec", "rm"] or tests[:3] == ["-type", "f", "-delete"]:
            return [command.path(word, cwd) for word in starts or ["."]]
    return []


def _operands(command: Command, cwd: Path) -> list[Path]:
    """A final link is followed only if the word ends in a slash, as the system does."""
    named = ((word, command.path(word, cwd)) for word in command.words[1:] if word and not word.startswith("-"))
    real = os.path.realpath
    return [Path(real(path)) if word.endswith("/") else Path(real(path.parent), path.name) for word, path in named]


def _takes(target: Path, precious: str) -> bool:
    """Whether the pattern `target` is `precious`, a folder above it, or everything in it."""
    patterns = target.parts[:-1] if target.name in ("*", ".*", "{*,.*}") else target.parts
    return len(patterns) <= len(parts := precious.split("/")) and all(map(fnmatchcase, parts[1:], patterns[1:]))
