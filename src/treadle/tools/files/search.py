"""Searches by name and by content. The walk runs inside the sandbox, so it sees what a command would."""

import os
import re
import stat
import sys
from collections.abc import Callable, Generator
from contextlib import closing
from itertools import islice

from msgspec.structs import replace

from treadle.kernel.errors import ToolError
from treadle.runtime.tool import Call
from treadle.tools.files.files import Files
from treadle.tools.files.transaction import missing, status
from treadle.workspace import finder

WILD = "*?[{"
TOKEN = r"(?:\*\*/)+|\*+|\[[!^]?[^]/]+\]|\\?."
MAX_WILDCARDS = 8

WALK = ("--no-config", "--no-messages", "--no-ignore-messages", "--hidden", "--glob=!.git", "--null")
MATCH = ("--line-number", "--with-filename", "--no-heading", "--crlf", "--max-columns=2000", "--max-columns-preview")
MAX_FOUND = 10_000
"""The search stops here. What it has found is sorted, and the start of that is shown."""
MAX_SHOWN = 200
MAX_SHOWN_CHARACTERS = 300
MAX_PATTERN_CHARACTERS = 10_000
SECONDS = 60
ESCAPE = "Put a backslash before a literal ( [ { * + or ?. Match within one line, with no look-around."


def split_root(pattern: str) -> tuple[str, str]:
    """The leading folders that have no wildcard, and the rest."""
    parts = pattern.split("/")
    fixed = next((at for at, part in enumerate(parts) if any(sign in part for sign in WILD)), len(parts) - 1)
    return "/".join([*parts[:fixed], ""]), "/".join(parts[fixed:])


def matcher(pattern: str, *, anchored: bool) -> Callable[[str], object]:
    """A test for a relative path. Unless it is `anchored`, a pattern without a slash matches a name at any depth."""
    tokens = re.findall(TOKEN, pattern, re.DOTALL)
    if sum(token[0] == "*" for token in tokens) > MAX_WILDCARDS * (1 + pattern.count(",")):
        raise ToolError(f"Use at most {MAX_WILDCARDS} wildcards in a pattern.")
    pieces, depth = [], 0
    for token in tokens:
        depth += (token == "{") - (token == "}")
        pieces.append("|" if token == "," and depth else _expression(token))
    try:
        test = re.compile("".join(pieces), re.DOTALL).fullmatch
    except re.error:
        raise ToolError(f"`{pattern}` is not a valid glob. Write one such as src/**/*.{{js,ts}}.") from None
    return test if anchored or "/" in pattern else lambda path: test(path.rpartition("/")[2])


def _expression(token: str) -> str:
    if token.startswith("*"):
        return "(?:.*/)?" if token.endswith("/") else "[^/]*" if token == "*" else ".*"
    if token.startswith("[") and len(token) > 1:
        inside = re.sub(r"[\\\[&~|]|(?<=-)-", r"\\\g<0>", token[1:-1])
        return f"[^/{inside[1:]}]" if inside[0] in "!^" else f"[{inside}]"
    # A brace that opens is never escaped, so one that is not closed is an error.
    return {"?": "[^/]", "{": "(?:", "}": ")"}.get(token) or re.escape(token[-1])


class Search:
    """The search of one call."""

    def __init__(self, files: Files, call: Call) -> None:
        self._files, self._call = files, call
        self._timed_out = False

    def names(self, pattern: str, path: str) -> str:
        folder, rest = split_root(_checked(pattern))
        root = self._root(os.path.join(path, os.path.expanduser(folder)))
        wanted = self._below(root, matcher(rest or "**", anchored=bool(folder)))
        with closing(self._records(root, None)) as records:
            found = sorted(islice(filter(wanted, records), MAX_FOUND))
        return self._report([self._files.shown(name) for name in found[:MAX_SHOWN]], len(found), "files")

    def lines(self, pattern: str, path: str) -> str:
        with self._files.disk(self._call) as disk:
            is_glob = any(sign in path for sign in WILD) and not status(disk, self._files.absolute(path))
        folder, rest = split_root(path) if is_glob else (path, "**")
        root = self._root(folder)
        wanted = self._below(root, matcher(rest, anchored=bool(folder)))
        with closing(self._records(root, _checked(pattern))) as records:
            parts = ((name, *tail.split(":", 1)) for name, _, tail in (record.partition("\0") for record in records))
            hits = (hit for hit in parts if len(hit) == 3 and hit[1].isdecimal() and wanted(hit[0]))
            found = sorted((name, int(number), line) for name, number, line in islice(hits, MAX_FOUND))
        shown = [f"{self._files.shown(name)}:{at}:{self._clipped(line)}" for name, at, line in found[:MAX_SHOWN]]
        return self._report(shown, len(found), "matches")

    def _root(self, name: str) -> str:
        with self._files.disk(self._call) as disk:
            path = disk.resolve(self._files.absolute(name or "."))
            if not (found := status(disk, path)):
                raise missing(disk, os.path.normpath(name), path)
            if not (stat.S_ISDIR(found.st_mode) or stat.S_ISREG(found.st_mode)):
                raise ToolError(f"{name} is not a regular file or a folder.")
            os.close(disk.open(path))  # A walk skips what it may not read, but at its root that is an error.
        return path

    def _below(self, root: str, test: Callable[[str], object]) -> Callable[[str], object]:
        start, allowed = len(os.path.join(root, "")), self._files.allowed(self._call)
        # A match in a file whose name has a newline arrives with only the end of that name, which no rule can judge.
        return lambda path: path.startswith(root) and test(path[start:] or os.path.basename(path)) and allowed(path)

    def _records(self, root: str, pattern: str | None) -> Generator[str, None, None]:
        """Each file's path or, given a pattern, `path NUL number:line` for each match."""
        from shutil import which  # noqa: PLC0415

        program = [ripgrep] if (ripgrep := which("rg")) else [sys.executable, "-I", "-W", "ignore", finder.__file__]
        command = [*program, *WALK]
        if os.path.isfile(root):
            command.append("--text")  # it was asked for by name, so a NUL in it must not hide its matches
        elif not finder.in_repository(root):
            command.append("--no-require-git")
        command += ["--files", root] if pattern is None else [*MATCH, "--regexp", pattern, root]
        sandbox, access = self._files.sandbox.open(), replace(self._call.access, dotenv=False)
        separator, pending = b"\0" if pattern is None else b"\n", b""
        with sandbox.spawn(command, access=access, stderr=True) as process:
            for data in process.output(self._call.cancel, SECONDS):
                whole, _, pending = (pending + data).rpartition(separator)
                yield from filter(None, os.fsdecode(whole).split(separator.decode()))
            self._timed_out = process.code is None
            # A file that could not be read gives an exit code too, but no message.
            if process.code and (problem := process.finish(limit=2000).errors.decode(errors="replace").strip()):
                cause = problem.partition("\n\n")[0]  # What follows is advice on flags that the model cannot give.
                raise ToolError(f"{cause}\n{ESCAPE}" if "regex" in cause else problem)

    def _clipped(self, line: str) -> str:
        line = os.fsencode(line.removesuffix("\r")).decode(errors="replace").replace("\0", "\ufffd")
        if len(line) <= MAX_SHOWN_CHARACTERS:
            return line
        # A secret that is cut in two would no longer be known for one.
        return self._call.thread.redact(line)[:MAX_SHOWN_CHARACTERS] + " [cut]"

    def _report(self, entries: list[str], total: int, noun: str) -> str:
        room = self._call.thread.output_limit - 200
        shown = [entry for entry in entries if (room := room - len(entry) - 1) >= 0]
        if len(shown) < total:
            count = f"{total:,} or more" if total == MAX_FOUND else f"{total:,}"
            shown.append(f"[{len(shown)} of {count} {noun}. Narrow the pattern or the path.]")
        if self._timed_out:
            shown.append(f"[The search was stopped after {SECONDS} s. Narrow the path.]")
        return "\n".join(shown) or f"No {noun} found."


def _checked(pattern: str) -> str:
    if not pattern or "\0" in pattern or len(pattern) > MAX_PATTERN_CHARACTERS:
        raise ToolError(f"Give a pattern of 1 to {MAX_PATTERN_CHARACTERS:,} characters, with no NUL.")
    return pattern
