"""Every decision is this one function: built-in rules, then deny, ask, allow, the tool's default and the global one.

It keeps no state and changes nothing. All that it asks of the file system is where a path leads.
"""

import glob
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec import Struct

from treadle.base.shell import hazards
from treadle.base.shell.parser import Command
from treadle.policy.action import Action, Need
from treadle.policy.needs import changes_things, implied, unmet, unmet_connection
from treadle.policy.reasons import (
    ApprovalReason,
    Policy,
    allow_flags,
    confirmation,
    for_commands,
    other_commands_in_line,
    rememberable,
    uncovered_by,
    understood,
)
from treadle.policy.rules import END, Rule, exact, forms

_UNJUDGED = "The rules cannot tell what it runs, and there is no sandbox."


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
