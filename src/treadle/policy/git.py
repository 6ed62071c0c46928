"""What a git command does to its repository."""

from pathlib import Path

from treadle.policy.shell import Command
from treadle.policy.wrappers import after_options

_VALUED = ("-C", "-c", "--git-dir", "--work-tree", "--namespace", "--config-env")
_WRITING = frozenset((
    "add", "am", "bisect", "checkout", "cherry-pick", "commit", "fetch", "filter-branch", "gc", "merge", "mv", "pull",
    "read-tree", "rebase", "reset", "restore", "revert", "rm", "switch", "update-index", "update-ref",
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


def plain(command: Command) -> tuple[str, ...]:
    """The command without git's own options, so that its second word is the sub-command. Empty if it is not git."""
    return ("git", *after_options(command.words[1:], _VALUED)) if command.program == "git" else ()


def folder(command: Command, cwd: Path) -> Path:
    options = command.words[1 : len(command.words) - len(plain(command)) + 1]
    return command.path(options[options.index("-C") + 1] if "-C" in options[:-1] else ".", cwd)


def writes(command: Command) -> bool:
    """Whether it changes what is in `.git`. What this misses, the sandbox stops, and a retry is offered."""
    if len(words := plain(command)) < 2 or {"--help", "-h", "--dry-run"} & set(words[2:3]):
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
    name = (*plain(command), "", "")[1]
    return name in _READING or (name in ("branch", "stash", "tag") and not writes(command))
