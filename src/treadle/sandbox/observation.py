"""Treadle's end of the runners' observers, which say what the sandbox changes in the workspace."""

import errno
import os
import re
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import closing, suppress

from treadle.base.access import NOTHING, Access, Claims
from treadle.base.config.folders import Stamp, stamp_of
from treadle.base.secret_files import SECRET_FILE
from treadle.sandbox.audit import Audit
from treadle.sandbox.backends import candidates
from treadle.sandbox.file_policy import SandboxTerms
from treadle.sandbox.runner.claims import is_open_for_writing
from treadle.sandbox.runner.wire import Wire
from treadle.sandbox.runner_client import Runner, in_background, ready

REPLY_SECONDS = 60


def is_observed(terms: SandboxTerms, access: Access = NOTHING) -> bool:
    """Whether an observer sees what is done with this access."""
    confined = terms.sandbox_mode != "off" and not access.unsandboxed
    return confined and "seatbelt" not in candidates(terms.settings.sandbox_backend)


class Observers:
    """The observers of a thread's runners, as one. Paths are relative to the workspace. It is thread-safe.

    A change waits for `save` if it would destroy a file that may have no copy, or lies in a folder with one of the
    `left_out` names. That returns None to refuse it. Otherwise it returns the change time of other files that it holds,
    and, with a final slash, each folder that it does not want to hear of. `lull` is called when changes have paused.
    """

    def __init__(
        self,
        workspace: str,
        left_out: Collection[str],
        save: Callable[[list[str]], dict[str, int] | None],
        lull: Callable[[], None],
    ) -> None:
        self._root, self._left_out, self._save, self._lull = os.path.join(workspace, ""), left_out, save, lull
        self.audit = Audit(workspace)
        self._lock = threading.RLock()
        self._wires: list[Wire] = []
        self._unsettled = Claims()
        """What runners that have ended left behind."""
        self._made: dict[str, Stamp] = {}
        """The files with secret names that only the sandbox has written, each as it left it."""

    def attach(self, runner: Runner) -> None:
        questions, far = Wire.pair()
        with self._lock, open(far, "rb", 0):
            self._wires.append(runner.claims)
            self._ask(runner.claims, "observe", self._root, *self._left_out, fds=[far])
        runner.before_close.callback(self._detach, runner.claims)
        in_background(self._answer, questions)

    def end_call(self) -> int:
        """Say that a call has ended. Returns how many paths are claimed, quickly however many there are."""
        return sum(map(int, self._ask_all("end")))

    def claimed(self) -> set[str]:
        """The paths that a scan has to read."""
        with self._lock:
            return {*self._relative(self._ask_all("list")), *self._unsettled.paths}

    def settle(self) -> Claims:
        """The claims, after a scan. Those that were `claimed` before it and have not changed since are dropped."""
        with self._lock:
            self._note(self._ask_all("settle"))
            claims, self._unsettled = self._unsettled, Claims()
            return claims

    def audited(self) -> Claims:
        return self.audit.settle()

    def in_use(self, paths: Iterable[str]) -> set[str]:
        """Those that a program outside the sandbox has open for writing. Only Linux tells."""
        held = {path for path in paths if sys.platform == "linux" and is_open_for_writing(self._root + path)}
        words = self._ask_all("marks", *(self._root + path for path in held)) if held else []
        return held.difference(self._marked("open", words))

    def refused(self, since: float) -> list[str]:
        """The absolute paths that commands have tried to change, against the rules, the latest first."""
        return self._ask_all("refused", str(since))

    def made(self, files: Collection[str]) -> set[str]:
        """Those of the absolute `files` that the sandbox made, and that nobody else has changed."""
        with self._lock:
            self._note_made(self._ask_all("marks", *files))
            return {file for file in files if self._made.get(file, ()) == stamp_of(file)}

    def _note_made(self, words: list[str]) -> None:
        for marks, path in zip(words[::2], words[1::2], strict=False):
            if "mixed" in marks:
                self._made.pop(path, None)
            elif path in self._made or ("new" in marks and re.fullmatch(SECRET_FILE, os.path.basename(path))):
                self._made[path] = stamp_of(path)

    def reset(self) -> None:
        """Drop all claims and watches, once nothing is running."""
        with self._lock:
            self._ask_all("reset")
            self._unsettled = Claims()

    def _detach(self, wire: Wire) -> None:
        with self._lock:
            if wire in self._wires:
                self._note(self._ask(wire, "settle"))
            self._wires = [other for other in self._wires if other is not wire]

    def _note(self, words: list[str]) -> None:
        self._note_made(words)
        claims = self._unsettled
        claims.paths.update(self._relative(words[1::2]))
        claims.new.update(self._marked("new", words))
        claims.mixed.update(self._marked("mixed", words))

    def _marked(self, mark: str, words: list[str]) -> Iterator[str]:
        """The paths that have a mark, in a reply that gives the marks and then the path of each claim."""
        return self._relative([path for marks, path in zip(words[::2], words[1::2], strict=False) if mark in marks])

    def _relative(self, words: list[str]) -> Iterator[str]:
        """Those that lie in the workspace. A runner's words are not trusted."""
        paths = (word.removeprefix(self._root) for word in words if word.startswith(self._root))
        return (path for path in paths if "/../" not in f"/{path}/" and "//" not in f"/{path}/")

    def _ask_all(self, *words: str) -> list[str]:
        with self._lock:
            return [word for wire in tuple(self._wires) for word in self._ask(wire, *words)]

    def _ask(self, wire: Wire, *words: str, fds: list[int] | None = None) -> list[str]:
        with suppress(OSError):
            wire.send(*words, fds=fds or [])
            if ready([wire.socket.fileno()], REPLY_SECONDS):
                incomplete, *reply = wire.receive()[0]
                self._unsettled.complete &= not incomplete
                return reply
        self._wires.remove(wire)
        self._unsettled.complete = False
        return []

    def _answer(self, wire: Wire) -> None:
        with closing(wire), suppress(OSError):
            while True:
                verb, *words = wire.receive()[0]
                if verb == "lull":
                    self._lull()
                elif (held := self._save(list(self._relative(words)))) is None:
                    wire.send(errno.EPERM)
                else:
                    wire.send("", *(word for path, ctime in held.items() for word in (self._root + path, ctime)))
