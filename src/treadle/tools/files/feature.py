"""What a thread knows of the files that it has read."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, cast

from treadle.base.config.folders import folder_key, private_folder
from treadle.kernel.errors import ToolError
from treadle.kernel.tool import Call
from treadle.runtime.confinement import Sandbox
from treadle.runtime.permissions import Permissions
from treadle.runtime.thread import Feature, ThreadContext

if TYPE_CHECKING:
    from treadle.kernel.turn import Turn
    from treadle.sandbox.files import SandboxFiles

LONGEST_PATH = 4096


class Files(Feature):
    """A stamp is a digest of a file as the model last saw it. Stamps are kept with the thread, by real path."""

    def __init__(self, scope: ThreadContext) -> None:
        super().__init__(scope)
        self.unsaved: Callable[[Path], str | None] | None = None
        """Set by an editor: the text of its buffer for an absolute path, or None if it has none."""
        self.previewed = ""
        """The streaming call that has been checked already."""
        self._recovered = False

    @staticmethod
    def of(call: Call) -> Files:
        return cast(ThreadContext, call.engine.outfit).feature(Files)

    def new_rescue_file(self) -> Path:
        """An ephemeral thread makes no data folder, and must work where there can be none."""
        scope = self.scope
        usable = scope.journal_path or os.access(scope.folders.data, os.W_OK)
        folder = private_folder(scope.folders.data) if usable else scope.feature(Sandbox).spool
        return folder / f"{folder_key(scope.workspace)}-{os.urandom(6).hex()}.rescue"

    def before_turn(self, turn: Turn) -> None:
        if self._recovered or self.scope.parent or self.scope.sandbox_mode == "read-only":
            return
        self._recovered = True
        data, key = self.scope.folders.data, folder_key(self.scope.workspace)
        names = os.listdir(data) if os.access(data, os.R_OK) else []
        if rescues := [data / name for name in names if name.startswith(key) and name.endswith(".rescue")]:
            from treadle.tools.files.transaction import recover

            for news in recover(self.scope.feature(Sandbox).files(), rescues):
                self.scope.warn(news)

    @contextmanager
    def disk(self, call: Call) -> Iterator[SandboxFiles]:
        """The files as `call` may use them. A failure inside the block becomes an error for the model."""
        sandbox = self.scope.feature(Sandbox)
        access = sandbox.access_for(call)
        try:
            yield sandbox.files(access)
        except OSError as error:
            message = f"{error.strerror or error}."
            if path := error.filename:
                blocked = sandbox.check(path, write=not call.tool.traits.read_only, access=access)
                message = f"{self.shown(path)}: {blocked.cause if blocked else message}"
            raise ToolError(message if call.tool.traits.read_only else f"{message} No file was changed.") from error

    def absolute(self, path: str) -> str:
        if not path or "\0" in path or len(path) > LONGEST_PATH:
            raise ToolError(f"{path[:80]!r} is not a path. Give one such as src/main.py.")
        return os.path.join(self.scope.cwd, os.path.expanduser(path))

    def shown(self, path: str) -> str:
        """An absolute path in the short form that the model uses. A name that is not UTF-8 can be sent too."""
        return os.fsencode(path.removeprefix(f"{self.scope.cwd}/")).decode(errors="replace")

    def as_edited(self, path: str, saved: bytes) -> bytes:
        """What the file would hold if the editor saved it now."""
        from treadle.tools.files.document import Document, with_newlines

        supply = self.scope.root.feature(Files).unsaved
        if not supply or (document := Document(saved)).binary or (text := supply(Path(path))) is None:
            return saved
        if document.reads_as(text := with_newlines(text).removeprefix("\ufeff")):
            return saved
        try:
            return document.rewritten(text)
        except ToolError:
            raise ToolError(
                f"{self.shown(path)} has unsaved changes in the editor, and is not UTF-8. Ask the user to save it."
            ) from None

    def allowed(self, call: Call, *, write: bool = False) -> Callable[[str], bool]:
        """Tells the files that a call may reach without naming them. What it names, the rules have judged already."""
        if not (hidden := self.scope.feature(Permissions).hidden(write=write)):
            return bool
        named = [os.path.realpath(self.absolute(name)) for name in call.paths if name]
        approved = tuple(os.path.join(path, "") for path in named if hidden(path))
        return lambda path: f"{path}/".startswith(approved) or not hidden(path)

    def has_stamp(self, path: str) -> bool:
        return f"stamp {path}" in self.scope.engine.state.facts

    def is_stale(self, path: str, data: bytes) -> bool:
        return self.has_stamp(path) and self.scope.engine.state.facts[f"stamp {path}"] != _digest(data)

    def stamp(self, path: str, data: bytes) -> None:
        if self.scope.engine.state.facts.get(key := f"stamp {path}") != (digest := _digest(data)):
            self.scope.engine.remember(key, digest)


def _digest(data: bytes) -> str:
    from hashlib import sha256

    return sha256(data).hexdigest()[:24]
