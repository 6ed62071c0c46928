"""What a call wants to do, the policy that judges it, and the reasons to ask that come of the two."""

import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Self

from msgspec import Struct

from treadle.base import hosts
from treadle.base.access import Access, grantable
from treadle.base.config.settings import SandboxMode
from treadle.base.shell.script import Command, Script, path_of
from treadle.kernel.errors import ToolError
from treadle.policy.rules import Rule, exact, narrow

NeedKind = Literal["readable", "writable", "host", "git", "dotenv", "unsandboxed", "push"]
_FLAGS: tuple[NeedKind, ...] = ("git", "dotenv", "unsandboxed", "push")
"""The kinds that have no target. Each is a field of `Access`."""
_HOST = r"(\*\.)?[\w-]+(\.[\w-]+)*\.?(:\d{1,5})?|\[[\da-f:.]+\](:\d{1,5})?"
MAX_ESCALATIONS = 20
_CHANGE_PROGRAMS = ("PATH", "BASH_ENV", "LD_", "DYLD_")


class Need(Struct, frozen=True):
    """One thing that the sandbox does not give by itself."""

    kind: NeedKind
    target: str = ""

    @property
    def local(self) -> bool:
        """Whether its host is this machine or a private address, which only its own name allows."""
        host = hosts.split(self.target)[0]
        return host == hosts.LOCALHOST or hosts.is_private(host)

    @property
    def request(self) -> str:
        """How the shell's `escalate` argument asks for it."""
        word = {"readable": "read", "writable": "write"}.get(self.kind, self.kind)
        return f"{word} {self.target}".strip()

    def __str__(self) -> str:
        return {
            "readable": f"read {self.target}",
            "writable": f"write to {self.target}, beyond the sandbox",
            "host": f"reach {self.target}",
            "git": "change the git repository (hooks, and config that runs programs, stay protected)",
            "push": "push to a remote",
            "dotenv": "load the real .env and credential files",
            "unsandboxed": "run outside the sandbox",
        }[self.kind]


class Action(Struct, frozen=True):
    """One call's declared effects, in the terms of rules."""

    tool: str
    """Only for the rules in which the user names a tool."""
    subject: str
    """The command line, path or other title, as a prompt shows it."""
    cwd: Path
    script: Script | None = None
    paths: tuple[Path, ...] = ()
    needs: tuple[Need, ...] = ()
    edits: bool = False
    """It writes its `paths`."""
    changes: bool = True
    """It may change something outside Treadle."""
    needs_approval: bool = False
    starts_command: bool = False
    """Its `script` runs as a new command, rather than being typed into one."""

    @property
    def commands(self) -> list[Command]:
        """The commands that must each be allowed."""
        return [command for command in self.script.commands if not command.wrapper] if self.script else []

    @property
    def understood(self) -> bool:
        """Whether its commands are all known, and their names mean what they usually do."""
        script = self.script
        return bool(script and script.understood and not any(n.startswith(_CHANGE_PROGRAMS) for n in script.assigned))

    @property
    def written(self) -> list[Path]:
        if self.script:
            return [write.path(write.words[1], self.cwd) for write in self.script.writes]
        return [*self.paths] if self.edits else []

    @property
    def named(self) -> list[Path]:
        """Each path that it may read. Of a command, that is any word."""
        if not self.script:
            return [*self.paths]
        parts = (*self.script.commands, *self.script.reads)
        return [command.path(word, self.cwd) for command in parts for word in command.words[1:]]


def needs_of(access: Access) -> tuple[Need, ...]:
    targets: dict[NeedKind, frozenset[str]] = {"readable": access.read, "writable": access.write, "host": access.hosts}
    targeted = (Need(kind, target) for kind, all_of_kind in targets.items() for target in sorted(all_of_kind))
    return (*targeted, *(Need(kind) for kind in _FLAGS if getattr(access, kind)))


def access_of(needs: Sequence[Need]) -> Access:
    targets = (frozenset(n.target for n in needs if n.kind == kind) for kind in ("writable", "readable", "host"))
    write, read, named = targets
    return Access(write, read, named, *(Need(kind) in needs for kind in _FLAGS))


def escalation(escalate: object, cwd: Path) -> tuple[tuple[Need, ...], str]:
    """What the shell's `escalate` argument asks for, and the reason given."""
    if escalate is True:
        return (Need("unsandboxed"),), ""
    if not escalate or str(escalate).strip().lower() in ("", "false", "no", "none", "null"):
        return (), ""
    wishes, reason = (*re.split(r"(?:^|\s)#", str(escalate), maxsplit=1), "")[:2]
    if len(requests := wishes.strip(" ;").split(";")) > MAX_ESCALATIONS:
        raise ToolError(f"Not run: escalate takes at most {MAX_ESCALATIONS} requests.")
    return tuple(_requested(request, cwd) for request in requests), reason.strip()


def _requested(request: str, cwd: Path) -> Need:
    word, target = (*re.split(r"[\s:=]+", request.strip(), maxsplit=1), "")[:2]
    word, target = word.lower(), target.strip("'\"")
    if word == "host" and re.fullmatch(_HOST, target.lower()):
        return Need("host", target.lower())
    if word in ("read", "write") and target:
        path = os.path.realpath(path_of(target, cwd))
        return Need("readable", path) if word == "read" else Need("writable", grantable(path))
    if flag := next((kind for kind in _FLAGS if kind == word), None):
        return Need(flag)
    raise ToolError(
        "Not run: escalate is not understood. Leave it out unless the sandbox is in the way. Otherwise "
        'write it as in "write ~/.config/app; host example.com # the reason", with dotenv or unsandboxed.'
    )


class ApprovalReason(Struct, frozen=True):
    """One reason to ask."""

    text: str
    rules: tuple[str, ...] = ()
    """What a remembered answer saves. With none, it always prompts."""
    flags: tuple[str, ...] = ()
    """What would allow it where nobody can be asked."""
    personal: bool = False
    """Whether the user wants to be asked, so a reviewer model may not answer."""
    and_next: bool = False
    """The answer also stands for the next public host of the call, as one for an install's index does."""

    @classmethod
    def for_rules(cls, text: str, rules: Sequence[str], *, remember: bool = True) -> Self:
        rules = tuple(dict.fromkeys(rules))
        return cls(text, rules if remember else (), tuple(f"--allow {shlex.quote(rule)}" for rule in rules))

    @classmethod
    def for_commands(cls, text: str, commands: Sequence[Command]) -> Self:
        """It is not remembered if a word that only the shell knows would widen a rule."""
        remember = all(command.plain or narrow(command) != exact(command) for command in commands)
        return cls.for_rules(text, [*map(narrow, commands)], remember=remember)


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
    """Whether the profile forbids any change, so that not even the user is asked for one."""
    attended: bool = True
    """Whether there is anyone to ask."""

    def allowing(self, kind: str) -> list[Rule]:
        return [rule for rule in self.allow if rule.kind == kind]

    def uncovered(self, commands: Sequence[Command], kind: str = "shell") -> list[Command]:
        return [command for command in commands if not any(r.allows_command(command) for r in self.allowing(kind))]

    def confirmation(self, action: Action, text: str) -> ApprovalReason | None:
        """A reason to ask that no answer can settle for later. Only a rule for this very call does."""
        if any(rule.pattern in ("*", action.subject.strip()) for rule in self.allowing("confirmed")):
            return None
        return ApprovalReason.for_rules(text, [f"confirmed({action.subject.strip() or '*'})"], remember=False)
