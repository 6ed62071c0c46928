"""What a thread knows of the files that it has read."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, cast

from treadle.config.folders import folder_key
from treadle.kernel.errors import ToolError
from treadle.kernel.tool import Call
from treadle.sandbox.feature import Sandbox
from treadle.scope import Feature, Scope

if TYPE_CHECKING:
    from treadle.kernel.turn import Turn
    from treadle.sandbox.files import SandboxFiles

LONGEST_PATH = 4096


class Files(Feature):
    """A stamp is a digest of a file as the model last saw it. Stamps are kept with the thread, by real path."""

    def __init__(self, scope: Scope) -> None:
        super().__init__(scope)
        self.unsaved: Callable[[Path], str | None] | None = None
        """Set by an editor: the text of its buffer for an absolute path, or None if it has none."""
        self.previewed = ""
        """The streaming call that has been checked already."""
        self._recovered = False

    @staticmethod
    def of(call: Call) -> Files:
        return cast(Scope, call.engine.outfit).feature(Files)

    @property
    def rescue_folder(self) -> Path:
        return self.scope.folders.data / "rescue" / folder_key(self.scope.workspace)

    def before_turn(self, turn: Turn) -> None:
        if self._recovered or self.scope.parent or self.scope.sandbox_mode == "read-only":
            return
        self._recovered = True
        if rescues := list(self.rescue_folder.glob("*.rescue")) if self.rescue_folder.is_dir() else None:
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

    def buffer(self, path: str, saved: str) -> str | None:
        """The editor's text for a file, if that differs from what is `saved`."""
        supply = self.scope.root.feature(Files).unsaved
        text = supply and supply(Path(path))
        if text is not None and (text := text.removeprefix("\ufeff").replace("\r\n", "\n")) != saved:
            return text
        return None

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
