"""What a git command does to its repository."""

import os
import re
from itertools import pairwise
from pathlib import Path

from treadle.base.shell.options import after_options, has_option, without_values
from treadle.base.shell.parser import Command, path_of
from treadle.base.shell.words import Unexpanded

_VALUED = ("-C", "-c", "--attr-source", "--config-env", "--git-dir", "--namespace", "--shallow-file", "--work-tree")
_WRITING = frozenset((
    "add", "am", "bisect", "checkout", "cherry-pick", "commit", "fetch", "filter-branch", "gc", "merge", "mv", "pull",
    "push", "read-tree", "rebase", "reset", "restore", "revert", "rm", "switch", "update-index", "update-ref",
))  # fmt: skip
_READING = frozenset((
    "blame", "cat-file", "check-ignore", "describe", "diff", "grep", "log", "ls-files", "ls-tree", "merge-base",
    "rev-list", "rev-parse", "shortlog", "show", "status",
))  # fmt: skip
_LISTING = frozenset((
    "list", "show", "-l", "--list", "--contains", "--no-contains", "--merged", "--no-merged", "--points-at", "--sort",
    "--format",
))  # fmt: skip
_WRITING_FORMS = {
    "apply": ("--index", "--cached", "--3way", "-3"),
    "notes": ("add", "append", "copy", "edit", "merge", "prune", "remove"),
    "worktree": ("add", "move", "prune", "remove"),
}
# For each sub-command, the options or words with which it discards something.
_DISCARDING = {
    "branch": ("-C", "-D", "-M", "-f", "--force"),
    "checkout": ("-B", "-f", "-p", "--", "--force", "--ours", "--patch", "--pathspec-from-file", "--theirs"),
    "checkout-index": ("-f", "--force"),
    "gc": ("--prune",),
    "mv": ("-f", "--force"),
    "push": ("-d", "-f", "--delete", "--force", "--force-with-lease", "--mirror", "--prune"),
    "read-tree": ("--reset",),
    "reflog": ("delete", "expire"),
    "reset": ("--hard", "--merge"),
    "rm": ("-f", "--force"),
    "stash": ("clear", "drop"),
    "submodule": ("-f", "--force"),
    "switch": ("-C", "-f", "--discard-changes", "--force", "--force-create"),
    "update-ref": ("-d",),
    "worktree": ("-f", "--force"),
}
# Their short options that take a value.
_VALUED_IN = {
    "branch": ("-u",),
    "checkout": ("-b", "-B"),
    "clean": ("-e",),
    "push": ("-o",),
    "restore": ("-s",),
    "switch": ("-c", "-C"),
    "worktree": ("-b", "-B"),
}


def normalized(command: Command) -> tuple[str, ...]:
    """The command without git's own options, so that its second word is the sub-command. Empty if it is not git."""
    return ("git", *after_options(command.words[1:], _VALUED)) if command.program == "git" else ()


def folder(command: Command, cwd: Path) -> Path:
    """Where git works. Each `-C` starts from the one before."""
    here = command.path(".", cwd)
    for option, value in pairwise(command.words[1 : len(command.words) - len(normalized(command)) + 1]):
        if option == "-C":
            here = path_of(value, here)
    return here


def writes(command: Command) -> bool:
    """Whether it changes what is in `.git`. What this misses, the sandbox stops, and a retry is offered."""
    if len(words := normalized(command)) < 2 or {"--help", "-h", "--dry-run"} & set(words[2:3]):
        return False
    name, arguments = words[1], words[2:]
    if name in ("add", "mv", "rm") and "-n" in arguments:
        return False
    if name in _WRITING_FORMS:
        return any(word in _WRITING_FORMS[name] for word in arguments)
    if name == "stash":
        return not _LISTING.intersection(arguments[:1])
    if name in ("branch", "tag"):
        return not _LISTING.intersection(arguments) and any(not word.startswith("-") for word in arguments)
    return name in _WRITING


def reads(command: Command) -> bool:
    """Whether it is known to leave `.git` as it is."""
    if len(words := normalized(command)) < 2:
        return False
    name, arguments = words[1], words[2:]
    if has_option(arguments, "--output") or (name == "grep" and has_option(arguments, "-O", "--open-files-in-pager")):
        return False
    return name in _READING or (name in ("branch", "stash", "tag") and not writes(command))


def discards(command: Command, cwd: Path) -> bool:
    """Whether it throws away work or history."""
    if len(words := normalized(command)) < 2:
        return False
    name, operands = words[1], [word for word in words[2:] if not word.startswith("-")]
    arguments = without_values(words[2:], _VALUED_IN.get(name, ()))
    match name:
        case "clean":
            return not has_option(arguments, "-n", "--dry-run")
        case "restore":
            return not has_option(arguments, "-S", "--staged") or has_option(arguments, "-W", "--worktree")
        case "filter-branch" | "filter-repo" | "prune":
            return True
        case "push" if any(word.startswith(("+", ":")) for word in operands):
            return True
        case "checkout" if not has_option(arguments, "-b", "--orphan"):
            if len(operands) > 1 or any(_may_name_files(word, folder(command, cwd)) for word in operands):
                return True
    return has_option(arguments, *_DISCARDING.get(name, ()))


def _may_name_files(word: str, here: Path) -> bool:
    """No branch's name has a wildcard or a colon in it, and `:/` means every file."""
    return isinstance(word, Unexpanded) or bool(re.search(r"[*?[:]", word)) or os.path.lexists(here / word)
