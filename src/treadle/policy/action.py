"""What a call wants to do, the policy that judges it, and the reasons to ask that come of the two."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from itertools import accumulate, takewhile
from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from treadle.base import hosts
from treadle.base.access import NOTHING, Access, grantable
from treadle.base.config.settings import SandboxMode
from treadle.base.shell import hazards
from treadle.base.shell.parser import Command, Script, Unexpanded, is_standard, path_of
from treadle.kernel.errors import ToolError
from treadle.policy.rules import HARMLESS, Rule, exact, narrow

NeedKind = Literal["readable", "writable", "host", "git", "dotenv", "unsandboxed"]
_ESCALATIONS: dict[str, NeedKind] = {
    "read": "readable", "write": "writable", "host": "host", "dotenv": "dotenv", "unsandboxed": "unsandboxed",
    "git": "git",
}  # fmt: skip
_HOST = r"(\*\.)?[\w-]+(\.[\w-]+)*\.?(:\d{1,5})?|\[[\da-f:.]+\](:\d{1,5})?"
MAX_ESCALATIONS = 20

_CHANGE_PROGRAMS = ("PATH", "BASH_ENV", "LD_", "DYLD_")
_CHANGE_WHAT_THEY_NAME = ("mkdir", "rm", "tee", "touch")


class Need(Struct, frozen=True):
    """One thing that the sandbox does not give by itself."""

    kind: NeedKind
    target: str = ""

    @property
    def access(self) -> Access:
        target = frozenset((self.target,))
        return {
            "readable": Access(read=target),
            "writable": Access(write=target),
            "host": Access(hosts=target),
            "git": Access(git=True),
            "dotenv": Access(dotenv=True),
            "unsandboxed": Access(unsandboxed=True),
        }[self.kind]

    @property
    def local(self) -> bool:
        """Whether its host is this machine or a private address, which only its own name allows."""
        host = hosts.split(self.target)[0]
        return host == hosts.LOCALHOST or hosts.is_private(host)

    def __str__(self) -> str:
        return {
            "readable": f"read {self.target}",
            "writable": f"write to {self.target}",
            "host": f"reach {self.target}",
            "git": "change the git repository (its hooks and config stay protected)",
            "dotenv": "load the real .env files",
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
    flags: dict[NeedKind, bool] = {"git": access.git, "dotenv": access.dotenv, "unsandboxed": access.unsandboxed}
    return (
        *(Need(kind, target) for kind, all_of_kind in targets.items() for target in sorted(all_of_kind)),
        *(Need(kind) for kind, wanted in flags.items() if wanted),
    )


def access_of(needs: tuple[Need, ...]) -> Access:
    access = NOTHING
    for need in needs:
        access |= need.access
    return access


def escalation(escalate: object, cwd: Path) -> tuple[tuple[Need, ...], str]:
    """What the shell's `escalate` argument asks for, and the reason given."""
    if escalate is True:
        return (Need("unsandboxed"),), ""
    if not escalate or str(escalate).strip().lower() in ("", "false", "no", "none", "null"):
        return (), ""
    wishes, reason = (*re.split(r"(?:^|\s)#", str(escalate), maxsplit=1), "")[:2]
    return tuple(_wished(wishes, cwd)), reason.strip()


def _wished(wishes: str, cwd: Path) -> Iterator[Need]:
    for number, wish in enumerate(wishes.strip(" ;").split(";")):
        word, target = (*re.split(r"[\s:=]+", wish.strip(), maxsplit=1), "")[:2]
        kind, target = _ESCALATIONS.get(word.lower()), target.strip("'\"")
        if number >= MAX_ESCALATIONS:
            raise ToolError(f"Not run: escalate takes at most {MAX_ESCALATIONS} requests.")
        if kind == "host" and re.fullmatch(_HOST, target.lower()):
            yield Need(kind, target.lower())
        elif kind in ("readable", "writable") and target:
            path = os.path.realpath(path_of(target, cwd))
            yield Need(kind, grantable(path) if kind == "writable" else path)
        elif kind in ("git", "dotenv", "unsandboxed"):
            yield Need(kind)
        else:
            raise ToolError(
                "Not run: escalate is not understood. Leave it out unless the sandbox is in the way. Otherwise "
                'write it as in "write ~/.config/app; host example.com # the reason", with dotenv or unsandboxed.'
            )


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
    """Whether the user wants to be asked, so a reviewer model may not answer."""
    and_next: bool = False
    """Whether its answer also stands for the next public host that the call goes on to."""


def confirmation(action: Action, reason: str, policy: Policy) -> ApprovalReason | None:
    """A reason to ask that no answer can settle for later. Only a rule for this very call does."""
    if any(rule.pattern in ("*", action.subject.strip()) for rule in policy.allowing("confirmed")):
        return None
    return ApprovalReason(reason, flags=allow_flags(f"confirmed({action.subject.strip() or '*'})"))


def for_commands(reason: str, commands: Sequence[Command]) -> ApprovalReason:
    """A reason to ask about commands. It is not remembered if a word that only the shell knows would widen a rule."""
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


def writers(action: Action, policy: Policy) -> list[Command]:
    """The git commands that are known to change a protected repository."""
    return [
        command
        for command in action.commands
        if hazards.git_writes(command) and _in_repository(command, action, policy)
    ]


def unmet_git(reason: str, action: Action, policy: Policy) -> ApprovalReason | None:
    """The reason to ask before a line may write to `.git`. The sandbox gives that to all of it, so all is judged."""
    if not (parts := writers(action, policy)):
        parts = [command for command in action.commands if command.program not in HARMLESS]
        if not (parts and understood(action)) or _stray_writes(action):
            return confirmation(action, reason, policy)
    if not (uncovered := uncovered_by(parts, policy.allowing("shell"))):
        return None
    safe = [command for command in uncovered if not hazards.destructive(command, action.cwd, policy.workspace)]
    asked = for_commands(reason, safe)
    if safe != uncovered:  # leave to discard work is never remembered
        asked = replace(asked, rules=())
    others = other_commands_in_line(action, policy)
    return replace(asked, flags=(*asked.flags, *others.flags)) if others else asked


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
    return is_standard(command.words[0]) and (usual or hazards.git_reads(command))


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
    """Whether git would work in a repository of the workspace. One elsewhere, as in /tmp, is not protected."""
    folder = hazards.git_folder(command, action.cwd)
    if not folder.is_relative_to(policy.workspace):
        return False
    down = accumulate(folder.relative_to(policy.workspace).parts, Path.joinpath, initial=policy.workspace)
    return any(os.path.lexists(above / ".git") for above in takewhile(os.path.isdir, down))
