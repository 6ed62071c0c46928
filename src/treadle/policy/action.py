"""What a call wants to do, in the terms that rules speak of."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from msgspec import Struct

from treadle.base import hosts
from treadle.base.access import NOTHING, Access, grantable
from treadle.base.shell.parser import Command, Script, path_of
from treadle.kernel.errors import ToolError

NeedKind = Literal["readable", "writable", "host", "git", "dotenv", "unsandboxed"]
_ESCALATIONS: dict[str, NeedKind] = {
    "read": "readable", "write": "writable", "host": "host", "dotenv": "dotenv", "unsandboxed": "unsandboxed",
    "git": "git",
}  # fmt: skip
_HOST = r"(\*\.)?[\w-]+(\.[\w-]+)*\.?(:\d{1,5})?|\[[\da-f:.]+\](:\d{1,5})?"
MAX_ESCALATIONS = 20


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
