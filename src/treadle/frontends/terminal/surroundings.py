"""What goes on around the open thread: the git branch, and the folder's other threads. Nothing here polls."""

import os
import select
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from threading import Thread as Worker

from treadle import TreadleError
from treadle.base import inotify
from treadle.base.git import git_folder, read_text
from treadle.frontends.phrases import counted
from treadle.frontends.terminal.layout import dim, one_line, yellow
from treadle.host import Background, ThreadStatus, ThreadView

NEWS = {"waiting": "needs your answer", "done": "has finished", "failed": "has failed"}
BUSY, NEEDY = ("working", "paused"), ("waiting", "failed", "interrupted")


class Surroundings:
    """`changed` is called on a worker, with any news of another thread."""

    def __init__(self, threads: Background, sockets: Path, changed: Callable[[str], object]) -> None:
        self.branch = ""
        self.others: dict[str, ThreadStatus] = {}
        """Those that are active, and those that have been since the launch."""
        self._threads, self._changed = threads, changed
        self._view: ThreadView | None = None
        self._awaited: set[str] = set()
        self._asked, self._ask = os.pipe()
        Worker(target=self._follow, args=(sockets,), name="surroundings", daemon=True).start()

    def look(self, view: ThreadView | None = None) -> None:
        """Look again, and return at once."""
        self._view = view or self._view
        os.write(self._ask, b".")

    def parts(self) -> list[str]:
        """Its parts of the status line."""
        states = [status.state for status in self.others.values() if status.state in BUSY + NEEDY]
        others, needy = counted(len(states), "other thread") if states else "", sum(map(NEEDY.__contains__, states))
        return [dim(one_line(self.branch, 40)), yellow(f"{others}, {needy} for you (ctrl+t)") if needy else dim(others)]

    def _follow(self, sockets: Path) -> None:
        os.read(self._asked, 1)
        (hosts := inotify.Inotify()).add_watch(str(sockets), inotify.CREATE | inotify.DELETE)
        while True:
            with suppress(TreadleError, OSError):
                self._look()
            if self._asked in select.select([self._asked, *filter(None, [hosts.fd])], [], [])[0]:
                os.read(self._asked, 4096)
            hosts.events()

    def _look(self) -> None:
        view = self._view
        assert view
        head = read_text(f"{folder}/HEAD").strip() if (folder := git_folder(view.workspace)) else ""
        self.branch = head.removeprefix("ref: refs/heads/") if head.startswith("ref:") else head[:7]
        before, now = self.others, {status.id: status for status in self._threads.active()}
        for id in before.keys() - now.keys():
            with suppress(TreadleError):  # it has been deleted
                now[id] = self._threads.status(id) if before[id].state in BUSY + NEEDY else before[id]
        self.others = {id: it for id, it in now.items() if id != view.id and (it.state in BUSY + NEEDY or id in before)}
        self._changed("")
        for id, status in self.others.items():
            if id in before and before[id].state in BUSY and status.state in NEWS:
                self._changed(f"Another thread {NEWS[status.state]} (ctrl+t): {status.title}")
            if status.state in BUSY and id not in self._awaited:
                self._awaited.add(id)
                Worker(target=self._await, args=(id,), name="other thread", daemon=True).start()

    def _await(self, id: str) -> None:
        with suppress(TreadleError, OSError):
            self._threads.wait(id)
            self._awaited.discard(id)
            self.look()
