"""Searches by name and by content. The walk runs inside the sandbox, so it sees what a command would."""

import os
import re
import stat
import sys
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing, suppress
from functools import cache
from itertools import groupby, islice, zip_longest
from typing import NamedTuple

from msgspec.structs import replace

from treadle.kernel.errors import ToolError
from treadle.runtime.tool import Call
from treadle.tools.files.document import Document, Lines, readable
from treadle.tools.files.files import Files
from treadle.tools.files.transaction import contents, missing, status
from treadle.workspace import finder

WILD = "*?[{"
TOKEN = r"(?:\*\*/)+|\*+|\[[!^]?[^]/]+\]|\\?."
MAX_WILDCARDS = 8

WALK = ("--no-config", "--no-messages", "--no-ignore-messages", "--hidden", "--glob=!.git", "--null")
MATCH = ("--column", "--with-filename", "--no-heading", "--crlf", "--max-columns=2000", "--max-columns-preview")
NAME = re.compile(rb"([^\0]*)\0")
HIT = re.compile(rb"(?:[^\0]* byte around offset \d+\)\n)?([^\0]*)\0(\d+):(\d+):(.*)\n")
"""A path may hold newlines, so only its NUL ends it. Before it may come ripgrep's notices of binary files."""
FINDER = (sys.executable, "-I", "-W", "ignore", finder.__file__)
MAX_LINKS = 500
"""With more linked files than a command line surely holds, the slower finder does the search."""
MAX_CONTEXT = 50
MAX_FOUND = 10_000
"""The search stops here. What it has found is sorted, and the start of that is shown."""
MAX_SHOWN = 200
MAX_SHOWN_CHARACTERS = 300
MAX_PATTERN_CHARACTERS = 10_000
SECONDS = 60
ESCAPE = "Put a backslash before a literal ( [ { * + or ?. Match within one line, with no look-around."


class Hit(NamedTuple):
    path: str
    number: int
    column: int
    """Of the line's first match, in bytes from 1."""
    line: str
    """Only its start, if it is very long."""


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
        choice = f"[^/{inside[1:]}]" if inside[0] in "!^" else f"[{inside}]"
        with suppress(re.error):  # brackets stand for themselves too, as in the route `[post-id]`
            return re.compile(f"(?:{re.escape(token)}|{choice})").pattern
        return re.escape(token)
    # A brace that opens is never escaped, so one that is not closed is an error.
    return {"?": "[^/]", "{": "(?:", "}": ")"}.get(token) or re.escape(token[-1])


class Search:
    """The search of one call. `links` keeps the linked files below each root, which take a second walk to find."""

    def __init__(self, files: Files, call: Call, links: dict[str, list[str]], limit: int = 0) -> None:
        self._files, self._call, self._links = files, call, links
        self._limit = limit if 0 < limit < MAX_SHOWN else MAX_SHOWN
        self._access = replace(call.access, dotenv=False)
        self._timed_out = False

    def names(self, pattern: str, path: str) -> str:
        folder, rest = self._split(_checked(pattern), path)
        root = self._root(os.path.join(path, os.path.expanduser(folder)))
        wanted = self._below(root, matcher(rest or "**", anchored=bool(folder)))
        with closing(self._search(root, "--files")) as records:
            found = sorted(islice((name for (name,) in records if wanted(name)), MAX_FOUND))
        return self._report(map(self._files.shown, found), len(found), "files")

    def hits(self, pattern: str, path: str, glob: str, ignore_case: bool, *, first_only: bool) -> list[Hit]:
        folder, rest = self._split(path, ".") if any(sign in path for sign in WILD) else (path, "")
        root = self._root(folder)
        in_path = matcher(rest or "**", anchored=bool(folder))
        in_glob = matcher(glob.lstrip("!") or "**", anchored=False)
        start = self._files.shown(os.path.join(root, ""))  # a glob may begin at the working folder as well

        def chosen(name: str) -> object:
            return in_path(name) and bool(in_glob(name) or in_glob(start + name)) != glob.startswith("!")

        wanted = cache(self._below(root, chosen))
        options = [option for option, on in (("--ignore-case", ignore_case), ("--max-count=1", first_only)) if on]
        with closing(self._search(root, *MATCH, *options, "--regexp", _checked(pattern))) as records:
            hits = (Hit(name, int(number), int(column), line) for name, number, column, line in records if wanted(name))
            return sorted(islice(hits, MAX_FOUND))

    def lines(self, hits: list[Hit], context: int) -> str:
        """Each match as `path:number:line`, and each line around one as `path-number-line`."""
        context, entries = max(0, min(context, MAX_CONTEXT)), list[str]()
        for path, group in groupby(hits[: self._limit], lambda hit: hit.path):
            found, done, name = list(group), 0, self._files.shown(path)
            whole = self._lines_of(path) if context or any(hit.column > MAX_SHOWN_CHARACTERS for hit in found) else []
            for hit, following in zip_longest(found, found[1:]):
                first = max(done + 1, hit.number - context)
                last = min(hit.number + context, len(whole), following.number - 1 if following else len(whole))
                entry = ["--"] if context and entries and (first > done + 1 or not done) else []
                for at in range(first, (done := max(last, hit.number)) + 1):
                    if at == hit.number:
                        line = whole[at - 1] if at <= len(whole) else hit.line
                        entry.append(f"{name}:{at}:{self._clipped(line, hit.column)}")
                    elif at <= len(whole):
                        entry.append(f"{name}-{at}-{self._clipped(whole[at - 1], 1)}")
                entries.append("\n".join(entry))
        return self._report(entries, len(hits), "matches")

    def files(self, hits: list[Hit], counted: bool) -> str:
        counts = Counter(self._files.shown(hit.path) for hit in hits)
        entries = (f"{name}:{count}" if counted else name for name, count in counts.items())
        listed = self._report(entries, len(counts), "files")
        return listed + (f"\n[The search was stopped at {MAX_FOUND:,} matches.]" if len(hits) == MAX_FOUND else "")

    def _split(self, pattern: str, base: str) -> tuple[str, str]:
        """The leading folders that have no wildcard, or exist as they are spelled, and the rest."""
        parts = pattern.split("/")
        with self._files.disk(self._call) as disk:
            for at, part in enumerate(parts):
                spelled = os.path.join(base, os.path.expanduser("/".join(parts[: at + 1])))
                if any(sign in part for sign in WILD):
                    if len(part) > 255 or not status(disk, self._files.absolute(spelled)):
                        break
                    if at == len(parts) - 1:
                        return pattern, ""
        return "/".join([*parts[:at], ""]), "/".join(parts[at:])

    def _lines_of(self, path: str) -> Sequence[str]:
        """A file's lines as the search saw them, or none if it is too large."""
        with suppress(ToolError, OSError):
            data = contents(self._files.sandbox.open().files(self._access), path) or b""
            return Lines(Document(data).raw)
        return []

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
        return lambda path: path.startswith(root) and test(path[start:] or os.path.basename(path)) and allowed(path)

    def _search(self, root: str, *options: str) -> Generator[list[str], None, None]:
        """The fields of each file's `NAME` or, given a pattern, of each `HIT`."""
        from shutil import which  # noqa: PLC0415

        walk = list(WALK)
        if is_file := os.path.isfile(root):
            walk.append("--text")  # it was asked for by name, so a NUL in it must not hide its matches
        elif not finder.in_repository(root):
            walk.append("--no-require-git")
        if not (ripgrep := which("rg")):
            return self._records([*FINDER, *walk, *options, root])
        # ripgrep can follow every link or none, and one to a folder may lead to a whole disk.
        if (links := [] if is_file else self._links.get(root)) is None:
            links = self._links[root] = [name for (name,) in self._records([*FINDER, "--links", "--files", root])]
        if len(links) > MAX_LINKS:
            return self._records([*FINDER, *walk, *options, root])
        return self._records([ripgrep, *walk, *options, root, *links])

    def _records(self, command: list[str]) -> Generator[list[str], None, None]:
        record, pending = HIT if "--regexp" in command else NAME, b""
        with self._files.sandbox.open().spawn(command, access=self._access, stderr=True) as process:
            for data in process.output(self._call.cancel, SECONDS):
                pending, end = pending + data, 0
                while found := record.match(pending, end):
                    yield [*map(os.fsdecode, found.groups())]
                    end = found.end()
                pending = pending[end:]
            self._timed_out |= process.code is None
            # A file that could not be read gives an exit code too, but no message.
            if process.code and (problem := process.finish(limit=2000).errors.decode(errors="replace").strip()):
                cause = problem.partition("\n\n")[0]  # What follows is advice on flags that the model cannot give.
                raise ToolError(f"{cause}\n{ESCAPE}" if "regex" in cause else problem)

    def _clipped(self, line: str, column: int) -> str:
        """The line, or the part of a long one that has the match."""
        before = line.encode(errors="replace")[: column - 1].decode(errors="ignore")
        if len(line := readable(line.removesuffix("\r")).replace("\0", "\ufffd")) <= MAX_SHOWN_CHARACTERS:
            return line
        redact = self._call.thread.redact  # a secret that is cut in two would no longer be known for one
        line, at = redact(line), len(redact(before))
        start = at - MAX_SHOWN_CHARACTERS // 3 if at > MAX_SHOWN_CHARACTERS * 2 // 3 else 0
        end = start + MAX_SHOWN_CHARACTERS
        return ("[cut] " if start else "") + line[start:end] + (" [cut]" if end < len(line) else "")

    def _report(self, entries: Iterable[str], total: int, noun: str) -> str:
        room = self._call.thread.output_limit - 200
        shown = [entry for entry in islice(entries, self._limit) if (room := room - len(entry) - 1) >= 0]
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
