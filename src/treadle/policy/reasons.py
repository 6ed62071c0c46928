"""The policy, and the ways in which a reason to ask is put together."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from treadle.base.config.settings import SandboxMode
from treadle.base.shell.parser import Command
from treadle.base.shell.words import Unexpanded
from treadle.policy.action import Action
from treadle.policy.rules import Rule, exact, narrow

_CHANGE_PROGRAMS = ("PATH", "BASH_ENV", "LD_", "DYLD_")


class Policy(Struct, frozen=True):
    """Settings and grants, merged."""

    workspace: Path
    home: Path
    allow: tuple[Rule, ...] = ()
    ask: tuple[Rule, ...] = ()
    deny: tuple[Rule, ...] = ()
    ask_always: bool = False
    mode: SandboxMode = "workspace-write"
    planning: bool = False
    """The profile forbids any change, so that not even the user is asked for one."""

    def allowing(self, kind: str) -> list[Rule]:
        return [rule for rule in self.allow if rule.kind == kind]


class ApprovalReason(Struct, frozen=True):
    """One reason to ask."""

    reason: str
    rules: tuple[str, ...] = ()
    """What a remembered answer saves. With none, it always prompts."""
    flags: tuple[str, ...] = ()
    """What would allow it where nobody can be asked."""
    personal: bool = False
    """The user wants to be asked, so a reviewer model may not answer."""
    and_next: bool = False
    """Its answer also stands for the next public host that the call goes on to."""


def confirmation(action: Action, reason: str, policy: Policy) -> ApprovalReason | None:
    """A concern that no answer can settle for later. Only a rule for this very call does."""
    if any(rule.pattern in ("*", action.subject.strip()) for rule in policy.allowing("confirmed")):
        return None
    return ApprovalReason(reason, flags=allow_flags(f"confirmed({action.subject.strip() or '*'})"))


def for_commands(reason: str, commands: Sequence[Command]) -> ApprovalReason:
    """A word that only the shell knows would widen a saved rule, so such a command is asked about each time."""
    rules = [narrow(command) for command in commands]
    remember = all(is_plain(command) or rule != exact(command) for command, rule in zip(commands, rules, strict=True))
    return rememberable(reason, rules, remember=remember)


def rememberable(reason: str, rules: Sequence[str], *, remember: bool = True) -> ApprovalReason:
    return ApprovalReason(reason, tuple(dict.fromkeys(rules)) if remember else (), allow_flags(*rules))


def allow_flags(*rules: str) -> tuple[str, ...]:
    return tuple(f"--allow {shlex.quote(rule)}" for rule in dict.fromkeys(rules))


def understood(action: Action) -> bool:
    """Whether its commands are all known, and their names mean what they usually do."""
    script = action.script
    return bool(script and script.understood and not any(name.startswith(_CHANGE_PROGRAMS) for name in script.assigned))


def uncovered_by(commands: Sequence[Command], rules: Sequence[Rule]) -> list[Command]:
    return [command for command in commands if not any(rule.allows_command(command) for rule in rules)]


def is_plain(command: Command) -> bool:
    return not any(isinstance(word, Unexpanded) for word in command.words)
