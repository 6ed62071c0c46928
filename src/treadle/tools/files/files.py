"""What a thread knows of the files that it has read."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from treadle.base.config.folders import folder_key, private_folder
from treadle.kernel.errors import ToolError
from treadle.kernel.state import Slot
from treadle.kernel.turn import Turn
from treadle.runtime.feature import Feature
from treadle.runtime.permissions import Permissions
from treadle.runtime.sandbox import ThreadSandbox
from treadle.runtime.thread import ThreadContext
from treadle.runtime.tool import Call
from treadle.tools.files.document import Document, with_newlines
from treadle.tools.files.transaction import FileOperation, commit, recover

if TYPE_CHECKING:
    from treadle.sandbox.runner_client import SandboxFiles

MAX_PATH_CHARACTERS = 4096


class Files(Feature):
    """The files as a thread's tools reach them, and a stamp of each: its digest as the model last saw it."""

    def __init__(
        self, thread: ThreadContext, sandbox: ThreadSandbox, permissions: Permissions, parent: Files | None
    ) -> None:
        super().__init__(thread)
        self.sandbox, self.permissions = sandbox, permissions
        self._unsaved: Callable[[Path], str | None] | None = parent._unsaved if parent else None
        self.previewed = ""
        """The streaming call that has been checked already."""
        self._recovered = False

    def attach_editor(self, unsaved: Callable[[Path], str | None]) -> None:
        """From now on, read an editor's text for a file where `unsaved` gives one."""
        self._unsaved = unsaved

    def commit(self, disk: SandboxFiles, steps: list[FileOperation]) -> None:
        """Take every step or none. An ephemeral thread makes no data folder for the rescue file."""
        thread = self.thread
        usable = thread.journal_path or os.access(thread.folders.data, os.W_OK)
        folder = private_folder(thread.folders.data) if usable else self.sandbox.open().spool
        commit(disk, steps, folder / f"{folder_key(thread.workspace)}-{os.urandom(6).hex()}.rescue")

    def before_turn(self, turn: Turn) -> None:
        if self._recovered or self.thread.parent or self.thread.sandbox_mode == "read-only":
            return
        self._recovered = True
        data, key = self.thread.folders.data, folder_key(self.thread.workspace)
        names = os.listdir(data) if os.access(data, os.R_OK) else []
        if rescues := [data / name for name in names if name.startswith(key) and name.endswith(".rescue")]:
            for news in recover(self.sandbox.open().files(), rescues):
                self.thread.warn(news)

    @contextmanager
    def disk(self, call: Call) -> Iterator[SandboxFiles]:
        """The files as `call` may use them. A failure inside the block becomes an error for the model."""
        sandbox = self.sandbox.open()
        try:
            yield sandbox.files(call.access, call.resources)
        except OSError as error:
            message = f"{error.strerror or error}."
            if path := error.filename:
                blocked = sandbox.check(path, write=not call.tool.traits.read_only, access=call.access)
                message = f"{self.shown(path)}: {blocked.cause if blocked else message}"
            raise ToolError(message if call.tool.traits.read_only else f"{message} No file was changed.") from error

    def absolute(self, path: str) -> str:
        if not path or "\0" in path or len(path) > MAX_PATH_CHARACTERS:
            raise ToolError(f"{path[:80]!r} is not a path. Give one such as src/main.py.")
        return os.path.join(self.thread.cwd, os.path.expanduser(path))

    def shown(self, path: str) -> str:
        """An absolute path in the short form that the model uses. A name that is not UTF-8 can be sent too."""
        return os.fsencode(path.removeprefix(f"{self.thread.cwd}/")).decode(errors="replace")

    def document(self, path: str, data: bytes, encoding: str | None = None) -> Document:
        """A file's text. An `encoding` that fits is kept for later calls, and holds while the file is not UTF-8."""
        if str(encoding).lower() in ("utf-8", "utf8"):  # which models fill in unasked, even for an image
            encoding = None
        document, named = Document(data, encoding), Slot(f"encoding {path}", str, "")
        if encoding:
            self.thread.set(named, encoding)
        elif (encoding := self.thread.get(named)) and (document.undecoded or document.binary):
            with suppress(ToolError):
                return Document(data, encoding)
        return document

    def as_edited(self, path: str, saved: bytes) -> bytes:
        """What the file would hold if the editor saved it now."""
        if not self._unsaved or (text := self._unsaved(Path(path))) is None:
            return saved
        document = self.document(path, saved)
        if document.binary or document.reads_as(text := with_newlines(text).removeprefix("\ufeff")):
            return saved
        try:
            return document.rewritten(text)
        except ToolError:
            problem = f"{self.shown(path)} has unsaved changes in the editor, and is not UTF-8."
            raise ToolError(f"{problem} Ask the user to save it.") from None

    def allowed(self, call: Call, *, write: bool = False) -> Callable[[str], bool]:
        """A test for the files that a call may reach without naming them. The rules have judged what it names."""
        if not (hidden := self.permissions.hidden(write=write)):
            return bool
        named = [os.path.realpath(self.absolute(name)) for name in call.paths if name]
        approved = tuple(os.path.join(path, "") for path in named if hidden(path))
        return lambda path: f"{path}/".startswith(approved) or not hidden(path)

    def has_stamp(self, path: str) -> bool:
        return bool(self.thread.get(_stamp(path)))

    def is_stale(self, path: str, data: bytes) -> bool:
        return self.has_stamp(path) and self.thread.get(_stamp(path)) != _digest(data)

    def stamp(self, path: str, data: bytes) -> None:
        self.thread.set(_stamp(path), _digest(data))


def _stamp(real_path: str) -> Slot[str]:
    return Slot(f"stamp {real_path}", str, "")


def _digest(data: bytes) -> str:
    from hashlib import sha256  # noqa: PLC0415

    return sha256(data).hexdigest()[:24]
