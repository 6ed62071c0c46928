"""Works out why the sandbox stopped something, and the narrowest grant that would let it through."""

import os
import re
from collections.abc import Callable, Iterator
from itertools import islice

from treadle.base.access import NOTHING, Access, Blocked, grantable
from treadle.sandbox.protected_paths import PLACEHOLDER
from treadle.sandbox.runner.rules import HIDE, STAND_IN, WRITE, Rules, within

RulesWith = Callable[[Access], Rules]
"""The rules that would hold with this much more access."""
MAX_OUTPUT_CHARS = 20_000
MAX_PATHS = 40
_REFUSED = r"(?i)read-only file system|permission denied|operation not permitted|resource busy|\b(EROFS|EACCES|EPERM)\b"
_MISSING = r"(?i)no such file|\bENOENT\b"
_OFFLINE = r"(?i)could not resolve (host|proxy)|failure in name resolution|network is unreachable|EAI_AGAIN|ENETUNREACH"
_VIEWERS = r"(?<![\w.-])([ef]?grep|rg|cat|head|tail|sed|awk|diff|wc|tar|zip|cp|rsync|git)\s"
"""Programs that open a `.env` as they would any file. Real values would not make them succeed."""
_GIT, _DOTENV = Access(git=True), Access(dotenv=True)


def judge(path: str, rules_with: RulesWith, *, write: bool) -> Blocked | None:
    """Why the rules refuse to read or write `path`, if they do. It must be absolute and free of links."""
    rules = rules_with(NOTHING)
    mode = rules.mode(path)
    if mode == WRITE or (mode != HIDE and not write):
        return None
    if mode in (HIDE, STAND_IN):
        if write and rules_with(_DOTENV).mode(path) != mode:
            return Blocked(f"The sandbox protects {path}, which holds secrets. Ask the user to change it.")
        wanted = Access(read=frozenset({path}))
        if rules_with(wanted).mode(path) != HIDE and not write:
            return Blocked(f"The sandbox hides {path}, which holds credentials.", wanted)
        return Blocked(f"The sandbox hides {path}: it holds secrets, or Treadle's own settings and data.")
    wanted = Access(write=frozenset({path}))
    if rules_with(_GIT).mode(path) == WRITE:
        return Blocked("The sandbox keeps the repository's .git folder read-only.", _GIT)
    if rules_with(wanted).mode(path) == WRITE:
        return Blocked(f"The sandbox does not allow writing to {path}.", wanted)
    if rules.governing(path) in rules.modes:
        return Blocked(
            f"The sandbox protects {path}, since what is there runs outside it or holds secrets. "
            "Only a command that the user lets run outside the sandbox can change it."
        )
    return Blocked(f"The sandbox does not allow writing to {path}.")


def from_output(output: str, cwd: str, judge_path: Callable[[str, bool], Blocked | None]) -> Blocked | None:
    """The refusal that a command's output reports. The OS gives only an error number, so the path is sought there."""
    complaints = ((line, bool(re.search(_REFUSED, line))) for line in output[-MAX_OUTPUT_CHARS:].splitlines())
    named = (
        (path, refused)
        for line, refused in complaints
        if refused or re.search(_MISSING, line)
        for path in _paths(line, cwd)
    )
    for path, refused in islice(named, MAX_PATHS):
        unread = judge_path(path, False) if refused or os.path.lexists(path) else None
        if blocked := unread or (refused and _user_could_write(path) and judge_path(path, True)):
            wider = Access(write=frozenset(map(grantable, blocked.access.write)))
            return Blocked(blocked.cause, wider) if wider else blocked
    return None


def from_symptoms(command: str, output: str, dotenv_was_read: bool) -> Blocked | None:
    if (dotenv_was_read or PLACEHOLDER in output) and not re.search(_VIEWERS, command):
        return Blocked("The sandbox gave this command a stand-in for .env, with placeholder values.", _DOTENV)
    if re.search(_OFFLINE, output[-MAX_OUTPUT_CHARS:]):
        return Blocked("The sandbox has no network, except through the HTTP proxy that its variables name.")
    return None


def _paths(line: str, cwd: str) -> Iterator[str]:
    """The paths in an error: quoted names, or else `name:` as in `sh: 1: cannot create name: ...`, never the first."""
    quoted = re.findall(r"""['"‘`]([^'"’`]+)['"’`]""", line)
    fields = line.split(": ")[1:-1][::-1]
    names = (name for field in fields for name in (field, field.rpartition(" ")[2]))
    unquoted = [name for name in names if " " not in name or name[0] == "/"]
    for name in quoted or unquoted[:1] or re.findall(r"(?<= )/\S*[^\s.,:]", line):
        if name and "\0" not in name and len(name) < 4096:
            yield os.path.join(cwd, name)


def _user_could_write(path: str) -> bool:
    """Whether the user may write `path`. If not, the error is the file's own, and no grant would help."""
    return os.access(grantable(path), os.W_OK) and not within(path, "/proc")
