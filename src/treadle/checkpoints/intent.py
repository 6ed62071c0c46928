"""What a command line plainly does to files, read from its words before it runs."""

import glob
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec import Struct

from treadle.base.shell import hazards
from treadle.base.shell.hazards import destructive
from treadle.base.shell.parser import Command, Script
from treadle.base.shell.words import Unexpanded, has_option

_REMOVE = ("rm", "unlink", "trash")
_OVERWRITE = ("shred", "truncate", "tee")
_CHANGE = ("mv", "cp", "ln", "sed", "perl", "touch", "mkdir", "rmdir", "chmod", "install", "patch")


class Intent(Struct):
    """What a command line means to do. Its paths are relative to the workspace."""

    removes: list[str] = []
    overwrites: list[str] = []
    """In place, which a hard link does not survive."""
    touches: list[str] = []
    """Whatever it may change, and the folders in which it works."""
    discards_in_git: bool = False
    prunes_git: bool = False
    reaches_git: bool = False
    """Nothing keeps it from deleting `.git`, whatever its words say."""
    already_asked: bool = False
    """The policy asks about it of its own accord."""


def intent_of(script: Script, cwd: Path, workspace: Path) -> Intent:
    intent = Intent()

    def paths(command: Command, words: Sequence[str], *, follow: bool = False) -> list[str]:
        found = (relative(path, workspace, follow=follow) for path in _expanded(command, words, cwd))
        return [path for path in found if path is not None]

    for write in script.writes:
        targets = paths(write, write.words[1:], follow=True)
        (intent.touches if ">>" in write.words[0] else intent.overwrites).extend(targets)
    for command in script.commands:
        program, words = command.program, command.words
        operands = [word for word in words[1:] if word and not word.startswith("-")]
        hazard = destructive(command, cwd, workspace)
        if program in _REMOVE:
            intent.removes += paths(command, operands)
        elif program == "find" and "-delete" in words and not has_option(words, "-name", "-iname", "-path", "-empty"):
            intent.removes += paths(command, operands[:1])
        elif program in _OVERWRITE and not has_option(words, "-a", "--append"):
            intent.overwrites += paths(command, operands, follow=True)
        elif program == "dd":
            intent.overwrites += paths(command, [word[3:] for word in words if word.startswith("of=")], follow=True)
        elif program in _CHANGE:
            intent.touches += paths(command, operands)
            if program in ("cp", "mv"):
                targets = [path for path in paths(command, operands[-1:]) if (workspace / path).is_file()]
                (intent.overwrites if program == "cp" else intent.removes).extend(targets)
        elif program == "git":
            intent.discards_in_git |= bool(hazard)
            intent.prunes_git |= bool(hazard) and hazards.git_words(command)[1].startswith(
                ("gc", "prune", "filter", "reflog")
            )
        intent.already_asked |= bool(hazard) and program != "git"
        intent.touches += paths(command, ["."], follow=True)
    intent.prunes_git |= any(path in ("", ".git") or path.startswith(".git/") for path in intent.removes)
    intent.touches += intent.removes + intent.overwrites
    return intent


def relative(path: Path, workspace: Path, *, follow: bool) -> str | None:
    """None if it is outside. `follow` goes through a final link."""
    if path == workspace:
        return ""
    real = os.path.realpath(path) if follow else os.path.join(os.path.realpath(path.parent), path.name)
    inside = os.path.join(workspace, "")
    return "" if real == str(workspace) else real.removeprefix(inside) if real.startswith(inside) else None


def _expanded(command: Command, words: Sequence[str], cwd: Path) -> Iterator[Path]:
    for word in words:
        if len(word) > 4096 or "\0" in word:
            continue
        if isinstance(word, Unexpanded) and not word.startswith(("/", "~", "$")):
            here = command.path(".", cwd)
            yield from (command.path(match, cwd) for match in glob.iglob(word, root_dir=here))
        elif isinstance(word, Unexpanded):
            yield from map(Path, glob.iglob(str(command.path(word, cwd))))
        else:
            yield command.path(word, cwd)
