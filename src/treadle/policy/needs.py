"""Whether the policy grants what a call needs beyond the sandbox, and if not, what to ask."""

import glob
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from treadle.policy.action import Action, Need
from treadle.policy.concerns import (
    Concern,
    Policy,
    allow_flags,
    is_plain,
    rememberable,
    uncovered_by,
    understood,
)
from treadle.policy.git_grant import unmet_git, writers
from treadle.policy.installs import is_install, prepares_install
from treadle.policy.rules import exact, narrow


def implied(action: Action, policy: Policy) -> Iterator[Need]:
    """What a command is known to need, or has been granted, without saying so."""
    if action.tool != "shell" or policy.planning:
        return
    if writers(action, policy):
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
            return unmet_git(reason, action, policy)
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
    folder = need.kind == "writable" and os.path.isdir(need.target)
    flags = (f"--add-dir {shlex.quote(need.target)}",) if folder else allow_flags(rule)
    # To create `~/file` takes the whole home folder, which is too much to give for good at a prompt.
    return Concern(reason, () if policy.home.is_relative_to(need.target) else (rule,), flags)


def unmet_host(need: Need, action: Action, policy: Policy, *, widely: bool) -> Concern | None:
    """An install learns from its index where the packages are, so its approval covers that second host too."""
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
    reason += " It installs packages, so this also admits the next public host, from which they may come."
    return Concern(
        reason, rules if all(map(is_install, uncovered)) else one_host.rules, allow_flags(*rules), and_next=True
    )


def changes_things(need: Need) -> bool:
    return need.kind in ("writable", "git", "unsandboxed")


def _unmet_escape(reason: str, action: Action, policy: Policy) -> Concern | None:
    """With nothing left to judge it, a line must be plain, and even its wrappers must be allowed."""
    script = action.script
    if not (script and script.understood and action.commands):
        return Concern(reason, flags=("--sandbox off",))
    if script.assigned or script.writes or not script.literal:
        # It has a subject of its own, so that confirming the line for another reason does not also let it out.
        subject = f"unsandboxed: {action.subject.strip()}"
        confirmed = any(rule.pattern == subject for rule in policy.allowing("confirmed"))
        return None if confirmed else Concern(reason, flags=allow_flags(f"confirmed({subject})"))
    uncovered = uncovered_by(script.commands, policy.allowing("unsandboxed"))
    rules = [f"unsandboxed({exact(command)})" for command in uncovered]
    return rememberable(reason, rules, remember=all(map(is_plain, uncovered))) if uncovered else None
