"""A process that shares the first walk of a large workspace, on another core.

It watches and stamps folders, which is most of a walk, from the far end. It decides nothing, and nobody waits for it:
what it has not reported, the walk reads itself.
"""

import marshal
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Self

from treadle.checkpoints.nofollow import inside, joined
from treadle.checkpoints.scan.coverage import MOST_FILES, OFTEN_LEFT_OUT, declares_itself_rebuildable
from treadle.checkpoints.scan.inotify import Watcher
from treadle.checkpoints.storage.stamps import DirListing, sight_of

_LENGTH = 4
_PIPE = 1 << 20


class Scout:
    def __init__(self, workspace: Path, watcher: Watcher) -> None:
        from subprocess import DEVNULL, PIPE, Popen

        code = f"import sys; sys.path.append(sys.argv[1]); from {__name__} import main; main(*sys.argv[2:])"
        python = [sys.executable, "-I", "-S", "-X", "utf8", "-c", code]
        self.process = Popen(
            [*python, Path(__file__).parents[4], workspace, str(watcher.queue)],
            stdin=DEVNULL,
            stdout=PIPE,
            stderr=DEVNULL,
            pass_fds=[watcher.queue],
            pipesize=_PIPE,
        )
        assert self.process.stdout
        self._pipe = self.process.stdout.fileno()
        os.set_blocking(self._pipe, False)
        self._watcher = watcher
        self._unread = bytearray()
        self._reports: dict[str, tuple[int, DirListing]] = {}

    @classmethod
    def start(cls, workspace: Path, watcher: Watcher) -> Self | None:
        """In a frozen or embedded Python, `sys.executable` is some other program. The scout reads names as UTF-8."""
        is_python = os.path.basename(sys.executable or "").startswith("python") and not hasattr(sys, "frozen")
        if is_python and sys.getfilesystemencoding() == "utf-8":
            with suppress(OSError):
                return cls(workspace, watcher)
        return None

    def sight(self, folder: str) -> DirListing | None:
        """What the folder held just after it came under watch, if that has been reported."""
        if folder not in self._reports:
            self._receive()
        if not (report := self._reports.pop(folder, None)):
            return None
        self._watcher.adopt(folder, report[0])
        return report[1]

    def close(self) -> None:
        with self.process:
            self.process.kill()
        self._watcher.remove_unadopted()  # those on folders that the walk left out

    def _receive(self) -> None:
        unread = self._unread
        with suppress(BlockingIOError):
            unread += os.read(self._pipe, _PIPE)
        while len(unread) >= (end := _LENGTH + int.from_bytes(unread[:_LENGTH])):
            folder, watch, *sight = marshal.loads(unread[_LENGTH:end])
            self._reports[folder] = watch, DirListing(*sight)
            del unread[:end]


def main(workspace: str, queue: str) -> None:
    """It ends with Treadle, even on `kill -9`, since its next write then fails."""
    backlog, pipe = bytearray(), sys.stdout.fileno()
    os.set_blocking(pipe, False)  # Treadle is busy at first, which must not hold this back
    for report in _reports(Path(workspace), Watcher(int(queue))):
        backlog += len(report).to_bytes(_LENGTH) + report
        with suppress(BlockingIOError):
            del backlog[: os.write(pipe, backlog)]
    os.set_blocking(pipe, True)
    sys.stdout.buffer.write(backlog)


def _reports(workspace: Path, watcher: Watcher) -> Iterator[bytes]:
    pending, seen = [""], 0
    while pending and seen < MOST_FILES:
        folder = pending.pop()
        with suppress(OSError), inside(workspace, folder) as descriptor:
            watch, names = watcher.add(descriptor), os.listdir(descriptor)
            if not declares_itself_rebuildable(names):
                sight, seen = sight_of(descriptor, names), seen + len(names)
                pending += (joined(folder, name) for name in sight.folders if name not in OFTEN_LEFT_OUT)
                yield marshal.dumps((folder, watch, *sight))
