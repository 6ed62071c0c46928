"""Who may write to `.git`. The sandbox can only give that to a whole line, so every part of the line is judged."""

import os
from itertools import accumulate, takewhile
from pathlib import Path

from msgspec.structs import replace

from treadle.base.shell import git, hazards
from treadle.base.shell.parser import Command
from treadle.base.shell.wrappers import is_standard
from treadle.policy.action import Action
from treadle.policy.reasons import (
    ApprovalReason,
    Policy,
    allow_flags,
    confirmation,
    for_commands,
    is_plain,
    uncovered_by,
    understood,
)
from treadle.policy.rules import HARMLESS, narrow

_CHANGE_WHAT_THEY_NAME = ("mkdir", "rm", "tee", "touch")


def writers(action: Action, policy: Policy) -> list[Command]:
    """The git commands that are known to change a protected repository."""
    return [command for command in action.commands if git.writes(command) and _in_repository(command, action, policy)]


def unmet_git(reason: str, action: Action, policy: Policy) -> ApprovalReason | None:
    if not (parts := writers(action, policy)):
        parts = [command for command in action.commands if command.program not in HARMLESS]
        if not (parts and understood(action)) or _stray_writes(action):
            return confirmation(action, reason, policy)
    if not (uncovered := uncovered_by(parts, policy.allowing("shell"))):
        return None
    safe = [command for command in uncovered if not hazards.destructive(command, action.cwd, policy.workspace)]
    concern = (
        for_commands(reason, safe) if safe == uncovered else ApprovalReason(reason, (), allow_flags(*map(narrow, safe)))
    )
    riding = other_commands_in_line(action, policy)
    return replace(concern, flags=(*concern.flags, *riding.flags)) if riding else concern


def other_commands_in_line(action: Action, policy: Policy) -> ApprovalReason | None:
    """The parts of the line that no rule allows, and that could use the access which its git commands get."""
    if not (known := writers(action, policy)):
        return None
    if not understood(action):
        return confirmation(action, "a command that cannot be told in advance", policy)
    if stray := _stray_writes(action):
        return confirmation(action, _quoted(stray[0]), policy)
    others = [command for command in action.commands if command not in known and not _leaves_git_alone(command)]
    uncovered = uncovered_by(others, policy.allowing("shell"))
    return for_commands(_quoted(uncovered[0]), uncovered) if uncovered else None


def _quoted(command: Command) -> str:
    return f"`{' '.join(command.words)[:100]}`"


def _leaves_git_alone(command: Command) -> bool:
    usual = command.program in (*HARMLESS, *_CHANGE_WHAT_THEY_NAME, "exit", "set", "sleep", "[")
    return is_standard(command.words[0]) and (usual or git.reads(command))


def _stray_writes(action: Action) -> list[Command]:
    """The redirections and file commands whose target is in a `.git`, or known only to the shell."""
    changers = [command for command in action.commands if command.program in _CHANGE_WHAT_THEY_NAME]
    return [
        command
        for command in (*changers, *(action.script.writes if action.script else ()))
        if not is_plain(command)
        or "$" in command.folder
        or any(".git" in Path(os.path.realpath(command.path(word, action.cwd))).parts for word in command.words[1:])
    ]


def _in_repository(command: Command, action: Action, policy: Policy) -> bool:
    """A repository that a command makes for itself elsewhere, as in the temp folder, is not protected."""
    folder = git.folder(command, action.cwd)
    if not folder.is_relative_to(policy.workspace):
        return False
    down = accumulate(folder.relative_to(policy.workspace).parts, Path.joinpath, initial=policy.workspace)
    return any(os.path.lexists(above / ".git") for above in takewhile(os.path.isdir, down))
