"""What one call asks of the language servers, in the model's terms: paths, line numbers and names."""

import re
import threading
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

from msgspec.structs import replace

from treadle.base.access import SandboxUnavailable
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import Cancelled, ToolError
from treadle.kernel.messages import ToolResult
from treadle.runtime.tool import Call, Proceed
from treadle.tools.files.changes import Changes
from treadle.tools.files.document import Document, Replacement, clipped, readable
from treadle.tools.files.files import Files
from treadle.tools.files.matching import line_list
from treadle.tools.files.transaction import contents
from treadle.tools.language import protocol
from treadle.tools.language.protocol import Diagnostic, Position, SourceLocation, TextEdit, WorkspaceEdit
from treadle.tools.language.server import SECONDS, FileWatcher, LspClient

Problems = Mapping[str, Sequence[Diagnostic] | None]
"""By file. None where the server was too slow to say."""
EDIT_SECONDS = 5
"""How long an edit waits for diagnostics, before it and again after."""
MAX_STARTS = 3
MAX_CHECKED_FILES = 10
MAX_OPEN = 30
MAX_LISTED = 100


class ServerPool:
    """A thread's language servers. Each starts when a file of its kind is first asked about."""

    def __init__(self, files: Files) -> None:
        self.files, self.thread = files, files.thread
        self.lock = threading.RLock()
        """Calls that run together take turns, since each one changes what a server knows."""
        self._running: dict[str, LspClient] = {}
        self._starts: Counter[str] = Counter()

    def name_for(self, path: str) -> str | None:
        for name, settings in self.thread.settings.language_servers.items():
            if f".{path}".lower().endswith(tuple(f".{end.lstrip('*.').lower()}" for end in settings.extensions)):
                return name
        return None

    def server_for(self, path: str, cancel: CancelToken) -> LspClient:
        if not (name := self.name_for(path)):
            raise ToolError(f"No language server is configured for {path}. Use grep, or the project's own checks.")
        return server if (server := self._running.get(name)) and server.alive else self._start(name, cancel)

    def close(self) -> None:
        while self._running:
            self._running.popitem()[1].close()

    def expect_changes(self) -> None:
        for server in self._running.copy().values():
            server.watch.stale = True

    def _start(self, name: str, cancel: CancelToken) -> LspClient:
        if dead := self._running.pop(name, None):
            dead.close()
        if self._starts[name] >= MAX_STARTS:
            raise ToolError(f"The language server `{name}` keeps failing. Use grep, or the project's own checks.")
        self._starts[name] += 1
        settings, workspace = self.thread.settings.language_servers[name], self.thread.workspace
        watch = FileWatcher(workspace, lambda path: self.name_for(path) == name)
        try:
            command = [settings.command, *settings.args]
            process = self.files.sandbox.open().spawn(command, cwd=workspace, stdin=True, stderr=True)
        except (OSError, SandboxUnavailable) as error:
            raise ToolError(f"The language server `{name}` cannot start: {error}") from None
        server = self._running[name] = LspClient(name, process, watch)
        try:
            server.initialize(str(workspace), cancel)
        except BaseException:
            self._starts[name] -= cancel.cancelled
            self._running.pop(name, None)
            server.close()
            raise
        return server


class Queries:
    def __init__(self, call: Call, servers: ServerPool) -> None:
        self._call, self._servers, self._files = call, servers, servers.files

    def checked(self, proceed: Proceed) -> ToolResult:
        """The call's result, with the problems that it brings if it is an edit."""
        call, traits = self._call, self._call.tool.traits
        names = [path for path in call.paths if self._servers.name_for(path)] if traits.kind == "edit" else []
        before = self._problems(names[:MAX_CHECKED_FILES]) if names else None
        result = proceed(call)
        if before is not None and result.status == "success":
            news = new_problems(before, self._problems(names[:MAX_CHECKED_FILES]) or {})
            heading = "Problems, which may be older than this edit" if None in before.values() else "New problems"
            result = replace(result, output=f"{result.output}\n\n{heading}:\n{news}") if news else result
        # The files that were checked are open, so their servers have their text.
        if not traits.read_only and (traits.kind != "edit" or len(names) > MAX_CHECKED_FILES):
            self._servers.expect_changes()
        return result

    def _problems(self, names: Sequence[str]) -> Problems | None:
        """The problems of the files that exist, or None: no broken server or cancel may make a good edit fail."""
        try:
            with suppress(Cancelled), self._servers.lock:
                texts = {name: text for name in names if (text := self._text(name)) is not None}
                opened = [(name, self._servers.server_for(name, self._call.cancel), self._real(name)) for name in texts]
                for server in {server for _, server, _ in opened}:
                    self._refresh(server, but=[path for _, _, path in opened])
                for name, server, path in opened:
                    server.tell(path, texts[name])
                deadline = time.monotonic() + EDIT_SECONDS
                return {name: server.diagnostics(path, self._call.cancel, deadline) for name, server, path in opened}
        except ToolError as error:
            self._call.thread.warn_once(str(error))
        return None

    def diagnostics(self, name: str) -> str:
        with self._servers.lock:
            server, path = self._open(name)
            # What it said earlier may be out of date, as other files have changed.
            server.tell(path, server.open[path].text, anew=True)
            if (found := server.diagnostics(path, self._call.cancel, time.monotonic() + SECONDS)) is None:
                raise ToolError(f"`{server.name}` has said nothing about {name}. Run the project's own checks.")
        return new_problems({}, {name: found}) or "No problems found."

    def locations(self, method: str, name: str, line: int, symbol: str, **more: object) -> str:
        with self._servers.lock:
            server, path = self._open(name)
            asked = _place(server, path, line, symbol) | more
            found = server.request(method, asked, list[SourceLocation] | SourceLocation | None, self._call.cancel) or []
        several = [found] if isinstance(found, SourceLocation) else found
        allowed = self._files.allowed(self._call)
        places = sorted({(other, at.range.start.line) for at in several if allowed(other := protocol.path_of(at.uri))})
        lines_of = cache(lambda path: (self._text(path) or "").split("\n"))
        listed = [
            f"{self._files.shown(path)}:{at + 1}:{clipped(''.join(lines_of(path)[at : at + 1]), 300)}"
            for path, at in places[:MAX_LISTED]
        ]
        return _with_the_rest(listed, len(places)) or f"The language server found nothing for `{symbol}`. Try grep."

    def rename(self, changes: Changes, path: str, line: int, symbol: str, new_name: str) -> str:
        with self._servers.lock:
            server, real = self._open(path)
            asked = _place(server, real, line, symbol) | {"newName": new_name}
            edits = self._edits(server, asked)
            # A server may hold old text of a file that is not open, so open them all and ask again.
            if unopened := edits.keys() - server.open.keys():
                for other in unopened:
                    server.tell(other, self._text(other))
                edits = self._edits(server, asked)
            allowed = self._files.allowed(self._call, write=True)
            for other, its_edits in edits.items():
                if not allowed(other):
                    raise ToolError(f"A rule protects {self._files.shown(other)}, so nothing was renamed.", "denied")
                changes.replace(other, partial(_checked, server, other, its_edits, new_name))
        return f"Renamed {symbol} to {new_name} in {', '.join(sorted(map(self._files.shown, edits)))}"

    def _edits(self, server: LspClient, asked: object) -> dict[str, list[TextEdit]]:
        answer = server.request("textDocument/rename", asked, WorkspaceEdit | None, self._call.cancel)
        if not (edits := WorkspaceEdit.by_path(answer or WorkspaceEdit())):
            raise ToolError("The language server cannot rename that. Use grep and edit.")
        return edits

    def _open(self, name: str) -> tuple[LspClient, str]:
        server = self._servers.server_for(name, self._call.cancel)
        self._refresh(server)
        if (text := self._text(name)) is None:
            raise ToolError(f"{name} is not a text file that can be read. Find the right path with glob.")
        server.tell(path := self._real(name), text)
        return server, path

    def _refresh(self, server: LspClient, but: Sequence[str] = ()) -> None:
        """Bring a server up to date on all files: a command or a rename may have changed any."""
        server.tell_of_changes()
        for age, path in enumerate(list(server.open), -len(server.open)):
            if path not in but:
                server.tell(path, self._text(path) if age >= -MAX_OPEN else None)

    def _real(self, name: str) -> str:
        with self._files.disk(self._call) as disk:
            return disk.resolve(self._files.absolute(name))

    def _text(self, name: str) -> str | None:
        with suppress(ToolError), self._files.disk(self._call) as disk:
            if (data := contents(disk, path := self._files.absolute(name))) is not None:
                document = Document(self._files.as_edited(path, data))
                return None if document.binary else readable(document.text)
        return None


def new_problems(before: Problems, after: Problems) -> str:
    """A list of the problems that are new. An edit moves lines, so one is known by its words and not by its place."""
    listed = []
    for name, problems in after.items():
        known = Counter(_gist(problem) for problem in before.get(name) or ())
        for problem in sorted(problems or (), key=lambda problem: (problem.level, problem.range.start)):
            known[_gist(problem)] -= 1
            if problem.level and known[_gist(problem)] < 0:
                line = problem.range.start.line + 1
                listed.append(f"{name}:{line}: {problem.level}: {clipped(problem.message, 500)}")
    return _with_the_rest(listed[:MAX_LISTED], len(listed))


def _gist(problem: Diagnostic) -> str:
    return re.sub(r"\bline \d+", "line", problem.message)


def _with_the_rest(listed: list[str], total: int) -> str:
    return "\n".join(listed) + (f"\n[and {total - len(listed)} more]" if total > len(listed) else "")


def _place(server: LspClient, path: str, line: int, symbol: str) -> dict[str, Any]:
    lines = server.open[path].text.split("\n")
    name = re.compile(rf"(?<!\w){re.escape(symbol)}(?!\w)")
    if not (found := symbol and 0 < line <= len(lines) and name.search(lines[line - 1])):
        others = line_list(at for at, text in enumerate(lines) if symbol and name.search(text))
        raise ToolError(f"`{symbol}` is not on line {line}." + (f" It is on lines {others}." if others else ""))
    column = found.start() + symbol.rfind(".") + 1  # of `module.name`, the name is meant
    position = Position(line - 1, len(lines[line - 1][:column].encode("utf-16-le")) // 2)
    return {"textDocument": {"uri": protocol.uri_of(path)}, "position": position}


def _checked(server: LspClient, path: str, edits: Sequence[TextEdit], new_name: str, text: str) -> list[Replacement]:
    if path not in server.open or server.open[path].text != readable(text):
        raise ToolError(f"{path} changed during the rename, so no file was changed. Try again.")
    found = protocol.as_replacements(text, edits)
    # Some servers count an emoji as one column, where the protocol says two. Their edits then land beside the name.
    if re.search("[\U00010000-\U0010ffff]", text):
        renamed = Document(Document(readable(text).encode()).replaced(found)).text
        if set(re.findall(r"\w+", renamed)) - set(re.findall(r"\w+", f"{text} {new_name} as")):
            raise ToolError(f"The language server misplaced its edits in {path}, so none was made. Use grep and edit.")
    return found
