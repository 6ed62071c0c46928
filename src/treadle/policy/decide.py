"""Every decision is this one function: built-in rules, then deny, ask, allow, the tool's default and the global one.

It keeps no state and changes nothing. All that it asks of the file system is where a path leads.
"""

import glob
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from treadle.base.shell import hazards
from treadle.base.shell.script import Command
from treadle.policy import git
from treadle.policy.action import Action, ApprovalReason, Need, Policy
from treadle.policy.rules import AT, END, Rule, exact, forms, is_install, narrow, prepares_install

AND_NEXT = "It installs packages, so your answer also covers the next public host, from which they may come."
_CHANGING = ("writable", "git", "push", "unsandboxed")
_UNJUDGED = "The rules cannot tell what it runs, and there is no sandbox."


def implied(action: Action, policy: Policy) -> Iterator[Need]:
    """What a command is known to need, or has been granted, without saying so."""
    if not action.starts_command or policy.planning:
        return
    if writers := git.writers(action, policy):
        yield Need("git")
    if any(map(hazards.git_pushes, writers)):
        yield Need("push")
    for kind in ("dotenv", "unsandboxed"):
        if policy.allowing(kind) and not unmet(Need(kind), action, policy):
            yield Need(kind)


def unmet(need: Need, action: Action, policy: Policy) -> ApprovalReason | None:
    text = f"It wants to {need}."
    if policy.mode == "read-only" and need.kind in _CHANGING:
        return ApprovalReason(f"{text} The sandbox is read-only.", flags=("--sandbox workspace-write",))
    match need.kind:
        case "host":
            return unmet_connection(need, action, policy, first=False)
        case "git":
            return git.unmet_write(text, action, policy)
        case "push":
            return git.unmet_push(text, action, policy)
        case "dotenv":
            named = action.commands and action.understood and not policy.uncovered(action.commands, "dotenv")
            allowed = named or any(rule.pattern == "*" for rule in policy.allowing("dotenv"))
            return None if allowed else ApprovalReason.for_rules(text, ["dotenv(*)"])
        case "unsandboxed":
            return _unmet_escape(text, action, policy)
    if any(rule.allows_path(Path(need.target), policy.workspace) for rule in policy.allowing(need.kind)):
        return None
    # To create `~/file` takes the whole home folder, which is too much to give for good at a prompt.
    remember = not policy.home.is_relative_to(need.target)
    asked = ApprovalReason.for_rules(text, [f"{need.kind}({glob.escape(need.target)})"], remember=remember)
    folder = need.kind == "writable" and os.path.isdir(need.target)
    return replace(asked, flags=(f"--add-dir {shlex.quote(need.target)}",)) if folder else asked


def unmet_connection(need: Need, action: Action, policy: Policy, *, first: bool) -> ApprovalReason | None:
    """The reason to ask about a host. A `network` rule may cover the command, and an install saves such a rule."""
    allowing = (rule for rule in policy.allowing("host") if not ("*" in rule.pattern and need.local))
    if any(rule.matches_host(need.target) for rule in allowing):
        return None
    host = need.target if need.local else re.sub(r":(80|443)$", "", need.target)
    reason = ApprovalReason(f"It wants to {need}.", (f"host({host})",), (f"--allow-host {shlex.quote(host)}",))
    if need.local or not action.understood:
        return reason
    parts = [command for command in action.commands if not prepares_install(command)]
    rules = [rule for rule in policy.allowing("network") if rule.matches_host(need.target)]
    uncovered = [command for command in parts if not any(rule.allows_command(command) for rule in rules)]
    if parts and not uncovered:
        return None
    if not any(map(is_install, parts)):
        return reason
    saved = [f"network({narrow(command)} {AT} {shlex.quote(host)})" for command in uncovered]
    asked = ApprovalReason.for_rules(reason.text, saved)
    if not all(map(is_install, uncovered)):
        asked = replace(asked, rules=reason.rules)
    # Any command of the line may be the one that connects next, so all must be installs.
    and_next = first and all(map(is_install, parts))
    return replace(asked, text=f"{reason.text} {AND_NEXT}", and_next=True) if and_next else asked


def _unmet_escape(text: str, action: Action, policy: Policy) -> ApprovalReason | None:
    """With nothing left to judge it, a line must be plain, and even its wrappers must be allowed."""
    script = action.script
    if not (script and script.understood and action.commands):
        return ApprovalReason(text, flags=("--sandbox off",))
    if script.assigned or script.writes or not script.literal:
        # It has a subject of its own, so that confirming the line for another reason does not also let it out.
        subject = f"unsandboxed: {action.subject.strip()}"
        confirmed = any(rule.pattern == subject for rule in policy.allowing("confirmed"))
        return None if confirmed else ApprovalReason.for_rules(text, [f"confirmed({subject})"], remember=False)
    uncovered = policy.uncovered(script.commands, "unsandboxed")
    rules = [f"unsandboxed({exact(command)})" for command in uncovered]
    return ApprovalReason.for_rules(text, rules, remember=all(c.plain for c in uncovered)) if uncovered else None


class Verdict(Struct, frozen=True):
    """A refusal denies. Otherwise reasons ask, and with neither the action is allowed."""

    refusal: str = ""
    reasons: tuple[ApprovalReason, ...] = ()
    needs: tuple[Need, ...] = ()
    """What the call is given if it goes ahead."""
    advice: str = ""
    """The call is not to run as it is, but needs no approval once the model has done this."""


def decide(action: Action, policy: Policy) -> Verdict:
    needs = () if policy.mode == "off" else tuple(dict.fromkeys((*action.needs, *implied(action, policy))))
    if refusal := next(_refusals(action, needs, policy), ""):
        return Verdict(refusal)
    asking = _hits(policy.ask, action, needs, policy)
    reasons = [ApprovalReason(f"The rule `{rule.text}` asks.", personal=True) for rule in asking]
    reasons += _hazards(action, policy)
    reasons += filter(None, (unmet(need, action, policy) for need in needs))
    reasons += _by_default(action, policy)
    # Whoever is asked sees the whole line. With nobody asked, nothing may ride on a rule for git.
    by_rule = not reasons and Need("git") in needs and Need("unsandboxed") not in needs
    if by_rule and (riding := git.other_commands(action, policy)):
        if policy.attended:
            return Verdict("", (replace(riding, text=f"{riding.text} would share git's right to change .git."),), needs)
        return Verdict(
            advice=f"Only git may write to .git, and this line also has {riding.text}. Send the git commands in a "
            "shell call of their own, and the rest in another. One reply can hold both: they run in order."
        )
    return Verdict("", tuple(dict.fromkeys(reasons)), needs)


def decide_host(action: Action, need: Need, policy: Policy, *, first: bool = True) -> Verdict:
    """For a connection that a call makes once it is under way, to its `first` host or a later one."""
    if rule := next((rule for rule in policy.deny if _forbids(rule, need, action, policy)), None):
        return Verdict(f"the rule `{rule.text}` denies it")
    if rule := next((rule for rule in policy.ask if _forbids(rule, need, action, policy)), None):
        return Verdict(reasons=(ApprovalReason(f"It wants to {need}. The rule `{rule.text}` asks.", personal=True),))
    reason = unmet_connection(need, action, policy, first=first)
    return Verdict(reasons=(reason,) if reason else ())


def _refusals(action: Action, needs: Sequence[Need], policy: Policy) -> Iterator[str]:
    for command in (*action.script.commands, *action.script.writes) if action.script else ():
        if text := hazards.forbidden(command, action.cwd, policy.home):
            yield f"{text}, which nothing can allow"
    for rule in _hits(policy.deny, action, needs, policy):
        yield f"the rule `{rule.text}` denies it"
    if policy.planning and any(need.kind in _CHANGING for need in needs):
        yield "this profile is read-only"


def _hits(rules: Sequence[Rule], action: Action, needs: Sequence[Need], policy: Policy) -> Iterator[Rule]:
    """The rules that match any part of the action."""
    for rule in rules:
        if rule.kind in ("read", "edit"):
            paths = action.named if rule.kind == "read" else action.written
            hit = any(rule.denies_path(path, policy.workspace) for path in paths)
        elif rule.kind == "line" and action.script:
            texts = (action.subject.strip(), *(" ".join(command.words) for command in action.script.commands))
            hit = any(fnmatchcase(text, rule.pattern) for text in texts)
        else:
            hit = rule.names_tool(action.tool) or (rule.kind == "shell" and rule.denies_script(action.script))
        if hit or any(_forbids(rule, need, action, policy) for need in needs):
            yield rule


def _forbids(rule: Rule, need: Need, action: Action, policy: Policy) -> bool:
    """Whether a `deny` or `ask` rule matches one thing that the action needs."""
    if need.kind == "git":
        return rule.words == ("git", "commit") and any(map(rule.allows_command, action.commands))
    if need.kind == "host":
        applies = rule.kind == "host" or (rule.kind == "network" and rule.denies_script(action.script))
        return applies and rule.matches_host(need.target)
    if need.target:
        kinds = (need.kind, "read" if need.kind == "readable" else "edit")
        return rule.kind in kinds and rule.allows_path(Path(need.target), policy.workspace)
    return rule.kind == need.kind and (rule.pattern == "*" or rule.denies_script(action.script))


def _hazards(action: Action, policy: Policy) -> Iterator[ApprovalReason]:
    """Only a rule that itself spells out the danger allows it: `git reset --hard` does, and `git *` does not."""
    for command in () if policy.planning else action.commands:
        if text := hazards.destructive(command, action.cwd, policy.workspace):
            spelling_it_out = (
                rule.words[-1] == END or hazards.destructive(Command(rule.words), action.cwd, policy.workspace)
                for rule in policy.allowing("shell")
                if rule.allows_command(command) and rule.words[-1] != "*"
            )
            if not any(spelling_it_out):
                yield ApprovalReason.for_rules(text, [exact(command)], remember=False)
    unjudged = policy.mode == "off" and action.script and not action.script.understood and (policy.deny or policy.ask)
    if unjudged and (reason := policy.confirmation(action, _UNJUDGED)):
        yield reason


def _by_default(action: Action, policy: Policy) -> Iterator[ApprovalReason]:
    """The reasons to ask about a tool that needs approval, or any change when the approval policy is `always`."""
    asks = action.needs_approval or (policy.ask_always and action.changes)
    if not asks or any(rule.names_tool(action.tool) for rule in policy.allow):
        return
    text = "This tool needs approval." if action.needs_approval else "The approval policy is `always`."
    if action.script and not action.understood:
        yield from filter(None, [policy.confirmation(action, text)])
        return
    if not (action.script or action.written):
        yield ApprovalReason.for_rules(text, [action.tool])
    if uncovered := policy.uncovered(action.commands):
        yield ApprovalReason.for_commands(text, uncovered)
    for path in action.written:
        if not all(any(r.allows_path(form, policy.workspace) for r in policy.allowing("edit")) for form in forms(path)):
            shown = sorted(str(form).replace(f"{policy.workspace}/", "./", 1) for form in forms(path))
            yield ApprovalReason.for_rules(text, [f"edit({glob.escape(form)})" for form in shown])
