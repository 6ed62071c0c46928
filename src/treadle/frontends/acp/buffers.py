"""Supplies the editor's text of a file, saved or not."""

from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from treadle import CancelToken, Event, SubAgentEvent, Thread, ToolFinished, TurnStarted
from treadle.frontends.acp.client import Client


class BufferState(Struct):
    """A buffer and its file, when they were last looked at."""

    buffer: int
    file: object
    expendable: bool
    """The buffer held nothing that the file lacked, or the user has since approved a change over it."""


class Buffers:
    """An editor reloads a changed file only after a while, and until then its buffer looks like an unsaved edit.

    So an expendable buffer that has stood still, while its file changed during the turn, is taken to be behind.
    """

    def __init__(self, thread: Thread, client: Client) -> None:
        self._thread, self._client = thread, client
        self._seen: dict[Path, BufferState] = {}
        thread.listen(self._follow)

    def text(self, path: Path) -> str | None:
        turn, file = self._thread.turn, _version(path)
        if (text := self._client.buffer(str(path), turn.cancel if turn else CancelToken())) is None:
            return None
        if (seen := self._seen.get(path)) and seen.expendable and seen.buffer == hash(text):
            return None
        self._seen[path] = BufferState(hash(text), file, _holds(path, text))
        return text

    def _follow(self, event: Event) -> None:
        match event:
            case TurnStarted():  # by now an old text in a buffer is the user's doing, such as taking an edit back
                self._seen = {path: seen for path, seen in self._seen.copy().items() if seen.file == _version(path)}
            case ToolFinished(status="success"):  # a file tool changes a file with unsaved text only if approved
                for path in (self._thread.cwd / diff.path for diff in event.diffs):
                    if (seen := self._seen.get(path)) and seen.file != _version(path):
                        seen.expendable = True
            case SubAgentEvent(event=ToolFinished() | SubAgentEvent()):
                self._follow(event.event)


def _holds(path: Path, text: str) -> bool:
    typed = text.removeprefix("\ufeff").replace("\r\n", "\n")
    with suppress(OSError):
        return path.is_file() and path.read_text("utf-8-sig", "replace") == typed
    return False


def _version(path: Path) -> object:
    with suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None
