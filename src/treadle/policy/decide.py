"""Every decision is this one function: built-in rules, then deny, ask, allow, the tool's default and the global one.

It keeps no state and changes nothing. All that it asks of the file system is where a path leads.
"""

import glob
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from treadle.base.shell import hazards
from treadle.base.shell.parser import Command
from treadle.policy.action import (
    Action,
    ApprovalReason,
    Need,
    Policy,
    allow_flags,
    confirmation,
    for_commands,
    is_plain,
    other_commands_in_line,
    rememberable,
    uncovered_by,
    understood,
    unmet_git,
    writers,
)
from treadle.policy.rules import AT, END, Rule, exact, forms, is_install, narrow, prepares_install

AND_NEXT = "It installs packages, so this time that also admits the next public host, from which they may come."

_UNJUDGED = "The rules cannot tell what it runs, and there is no sandbox."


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


class Verdict(Struct, frozen=True):
    """A refusal denies. Otherwise concerns ask, and with neither the action is allowed."""

    refusal: str = ""
    concerns: tuple[ApprovalReason, ...] = ()
    needs: tuple[Need, ...] = ()
    """What the call is given if it goes ahead."""
    advice: str = ""
    """The call is not to run as it is, but needs no approval once the model has done this."""


def decide(action: Action, policy: Policy) -> Verdict:
    needs = () if policy.mode == "off" else tuple(dict.fromkeys((*action.needs, *implied(action, policy))))
    if refusal := next(_refusals(action, needs, policy), ""):
        return Verdict(refusal)
    concerns = [
        ApprovalReason(f"The rule `{rule.text}` asks.", personal=True)
        for rule in _hits(policy.ask, action, needs, policy)
    ]
    concerns += _hazards(action, policy)
    concerns += filter(None, (unmet(need, action, policy) for need in needs))
    concerns += _by_default(action, policy)
    # Whoever is asked sees the whole line. With nobody asked, nothing may ride on a rule for git.
    by_rule = not concerns and Need("git") in needs and Need("unsandboxed") not in needs
    if by_rule and (riding := other_commands_in_line(action, policy)):
        return Verdict(
            advice=f"Only git may write to .git, and this line also has {riding.reason}. Send the git commands in a "
            "shell call of their own, and the rest in another. One reply can hold both: they run in order."
        )
    return Verdict("", tuple(dict.fromkeys(concerns)), needs)


def decide_host(action: Action, need: Need, policy: Policy, *, first: bool = True) -> Verdict:
    """For a connection that a call makes once it is under way, to its `first` host or a later one."""
    if rule := next((rule for rule in policy.deny if _forbids(rule, need, action, policy)), None):
        return Verdict(f"the rule `{rule.text}` denies it")
    if rule := next((rule for rule in policy.ask if _forbids(rule, need, action, policy)), None):
        return Verdict(concerns=(ApprovalReason(f"It wants to {need}. The rule `{rule.text}` asks.", personal=True),))
    concern = unmet_connection(need, action, policy, first=first)
    return Verdict(concerns=(concern,) if concern else ())


def _refusals(action: Action, needs: Sequence[Need], policy: Policy) -> Iterator[str]:
    for command in (*action.script.commands, *action.script.writes) if action.script else ():
        if reason := hazards.forbidden(command, action.cwd, policy.home):
            yield f"{reason}, which nothing can allow"
    for rule in _hits(policy.deny, action, needs, policy):
        yield f"the rule `{rule.text}` denies it"
    if policy.planning and any(map(changes_things, needs)):
        yield "this profile is read-only"


def _hits(rules: Sequence[Rule], action: Action, needs: Sequence[Need], policy: Policy) -> Iterator[Rule]:
    """The rules that match any part of the action."""
    for rule in rules:
        if rule.kind in ("read", "edit"):
            paths = action.named if rule.kind == "read" else action.written
            hit = any(rule.denies_path(path, policy.workspace) for path in paths)
        else:
            hit = rule.names_tool(action.tool) or (rule.kind == "shell" and _catches(rule, action))
        if hit or any(_forbids(rule, need, action, policy) for need in needs):
            yield rule


def _forbids(rule: Rule, need: Need, action: Action, policy: Policy) -> bool:
    """Whether a `deny` or `ask` rule matches one thing that the action needs."""
    if need.kind == "git":
        return rule.words == ("git", "commit") and any(map(rule.allows_command, action.commands))
    if need.kind == "host":
        return (rule.kind == "host" or (rule.kind == "network" and _catches(rule, action))) and rule.matches_host(
            need.target
        )
    if need.target:
        kinds = (need.kind, "read" if need.kind == "readable" else "edit")
        return rule.kind in kinds and rule.allows_path(Path(need.target), policy.workspace)
    return rule.kind == need.kind and (rule.pattern == "*" or _catches(rule, action))


def _catches(rule: Rule, action: Action) -> bool:
    return action.script is not None and any(map(rule.denies_command, action.script.commands))


def _hazards(action: Action, policy: Policy) -> Iterator[ApprovalReason]:
    """Only a rule that itself spells out the danger allows it: `git reset --hard` does, and `git *` does not."""
    for command in () if policy.planning else action.commands:
        if reason := hazards.destructive(command, action.cwd, policy.workspace):
            spelling_it_out = (
                rule.words[-1] == END or hazards.destructive(Command(rule.words), action.cwd, policy.workspace)
                for rule in policy.allowing("shell")
                if rule.allows_command(command) and rule.words[-1] != "*"
            )
            if not any(spelling_it_out):
                yield ApprovalReason(reason, flags=allow_flags(exact(command)))
    unjudged = policy.mode == "off" and action.script and not action.script.understood and (policy.deny or policy.ask)
    if unjudged and (concern := confirmation(action, _UNJUDGED, policy)):
        yield concern


def _by_default(action: Action, policy: Policy) -> Iterator[ApprovalReason]:
    """The concerns of a tool that needs approval, or of any change when the approval policy is `always`."""
    if not (action.needs_approval or (policy.ask_always and action.changes)):
        return
    reason = "This tool needs approval." if action.needs_approval else "The approval policy is `always`."
    if any(rule.names_tool(action.tool) for rule in policy.allow):
        return
    if action.script and not understood(action):
        if concern := confirmation(action, reason, policy):
            yield concern
        return
    if not (action.script or action.written):
        yield rememberable(reason, [action.tool])
    if uncovered := uncovered_by(action.commands, policy.allowing("shell")):
        yield for_commands(reason, uncovered)
    for path in action.written:
        if not all(any(r.allows_path(form, policy.workspace) for r in policy.allowing("edit")) for form in forms(path)):
            shown = sorted(str(form).replace(f"{policy.workspace}/", "./", 1) for form in forms(path))
            yield rememberable(reason, [f"edit({glob.escape(form)})" for form in shown])
