"""Whether the policy grants what a call needs beyond the sandbox, and if not, what to ask."""

import glob
import os
import re
import shlex
from collections.abc import Iterator
from itertools import accumulate, takewhile
from pathlib import Path

from treadle.policy import git, hazards
from treadle.policy.action import Action, Need
from treadle.policy.concerns import (
    Concern,
    Policy,
    allow_flags,
    confirmation,
    for_commands,
    is_plain,
    rememberable,
    uncovered_by,
    understood,
)
from treadle.policy.installs import is_install, prepares_install
from treadle.policy.rules import HARMLESS, exact, narrow
from treadle.policy.shell import Command


def implied(action: Action, policy: Policy) -> Iterator[Need]:
    """What a command is known to need, or has been granted, without saying so."""
    if action.tool != "shell" or policy.planning:
        return
    if any(_changes_repository(command, action, policy) for command in action.commands):
        yield Need("git")
    for kind in ("dotenv", "unsandboxed"):
        if policy.allowing(kind) and not unmet(Need(kind), action, policy):
            yield Need(kind)


def unmet(need: Need, action: Action, policy: Policy) -> Concern | None:
    reason = f"It wants to {need}."
    if policy.mode == "read-only" and changes_things(need):
        return Concern(f"{reason} The sandbox is read-only.", flags=("--sandbox workspace-write",))
    match need.kind:
        case "host":
            return unmet_host(need, action, policy, widely=False)
        case "git":
            return _unmet_git(reason, action, policy)
        case "dotenv":
            rules = policy.allowing("dotenv")
            named = action.commands and understood(action) and not uncovered_by(action.commands, rules)
            if named or any(rule.pattern == "*" for rule in rules):
                return None
            return rememberable(reason, ["dotenv(*)"])
        case "unsandboxed":
            return _unmet_escape(reason, action, policy)
    if any(rule.holds(Path(need.target), policy.workspace) for rule in policy.allowing(need.kind)):
        return None
    rule = f"{need.kind}({glob.escape(need.target)})"
    flags = (f"--add-dir {shlex.quote(need.target)}",) if need.kind == "writable" else allow_flags(rule)
    # To create `~/file` takes the whole home folder, which is too much to give for good at a prompt.
    return Concern(reason, () if policy.home.is_relative_to(need.target) else (rule,), flags)


def unmet_host(need: Need, action: Action, policy: Policy, *, widely: bool) -> Concern | None:
    """An install learns its later hosts from its first, so there the thing to approve is the command."""
    if any(rule.admits(need.target) and not ("*" in rule.pattern and need.local) for rule in policy.allowing("host")):
        return None
    reason, host = f"It wants to {need}.", need.target if need.local else re.sub(r":(80|443)$", "", need.target)
    one_host = Concern(reason, (f"host({host})",), (f"--allow-host {shlex.quote(host)}",))
    if need.local or not widely or not understood(action):
        return one_host
    parts = [command for command in action.commands if not prepares_install(command)]
    if not (uncovered := uncovered_by(parts, policy.allowing("network"))) and parts:
        return None
    if not any(map(is_install, parts)):
        return one_host
    rules = tuple(dict.fromkeys(f"network({narrow(command)})" for command in uncovered))
    reason += " It installs packages, so this also admits the other public hosts that it goes on to."
    return Concern(reason, rules if all(map(is_install, uncovered)) else one_host.rules, allow_flags(*rules), wide=True)


def changes_things(need: Need) -> bool:
    return need.kind in ("writable", "git", "unsandboxed")


def _unmet_git(reason: str, action: Action, policy: Policy) -> Concern | None:
    """The whole line gets the grant, as the repository's hooks do. So no other part may be aimed at `.git`."""
    known = [command for command in action.commands if _changes_repository(command, action, policy)]
    others = [command for command in action.commands if not git.plain(command)]
    words = (word for command in (*others, *(action.script.writes if action.script else ())) for word in command.words)
    aimed = any(re.search(r"(?<![\w-])\.git(?![\w-])", word) for word in words)
    parts = known or [command for command in action.commands if command.program not in HARMLESS]
    if aimed or not parts or not (action.script and action.script.understood):
        return confirmation(action, reason, policy)
    if not (uncovered := uncovered_by(parts, policy.allowing("shell"))):
        return None
    if any(hazards.destructive(command, action.cwd, policy.workspace) for command in uncovered):
        safe = [command for command in uncovered if not hazards.destructive(command, action.cwd, policy.workspace)]
        return Concern(reason, flags=allow_flags(*map(narrow, safe)))
    return for_commands(reason, uncovered)


def _unmet_escape(reason: str, action: Action, policy: Policy) -> Concern | None:
    """With nothing left to judge it, a line must be plain, and even its wrappers must be allowed."""
    script = action.script
    if not (script and script.understood and action.commands):
        return Concern(reason, flags=("--sandbox off",))
    if script.assigned or script.writes or not script.literal:
        return confirmation(action, reason, policy)
    uncovered = uncovered_by(script.commands, policy.allowing("unsandboxed"))
    rules = [f"unsandboxed({exact(command)})" for command in uncovered]
    return rememberable(reason, rules, remember=all(map(is_plain, uncovered))) if uncovered else None


def _changes_repository(command: Command, action: Action, policy: Policy) -> bool:
    """A repository that a command makes for itself elsewhere, as in the temp folder, is not protected."""
    if not git.writes(command):
        return False
    folder = git.folder(command, action.cwd)
    if not folder.is_relative_to(policy.workspace):
        return False
    down = accumulate(folder.relative_to(policy.workspace).parts, Path.joinpath, initial=policy.workspace)
    return any(os.path.lexists(above / ".git") for above in takewhile(os.path.isdir, down))
