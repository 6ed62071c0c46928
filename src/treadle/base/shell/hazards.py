"""What a command puts at risk: the system, uncommitted work, or what is in `.git`."""

import os
import re
from fnmatch import fnmatchcase
from itertools import pairwise, takewhile
from pathlib import Path

from treadle.base.shell.script import Command, Unexpanded, after_options, has_option, path_of, without_values

_SYSTEM = ("/bin", "/boot", "/dev", "/etc", "/lib", "/usr", "/var", "/Applications", "/Library", "/System")
_DISKS = ("/dev/sd", "/dev/hd", "/dev/vd", "/dev/xvd", "/dev/nvme", "/dev/mmcblk", "/dev/disk", "/dev/rdisk")
_GIT_VALUED = ("-C", "-c", "--attr-source", "--config-env", "--git-dir", "--namespace", "--shallow-file", "--work-tree")
_GIT_WRITING = frozenset((
    "add", "am", "bisect", "checkout", "cherry-pick", "commit", "fetch", "filter-branch", "gc", "merge", "mv", "pull",
    "push", "read-tree", "rebase", "reset", "restore", "revert", "rm", "switch", "update-index", "update-ref",
))  # fmt: skip
_GIT_UNUSUAL = ("filter-branch", "read-tree", "update-index", "update-ref")
_GIT_READING = frozenset((
    "blame", "cat-file", "check-attr", "check-ignore", "cherry", "count-objects", "describe", "diff", "diff-tree",
    "for-each-ref", "grep", "log", "ls-files", "ls-tree", "merge-base", "range-diff", "rev-list", "rev-parse",
    "shortlog", "show", "show-ref", "status", "verify-commit", "verify-tag",
))  # fmt: skip
_GIT_LISTING = frozenset((
    "list", "show", "-l", "--list", "--contains", "--no-contains", "--merged", "--no-merged", "--points-at", "--sort",
    "--format",
))  # fmt: skip
_GIT_WRITING_FORMS = {
    "apply": ("--index", "--cached", "--3way", "-3"),
    "lfs": ("checkout", "fetch", "pull", "push", "status"),
    "notes": ("add", "append", "copy", "edit", "merge", "prune", "remove"),
    "remote": ("add", "prune", "remove", "rename", "rm", "set-branches", "set-head", "set-url", "update"),
    "sparse-checkout": ("add", "disable", "init", "reapply", "set"),
    "submodule": ("absorbgitdirs", "add", "deinit", "init", "set-branch", "set-url", "sync", "update"),
    "worktree": ("add", "lock", "move", "prune", "remove", "unlock"),
}
# For each sub-command, the options or words with which it discards something.
_GIT_DISCARDING = {
    **dict.fromkeys(("checkout-index", "mv", "rm", "submodule", "worktree"), ("-f", "--force")),
    "branch": ("-C", "-D", "-M", "-f", "--force"),
    "checkout": ("-B", "-f", "-p", "--", "--force", "--ours", "--patch", "--pathspec-from-file", "--theirs"),
    "gc": ("--prune",),
    "push": ("-d", "-f", "--delete", "--force", "--force-with-lease", "--mirror", "--prune"),
    "read-tree": ("--reset",),
    "reflog": ("delete", "expire"),
    "reset": ("--hard", "--merge"),
    "stash": ("clear", "drop"),
    "switch": ("-C", "-f", "--discard-changes", "--force", "--force-create"),
    "update-ref": ("-d",),
}
# Their short options that take a value.
_GIT_VALUED_IN = {
    "branch": ("-u",),
    "checkout": ("-b", "-B"),
    "clean": ("-e",),
    "push": ("-o",),
    "restore": ("-s",),
    "switch": ("-c", "-C"),
    "worktree": ("-b", "-B"),
}
INERT_KEYS = (
    r"(?is)branch\..+\.(remote|pushremote|merge|rebase|description)|submodule\.(.+\.)?(url|active|branch)"
    r"|remote\.(pushdefault|.+\.(url|pushurl|fetch|tagopt|prune|promisor|partialclonefilter))|user\.(name|email)"
    r"|core\.(repositoryformatversion|filemode|logallrefupdates|ignorecase|autocrlf|eol|quotepath|sparsecheckout(cone)?)"
    r"|lfs\.(repositoryformatversion|.+\.(access|locksverify))|pull\.(rebase|ff)|push\.(default|autosetupremote)"
    r"|(advice|color|rerere)\.\w+|fetch\.prune|init\.defaultbranch|merge\.(conflictstyle|ff)|rebase\.auto\w+"
    r"|extensions\.worktreeconfig|index\.sparse"
)
"""The settings that can make git run no program, which a command may therefore change."""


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
    if git_discards(command, cwd):
        return f"`{' '.join(git_words(command)[:2])}` in this form discards work or history."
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
    """The paths that it names. A final link is followed only if the word ends in a slash, as the system does."""
    named = ((word, command.path(word, cwd)) for word in command.words[1:] if word and not word.startswith("-"))
    real = os.path.realpath
    return [Path(real(path)) if word.endswith("/") else Path(real(path.parent), path.name) for word, path in named]


def _takes(target: Path, precious: str) -> bool:
    """Whether the pattern `target` is `precious`, a folder above it, or everything in it."""
    patterns = target.parts[:-1] if target.name in ("*", ".*", "{*,.*}") else target.parts
    return len(patterns) <= len(parts := precious.split("/")) and all(map(fnmatchcase, parts[1:], patterns[1:]))


def git_words(command: Command) -> tuple[str, ...]:
    """The command without git's own options, so that its second word is the sub-command. Empty if it is not git."""
    return ("git", *after_options(command.words[1:], _GIT_VALUED)) if command.program == "git" else ()


def git_subcommand(command: Command) -> tuple[str, tuple[str, ...]]:
    """Git's sub-command and its arguments. Both are empty if there is none."""
    words = git_words(command)
    return "".join(words[1:2]), words[2:]


def git_folder(command: Command, cwd: Path) -> Path:
    """Where git works. Each `-C` starts from the one before."""
    here = command.path(".", cwd)
    for option, value in pairwise(command.words[1 : len(command.words) - len(git_words(command)) + 1]):
        if option == "-C":
            here = path_of(value, here)
    return here


def git_writes(command: Command) -> bool:
    """Whether it changes what is in `.git`. What this misses, the sandbox stops, and a retry is offered."""
    name, arguments = git_subcommand(command)
    if {"--help", "-h", "--dry-run"} & set(arguments[:1]) or (name in ("add", "mv", "rm") and "-n" in arguments):
        return False
    if name in _GIT_WRITING_FORMS:
        return any(word in _GIT_WRITING_FORMS[name] for word in arguments)
    if name == "stash":
        return not _GIT_LISTING.intersection(arguments[:1])
    if name in ("branch", "tag"):
        named = any(not word.startswith("-") or "set-upstream" in word for word in arguments)
        return named and not _GIT_LISTING.intersection(arguments)
    # Unless it checks all files, pre-commit sets unstaged work aside, by way of the index.
    stashes = command.program == "pre-commit" and command.words[1:2] in ((), ("run",))
    stashes &= not has_option(command.words, "-a", "--all-files", "--files")
    return name in _GIT_WRITING or stashes or bool(git_key_set(command))


def git_key_set(command: Command) -> str:
    """The key that `git config` changes in the repository, or nothing."""
    name, arguments = git_subcommand(command)
    if name != "config" or has_option(arguments, "--get*", "--global", "--system", "--file", "-f"):
        return ""
    operands = [word for word in arguments if not word.startswith("-") and word != "get"]
    changes = len(operands) > 1 or has_option(arguments, "--unset*")
    return next((word for word in operands if "." in word), "") if changes else ""


def git_pushes(command: Command) -> bool:
    return git_writes(command) and (git_words(command)[1:2] == ("push",) or git_words(command)[1:3] == ("lfs", "push"))


def is_local_git(command: Command) -> bool:
    """Whether it is everyday work on the repository, which sends nothing anywhere."""
    return git_writes(command) and not git_pushes(command) and git_subcommand(command)[0] not in _GIT_UNUSUAL


def git_reads(command: Command) -> bool:
    """Whether it is known to leave `.git` as it is."""
    name, arguments = git_subcommand(command)
    if has_option(arguments, "--output") or (name == "grep" and has_option(arguments, "-O", "--open-files-in-pager")):
        return False
    lists = name in ("branch", "config", "remote", "stash", "tag", "worktree") and not git_writes(command)
    return name in _GIT_READING or (lists and not has_option(arguments, "-e", "-f", "--edit", "--file"))


def git_discards(command: Command, cwd: Path) -> bool:
    """Whether it throws away work or history."""
    name, arguments = git_subcommand(command)
    operands = [word for word in arguments if not word.startswith("-")]
    arguments = without_values(arguments, _GIT_VALUED_IN.get(name, ()))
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
            if len(operands) > 1 or any(_may_name_files(word, git_folder(command, cwd)) for word in operands):
                return True
    return has_option(arguments, *_GIT_DISCARDING.get(name, ()))


def _may_name_files(word: str, here: Path) -> bool:
    """Whether a word may be a path. No branch's name has a wildcard or a colon, and `:/` means every file."""
    return isinstance(word, Unexpanded) or bool(re.search(r"[*?[:]", word)) or os.path.lexists(here / word)
