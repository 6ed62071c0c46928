"""When a command line may change a repository, or push from one."""

import os
from itertools import accumulate, takewhile
from pathlib import Path

from treadle.base.shell import hazards
from treadle.base.shell.script import Command, is_standard
from treadle.policy.action import Action, ApprovalReason, Policy
from treadle.policy.rules import HARMLESS, LOCAL_GIT, narrow, rule_of

_CHANGE_WHAT_THEY_NAME = ("mkdir", "rm", "tee", "touch")
_LEAVE_GIT_ALONE = (*HARMLESS, *_CHANGE_WHAT_THEY_NAME, "exit", "set", "sleep", "[")


def writers(action: Action, policy: Policy) -> list[Command]:
    """The git commands that are known to change a protected repository."""
    return [each for each in action.commands if hazards.git_writes(each) and in_repository(each, action, policy)]


def unmet_write(text: str, action: Action, policy: Policy) -> ApprovalReason | None:
    """The reason to ask before a line may write to `.git`. The sandbox gives that to all of it, so all is judged."""
    if not (parts := writers(action, policy)):
        parts = [command for command in action.commands if command.program not in HARMLESS]
        if not (parts and action.understood) or _stray_writes(action):
            return policy.confirmation(action, text)
    if not (uncovered := [command for command in policy.uncovered(parts) if not hazards.git_pushes(command)]):
        return None
    safe = [command for command in uncovered if not hazards.destructive(command, action.cwd, policy.workspace)]
    asked, others = ApprovalReason.for_commands(text, safe), other_commands(action, policy) or ApprovalReason("")
    local = {narrow(command) for command in safe if rule_of(LOCAL_GIT).allows_command(command)}
    rules = [LOCAL_GIT if rule in local else rule for rule in (*asked.rules, *others.rules)]
    remember = asked.rules and safe == uncovered  # leave to discard work is never remembered
    text += f" {LOCAL_GIT} is everyday git: to push or discard work still asks." if local and remember else ""
    return ApprovalReason(text, tuple(rules) if remember else (), (*asked.flags, *others.flags))


def unmet_push(text: str, action: Action, policy: Policy) -> ApprovalReason | None:
    """The reason to ask before a push. No answer is remembered for it, though a rule can allow it."""
    if not (pushes := [*filter(hazards.git_pushes, action.commands)]):
        return policy.confirmation(action, text)
    if not (uncovered := policy.uncovered(pushes)):
        return None
    others = other_commands(action, policy) or ApprovalReason("")
    return ApprovalReason(text, flags=(*ApprovalReason.for_commands(text, uncovered).flags, *others.flags))


def other_commands(action: Action, policy: Policy) -> ApprovalReason | None:
    """The parts of the line that no rule allows, and that could use the access which its git commands get."""
    if not (known := writers(action, policy)):
        return None
    if not action.understood:
        return policy.confirmation(action, "a command that cannot be told in advance")
    if stray := _stray_writes(action):
        return policy.confirmation(action, f"`{stray[0]}`")
    harmless = [each for each in action.commands if each.program in _LEAVE_GIT_ALONE or hazards.git_reads(each)]
    known += [command for command in harmless if is_standard(command.words[0])]
    uncovered = policy.uncovered([command for command in action.commands if command not in known])
    return ApprovalReason.for_commands(f"`{uncovered[0]}`", uncovered) if uncovered else None


def _stray_writes(action: Action) -> list[Command]:
    """The redirections and file commands whose target is in a `.git`, or known only to the shell."""
    changers = [command for command in action.commands if command.program in _CHANGE_WHAT_THEY_NAME]
    return [
        command
        for command in (*changers, *(action.script.writes if action.script else ()))
        if not command.plain
        or "$" in command.folder
        or any(".git" in Path(os.path.realpath(command.path(word, action.cwd))).parts for word in command.words[1:])
    ]


def in_repository(command: Command, action: Action, policy: Policy) -> bool:
    """Whether git would work in a repository of the workspace. One elsewhere, as in /tmp, is not protected."""
    folder = hazards.git_folder(command, action.cwd)
    if not folder.is_relative_to(policy.workspace):
        return False
    down = accumulate(folder.relative_to(policy.workspace).parts, Path.joinpath, initial=policy.workspace)
    return any(os.path.lexists(above / ".git") for above in takewhile(os.path.isdir, down))
