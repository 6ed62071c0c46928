"""One running language server, and what it has been told of the files."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from treadle.base.descriptors import StderrTail
from treadle.base.jsonrpc import METHOD_NOT_FOUND, Frame, Peer, RpcError
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import ToolError
from treadle.sandbox.process import Process
from treadle.tools.language.protocol import LANGUAGES, Diagnostic, DiagnosticReport, Published, path_of, uri_of
from treadle.workspace.finder import walk_files

CREATED, CHANGED, DELETED = 1, 2, 3
SECONDS = 30
SETTLE = 0.15
"""The seconds of quiet after which a file's diagnostics count as whole. Some servers publish in stages."""
MAX_MESSAGE_BYTES = 128 << 20
CAPABILITIES = {
    "textDocument": {
        "synchronization": {"didSave": True},
        "publishDiagnostics": {"versionSupport": True},
        "diagnostic": {},
        "definition": {},
        "references": {},
        "rename": {},
    },
    "workspace": {"workspaceEdit": {"documentChanges": True}, "configuration": True, "workspaceFolders": True},
}
NOT_NOW = -32801, -32802
"""ContentModified and ServerCancelled, with which a server that is still loading asks for another try."""
ACKNOWLEDGED = ("client/registerCapability", "window/workDoneProgress/create", "window/showMessageRequest")


class FileWatcher:
    """Finds changes to the `wanted` files that git does not ignore. Most servers leave that to their client."""

    def __init__(self, root: Path, wanted: Callable[[str], bool]) -> None:
        self.stale = False
        """Whether something may have changed files. Only then is it worth walking the whole workspace."""
        self._root, self._wanted = root, wanted
        self._known = self._versions()

    def changes(self) -> list[dict[str, object]]:
        """The changes since it was last asked."""
        if not self.stale:
            return []
        self.stale = False
        old, new = self._known, self._versions()
        self._known = new
        return [
            {"uri": uri_of(path), "type": CREATED if path not in old else CHANGED if path in new else DELETED}
            for path in old.keys() | new.keys()
            if old.get(path) != new.get(path)
        ]

    def _versions(self) -> dict[str, tuple[int, int, int]]:
        versions = {}
        for path in filter(self._wanted, walk_files(str(self._root))):
            with suppress(OSError):
                status = os.stat(path)
                versions[path] = status.st_ino, status.st_size, status.st_ctime_ns
        return versions


class OpenFile:
    def __init__(self, text: str, version: int) -> None:
        self.text, self.version = text, version
        self.diagnostics: list[Diagnostic] | None = None
        self.published = threading.Event()
        self.waited_for = False


class LspClient:
    def __init__(self, name: str, process: Process, watch: FileWatcher) -> None:
        self.name, self.watch, self._process = name, watch, process
        self.open: dict[str, OpenFile] = {}
        """The open files by path, the most recently used last."""
        self.alive = True
        self._peer: Peer = Peer(self._send, lambda id: self._peer.notify("$/cancelRequest", {"id": id}))
        self._versions = count(1)
        self._pulls = False
        self._folders: list[dict[str, str]] = []
        assert process.stderr is not None
        self._stderr = StderrTail(process.stderr, 500)
        threading.Thread(target=self._read, args=(os.dup(process.stdout),), name=f"lsp {name}", daemon=True).start()

    def initialize(self, root: str, cancel: CancelToken) -> None:
        # Treadle's process id means nothing inside the sandbox, and a server that cannot find it exits.
        who = {"processId": None, "clientInfo": {"name": "treadle"}, "capabilities": CAPABILITIES}
        self._folders = [{"uri": uri_of(root), "name": os.path.basename(root)}]
        where = {"rootUri": uri_of(root), "workspaceFolders": self._folders}
        answer = self.request("initialize", who | where, dict[str, Any], cancel)
        self._pulls = answer.get("capabilities", {}).get("diagnosticProvider") not in (None, False)
        self._peer.notify("initialized", {})

    def request(self, method: str, params: object, kind: Any, cancel: CancelToken, seconds: float = SECONDS) -> Any:
        deadline = time.monotonic() + seconds
        while True:
            try:
                return msgspec.convert(self._peer.request(method, params, cancel, seconds), kind)
            except (RpcError, msgspec.ValidationError) as error:
                if not (isinstance(error, RpcError) and error.code in NOT_NOW) or time.monotonic() > deadline:
                    complaint = "" if self.alive else self._stderr.text()
                    raise ToolError(f"The language server `{self.name}` failed: {error} {complaint}".strip()) from None
            cancel.sleep(SETTLE)

    def tell(self, path: str, text: str | None, *, anew: bool = False) -> None:
        """Make the server's text of a file the given one, `anew` even if it is that already. None closes the file."""
        known, document = self.open.pop(path, None), {"uri": uri_of(path)}
        if text is None:
            if known:
                self._peer.notify("textDocument/didClose", {"textDocument": document})
        elif known and known.text == text and not anew:
            self.open[path] = known
        else:
            self.open[path] = OpenFile(text, version := next(self._versions))
            if known:
                change = {"textDocument": document | {"version": version}, "contentChanges": [{"text": text}]}
                self._peer.notify("textDocument/didChange", change)
                self._peer.notify("textDocument/didSave", {"textDocument": document})
            else:
                extension = os.path.basename(path).rpartition(".")[2].lower()
                language = LANGUAGES.get(extension, extension)
                opened = document | {"languageId": language, "version": version, "text": text}
                self._peer.notify("textDocument/didOpen", {"textDocument": opened})

    def tell_of_changes(self) -> None:
        """Name the files that have changed on the disk, so that it reads those again that are not open."""
        if changes := self.watch.changes():
            self._peer.notify("workspace/didChangeWatchedFiles", {"changes": changes})

    def diagnostics(self, path: str, cancel: CancelToken, deadline: float) -> list[Diagnostic] | None:
        """An open file's diagnostics, or None if none came by `deadline`. Each text is waited for only once."""
        file = self.open[path]
        if self._pulls:
            asked = {"textDocument": {"uri": uri_of(path)}}
            left = max(SETTLE, deadline - time.monotonic())
            report: DiagnosticReport = self.request("textDocument/diagnostic", asked, DiagnosticReport, cancel, left)
            return report.items
        while self.alive and not file.waited_for:
            file.published.clear()
            left = deadline - time.monotonic()
            seconds = left if file.diagnostics is None else min(left, SETTLE)
            file.waited_for = not cancel.wait(file.published, max(0, seconds))
        return file.diagnostics

    def close(self) -> None:
        self._process.close()

    def _send(self, data: bytes) -> None:
        try:
            self._process.write(b"Content-Length: %d\r\n\r\n%b" % (len(data), data), timeout=SECONDS)
        except OSError:
            self.alive = False
            raise

    def _read(self, descriptor: int) -> None:
        try:
            with open(descriptor, "rb") as stream:
                while data := _next_message(stream):
                    if frame := self._peer.receive(data):
                        self._serve(frame)
        finally:
            self.alive = False
            self._peer.close()
            for file in list(self.open.values()):
                file.published.set()

    def _serve(self, frame: Frame) -> None:
        match frame:
            case Frame(method="textDocument/publishDiagnostics"):
                with suppress(msgspec.ValidationError):
                    news = msgspec.convert(frame.params, Published)
                    if (file := self.open.get(path_of(news.uri))) and news.version in (None, file.version):
                        file.diagnostics = news.diagnostics
                        file.published.set()
            case Frame(id=int() | str() as id, method="workspace/configuration", params={"items": list(items)}):
                self._peer.respond(id, [None] * len(items))
            case Frame(id=int() | str() as id, method="workspace/workspaceFolders"):
                self._peer.respond(id, self._folders)
            case Frame(id=int() | str() as id, method=method):
                self._peer.respond(id, None if method in ACKNOWLEDGED else RpcError(METHOD_NOT_FOUND, "Not supported."))


def _next_message(stream: BinaryIO) -> bytes:
    """The next message, or nothing at the end. Lines that are no header, such as a stray greeting, are passed over."""
    length = 0
    while line := stream.readline(1 << 16):
        name, _, value = line.lower().partition(b":")
        if name == b"content-length" and value.strip().isdigit():
            length = int(value[:20])
        elif length and not line.strip():
            return stream.read(length) if length <= MAX_MESSAGE_BYTES else b""
    return b""
