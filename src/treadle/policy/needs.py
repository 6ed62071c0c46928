"""Whether the policy grants what a call needs beyond the sandbox, and if not, what to ask."""

import glob
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from treadle.policy.action import Action, Need
from treadle.policy.reasons import (
    ApprovalReason,
    Policy,
    allow_flags,
    is_plain,
    rememberable,
    uncovered_by,
    understood,
    unmet_git,
    writers,
)
from treadle.policy.rules import AT, exact, is_install, narrow, prepares_install

AND_NEXT = "It installs packages, so this time that also admits the next public host, from which they may come."


def implied(action: Action, policy: Policy) -> Iterator[Need]:
    """What a command is known to need, or has been granted, without saying so."""
    if not action.starts_command or policy.planning:
        return
    if writers(action, policy):
        yield Need("git")
    for kind in ("dotenv", "unsandboxed"):
        if policy.allowing(kind) and not unmet(Need(kind), action, policy):
            yield Need(kind)


def unmet(need: Need, action: Action, policy: Policy) -> ApprovalReason | None:
    reason = f"It wants to {need}."
    if policy.mode == "read-only" and changes_things(need):
        return ApprovalReason(f"{reason} The sandbox is read-only.", flags=("--sandbox workspace-write",))
    match need.kind:
        case "host":
            return _unmet_host(need, policy)
        case "git":
            return unmet_git(reason, action, policy)
        case "dotenv":
            rules = policy.allowing("dotenv")
            named = action.commands and understood(action) and not uncovered_by(action.commands, rules)
            if named or any(rule.pattern == "*" for rule in rules):
                return None
            return rememberable(reason, ["dotenv(*)"])
        case "unsandboxed":
            return _unmet_escape(reason, action, policy)
    if any(rule.allows_path(Path(need.target), policy.workspace) for rule in policy.allowing(need.kind)):
        return None
    rule = f"{need.kind}({glob.escape(need.target)})"
    folder = need.kind == "writable" and os.path.isdir(need.target)
    flags = (f"--add-dir {shlex.quote(need.target)}",) if folder else allow_flags(rule)
    # To create `~/file` takes the whole home folder, which is too much to give for good at a prompt.
    return ApprovalReason(reason, () if policy.home.is_relative_to(need.target) else (rule,), flags)


def unmet_connection(need: Need, action: Action, policy: Policy, *, first: bool) -> ApprovalReason | None:
    """As for any host, except that a `network` rule may cover the command, and that an install saves such a rule."""
    concern = _unmet_host(need, policy)
    if not concern or need.local or not understood(action):
        return concern
    parts = [command for command in action.commands if not prepares_install(command)]
    uncovered = uncovered_by(parts, [rule for rule in policy.allowing("network") if rule.matches_host(need.target)])
    if parts and not uncovered:
        return None
    if not any(map(is_install, parts)):
        return concern
    commands = [narrow(command) for command in uncovered]
    # Where nobody is asked, the install stops at its index, so a flag cannot name the hosts that come after.
    concern = replace(concern, flags=allow_flags(*(f"network({command})" for command in commands)))
    if all(map(is_install, uncovered)):
        host = shlex.quote(_host_pattern(need))
        concern = replace(concern, rules=tuple(f"network({command} {AT} {host})" for command in commands))
    return replace(concern, reason=f"{concern.reason} {AND_NEXT}", and_next=True) if first else concern


def changes_things(need: Need) -> bool:
    return need.kind in ("writable", "git", "unsandboxed")


def _unmet_escape(reason: str, action: Action, policy: Policy) -> ApprovalReason | None:
    """With nothing left to judge it, a line must be plain, and even its wrappers must be allowed."""
    script = action.script
    if not (script and script.understood and action.commands):
        return ApprovalReason(reason, flags=("--sandbox off",))
    if script.assigned or script.writes or not script.literal:
        # It has a subject of its own, so that confirming the line for another reason does not also let it out.
        subject = f"unsandboxed: {action.subject.strip()}"
        confirmed = any(rule.pattern == subject for rule in policy.allowing("confirmed"))
        return None if confirmed else ApprovalReason(reason, flags=allow_flags(f"confirmed({subject})"))
    uncovered = uncovered_by(script.commands, policy.allowing("unsandboxed"))
    rules = [f"unsandboxed({exact(command)})" for command in uncovered]
    return rememberable(reason, rules, remember=all(map(is_plain, uncovered))) if uncovered else None


def _unmet_host(need: Need, policy: Policy) -> ApprovalReason | None:
    if any(
        rule.matches_host(need.target) and not ("*" in rule.pattern and need.local) for rule in policy.allowing("host")
    ):
        return None
    host = _host_pattern(need)
    return ApprovalReason(f"It wants to {need}.", (f"host({host})",), (f"--allow-host {shlex.quote(host)}",))


def _host_pattern(need: Need) -> str:
    return need.target if need.local else re.sub(r":(80|443)$", "", need.target)
