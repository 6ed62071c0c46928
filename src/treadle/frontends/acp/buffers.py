"""Supplies the editor's text of a file, saved or not."""

from contextlib import suppress
from pathlib import Path

from treadle import CancelToken, Thread
from treadle.frontends.acp.client import Client


class Buffers:
    """An editor reloads a changed file only after a while, and until then its buffer looks like an unsaved edit.

    So a buffer that has stood still during a turn, while its file changed, is taken to be behind the file.
    """

    def __init__(self, thread: Thread, client: Client) -> None:
        self._engine, self._client = thread.scope.engine, client
        self._turn = self._engine.turn
        self._seen: dict[Path, tuple[int, object]] = {}

    def text(self, path: Path) -> str | None:
        if (turn := self._engine.turn) is not self._turn:
            self._turn, self._seen = turn, {}
        if (text := self._client.buffer(str(path), turn.cancel if turn else CancelToken())) is None:
            return None
        buffer, file = hash(text), _version(path)
        buffer_then, file_then = self._seen.get(path, (None, None))
        if buffer == buffer_then and file != file_then:
            return None
        self._seen[path] = buffer, file
        return text


def _version(path: Path) -> object:
    with suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None
