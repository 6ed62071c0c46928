"""Works out what the sandbox refused or withheld, and the narrowest grant that would let it through.

It goes by facts: the writes that the broker refused, the stand-ins that were opened, and the paths in a command or
its output that exist and are hidden. An error's wording depends on the program and on the user's language.
"""

import os
import re
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from treadle.base.access import NOTHING, Access, Blocked, grantable
from treadle.base.secret_files import PLACEHOLDER, is_git_config
from treadle.sandbox.file_policy import Found
from treadle.sandbox.home import at_home, closed_folders
from treadle.sandbox.process import Process
from treadle.sandbox.runner.rules import HIDE, LOGIN_FILES, STAND_IN, WRITE, Rules, ancestors, within

RulesWith = Callable[[Access], Rules]
"""The rules that would hold with this much more access."""
Judge = Callable[[str, bool], Blocked | None]
"""Why a path cannot be read or, if the flag is set, written."""
MAX_OUTPUT_CHARS = 20_000
MAX_PATHS, MAX_NAMES = 200, 12
_REFUSED = r"(?i)read-only file system|permission denied|operation not permitted|resource busy|\b(EROFS|EACCES|EPERM)\b"
_OFFLINE = r"(?i)could not resolve (host|proxy)|failure in name resolution|network is unreachable|EAI_AGAIN|ENETUNREACH"
_QUOTES = "'\"`‘’“”„«»「」"
_HOME = r"""(?s)(?P<literal><<-? ?['"](\w+)['"].*?\n\t*\2\b)|(?<![\w/.])~(?![\w.-])|\$HOME\b|\$\{HOME\}"""
"""What the shell takes for the home folder, which is nothing in a here-document with a quoted name."""
_OWN_LINE = rf"(?m)^.*=[\"']?{PLACEHOLDER}[\"']?\r?$"
"""A stand-in's own line, in the output of a command that only shows the file."""
_GIT, _DOTENV = Access(git=True), Access(dotenv=True)


class Seen(NamedTuple):
    """The rules under which a command ran, and what it was seen to do."""

    rules: Rules
    found: Found
    overlaid: Collection[str]
    """The caches that it could write, whatever the rules say."""
    opened: Collection[str]
    """The files whose stand-ins it opened."""
    refused: Collection[str] | None
    """The paths that it was not allowed to change, if a broker could tell."""


class Explanation(NamedTuple):
    blocked: Blocked | None
    """What seems to have stopped a command, or a part of it."""
    remarks: list[Blocked]
    """What else it was not given, which may or may not have mattered."""


def judge(path: str, rules_with: RulesWith, *, write: bool) -> Blocked | None:
    """Why the rules refuse to read or write `path`, if they do. It must be absolute and free of links."""
    rules = rules_with(NOTHING)
    mode = rules.mode(path)
    if mode == WRITE or (not write and (mode != HIDE or os.path.isfile(rules.stand_in(path)))):
        return None
    closed = rules.governing(path) in closed_folders()
    if closed and not write:
        cause = f"The sandbox does not show {path}: the home folder is closed, except for what work needs."
        return Blocked(cause, Access(read=frozenset({path}))) if os.path.lexists(path) else None
    if mode in (HIDE, STAND_IN) and not closed:
        if mode == STAND_IN or rules_with(_DOTENV).mode(path) != mode:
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
    if rules.governing(path) in rules.modes and not closed:
        return Blocked(
            f"The sandbox protects {path}, since what is there runs outside it or holds secrets. "
            "Only a command that the user lets run outside the sandbox can change it."
        )
    return Blocked(f"The sandbox does not allow writing to {path}.")


def explain(process: Process, output: str, seen: Seen, judge_path: Judge) -> Explanation:
    """What stopped a command: a connection, a file that its output names, or a stand-in whose secrets that names."""
    rules, found, overlaid, opened, refused = seen
    refused = refused and [path for path in refused if not within(path, *overlaid)]
    remarks = removed_variables(process, output)
    named = [path for path in named_paths(output, process.cwd) if os.path.exists(path)]
    shown = rules.passages().union(overlaid, at_home(LOGIN_FILES)) if named else ()
    named = [path for path in named if os.path.normpath(path) not in shown]
    refusal = refused_write(refused, output, process.cwd, judge_path) or refused_read(named, rules, judge_path)
    causes = [*(each for each in process.blocked if not each.access.write), refusal, *process.blocked]
    line = re.sub(_HOME, lambda found: found["literal"] or os.path.expanduser("~"), str(process.command))
    if unseen := not refusal and refused_read(named_paths(line, process.cwd), rules, judge_path):
        remarks.append(unseen)
    for path in opened:
        file = found.secrets.get(path) or found.settings[path]
        names = [*dict.fromkeys(secret.name for secret in file.secrets)]
        listed = ", ".join(names[:MAX_NAMES]) + (" and more" if len(names) > MAX_NAMES else "")
        cause = f"The sandbox gave this command a stand-in for {path}, with `{PLACEHOLDER}` in place of: {listed}."
        cause += f" It opens only as {rules.stand_in(path)}." if rules.mode(path) == HIDE else ""
        remark = Blocked(cause, _DOTENV if path in found.secrets else Access(read=frozenset({path})))
        said, failed = re.sub(_OWN_LINE, "", output), process.code and not is_git_config(path)
        if is_git_config(path) or (file.tracked and process.access.git):
            remark = Blocked(cause)  # Treadle logs in for git, and git would commit a real file.
        elif failed and any(_mentions(said, name) for name in (PLACEHOLDER, *filter(str.isupper, names))):
            causes.append(remark)
        if path in found.secrets or failed or PLACEHOLDER in output:  # A tool reads its settings at every run.
            remarks.append(remark)
    # There is no resolver whose refusal could be seen, so only wording tells of a name that was not resolved.
    if process.code and re.search(_OFFLINE, output[-MAX_OUTPUT_CHARS:]):
        causes.append(Blocked("The sandbox has no network, except through the HTTP proxy that its variables name."))
    blocked = next(filter(None, causes), None)
    return Explanation(blocked, [remark for remark in remarks if remark != blocked])


def removed_variables(process: Process, output: str) -> list[Blocked]:
    """A remark on the secret variables that a command names, or that it fails with a mention of."""
    text = f"{process.command}\n{output if process.code else ''}"
    names = ", ".join(name for name in sorted(process.removed) if _mentions(text, name))
    cause = f"The sandbox removed {names} from the environment, as secret. The user can list it in `pass_env`."
    return [Blocked(cause)] if names else []


def named_paths(text: str, cwd: str) -> list[str]:
    """The paths that the end of `text` may name, the last first: each word, and what quotes or colons enclose."""
    end = text[-MAX_OUTPUT_CHARS:]
    enclosed = (
        rf"(?=[{_QUOTES}] ?([^{_QUOTES}\n]+?) ?[{_QUOTES}])|(?<=: )(?=([^:\n]+): )|(?<= )(/[^:\n]{{1,300}}+)(?=: )"
    )
    words = rf"(?<![^\s(<>|&{_QUOTES}])([^\s:;,=()<>|&{_QUOTES}]*/[^\s:;,()<>|&{_QUOTES}]*)"
    found = [*re.finditer(enclosed, end), *re.finditer(words, end)]
    names = (each[each.lastindex or 0] for each in sorted(found, key=lambda each: -each.start()))
    paths = (os.path.join(cwd, name.rstrip(".")) for name in names if name.isprintable() and len(name) < 4096)
    return [*dict.fromkeys(paths)][:MAX_PATHS]


def refused_write(refused: Collection[str] | None, output: str, cwd: str, judge_path: Judge) -> Blocked | None:
    """The first write that a command complains of.

    A program does without many a write, such as of bytecode, so one that was `refused` counts only if the output names
    it. Where no broker sees writes, which is on macOS, errors are in English, and their wording has to do.
    """
    if refused is None:
        lines = (line for line in output[-MAX_OUTPUT_CHARS:].splitlines() if re.search(_REFUSED, line))
        complaints = (path for line in lines for path in named_paths(line[line.find(": ") + 1 :], cwd))
        paths = [path for path in complaints if not judge_path(path, False)]
    else:
        named = {*map(os.path.realpath, named_paths(output, cwd))} if refused else set()
        named |= {folder for path in named for folder in ancestors(path) if not os.path.exists(folder)}
        paths = [path for path in refused if path in named or _mentions(output, _tail(path))]
    for path in paths:
        # If the user could not write it either, the error is the file's own, and no grant would help.
        if os.access(grantable(path), os.W_OK) and (blocked := judge_path(path, True)):
            wider = Access(write=frozenset(map(grantable, blocked.access.write)))
            return Blocked(blocked.cause, wider or blocked.access)
    return None


def refused_read(named: Iterable[str], rules: Rules, judge_path: Judge) -> Blocked | None:
    """The first of the paths that exists outside the sandbox and not inside."""
    paths = map(os.path.realpath, filter(os.path.exists, named))
    unseen = (
        path for path in paths if rules.mode(path) == HIDE or (within(path, "/tmp") and rules.governing(path) == "/")
    )
    return next(filter(None, (judge_path(path, False) for path in unseen)), None)


def _tail(path: str) -> str:
    """A file's name, if that is distinctive, as a program that has changed its folder gives it."""
    folder, name = os.path.split(path)
    return name if "." in name else f"{os.path.basename(folder)}/{name}"


def _mentions(text: str, name: str) -> bool:
    return name in text and bool(re.search(rf"(?<![\w.-]){re.escape(name)}(?![\w/-]|\.\w)", text))
