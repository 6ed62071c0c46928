"""The record of which paths the sandbox has changed, and of whether anyone else changed them too.

The observer sees a file being opened, and not what is written to it. But each call that it lets through raises one
known inotify event, so any other event on that path is somebody else's doing.
"""

import _thread
import fcntl
import os
import select
import stat
import sys
import time
from _struct import Struct
from termios import FIONREAD

from .libc import call
from .rules import within
from .wire import Wire

MODIFY, ATTRIB, CLOSE_WRITE, MOVED_FROM, MOVED_TO, CREATE, DELETE = 0x2, 0x4, 0x8, 0x40, 0x80, 0x100, 0x200
_OVERFLOW, _IS_FOLDER = 0x4000, 0x40000000
_WANTED = MODIFY | ATTRIB | CLOSE_WRITE | MOVED_FROM | MOVED_TO | CREATE | DELETE | 0x4000000  # IN_EXCL_UNLINK
_EVENT = Struct("iIII")
_QUIET_SECONDS, _CLOSING_SECONDS, _SIGURG = 0.1, 1.0, 23
_IN_TRANSIT = "in transit"

Change = tuple[str, os.stat_result | None, int]
"""A real path, its status before a system call, and the event that the call will raise for it."""


class Claim:
    """One path that the sandbox has changed since Treadle last recorded it."""

    def __init__(self, *, new: bool) -> None:
        self.new, self.mixed, self.fresh, self.was_closed = new, False, True, False
        self.writers = 0
        self.expected: list[int] = []

    @property
    def marks(self) -> str:
        return "new " * self.new + "open " * bool(self.writers) + "mixed" * self.mixed


class Claims:
    """A runner's claims. Paths are absolute. Treadle asks for them on one wire, and is asked to save on another."""

    def __init__(self) -> None:
        self.root = "\0"
        """The workspace, with a final slash. Nothing is below it until Treadle has named it."""
        self.refused: dict[str, float] = {}
        """When a change that the rules forbid was last tried on each path."""
        self._lock, self._asking = _thread.allocate_lock(), _thread.allocate_lock()
        self._watches: dict[int, str] = {}
        self._queue, self._events, self._moving, self._is_idle = -1, bytearray(), 0, False
        self._reset()

    def _reset(self) -> None:
        self.folders: dict[str, str] = {}
        """What is known of each real folder: it is `watched`, `unwatched`, `left out`, or perhaps that."""
        self.complete = True
        self._claims: dict[str, Claim] = {}
        self._saved: dict[str, int] = {}
        """The change time at which Treadle holds each of these files."""
        self._left_out: tuple[str, ...] = ()
        self._due, self._pause = float("inf"), _QUIET_SECONDS

    def take(self, changes: list[Change], *, insist: bool = False) -> list[Change]:
        """Claim all of the changes, or none, and return those that Treadle has to hear of first."""
        with self._lock:
            covered, unsaved = [], []
            for change in changes:
                path, status, event = change
                known = self._enter(folder := path.rpartition("/")[0])
                if known == "left out" and _writes_through_link(status, event):  # Its other name may be covered.
                    known = self._watch_folder(folder)
                if known != "left out":
                    covered.append((change, known))
                    if self._must_ask(path, status, event, known):
                        unsaved.append(change)
            if unsaved and not insist:
                return unsaved
            for change, known in covered:
                self._claim(*change).mixed |= known == "unwatched" or change in unsaved
            self._due = time.monotonic() + self._pause
            return []

    def ask(self, changes: list[Change]) -> None:
        """Wait until Treadle has saved what the changes would destroy. It may refuse them."""
        with self._asking:
            self._treadle.send("save", *(path for path, _, _ in changes))
            (error, *words), _ = self._treadle.receive()
        if error:
            raise PermissionError(int(error), "")
        with self._lock:
            self._drain()
            self._left_out += tuple(path for path in words[::2] if path.endswith("/"))
            self._saved.update(zip(words[::2], map(int, words[1::2]), strict=True))
            for path, status, _ in changes:
                self._saved[path] = status.st_ctime_ns if status else 0
                self.folders.pop(path.rpartition("/")[0], None)

    def foresee_move(self, source: str, target: str) -> bool:
        """Watch a folder that is about to be renamed. Returns whether what is in it matters under either name."""
        with self._lock:
            self.folders.pop(target, None)
            if (known := self._enter(source)) == "left out" and self._enter(target, source) == "left out":
                return False
            if known != "left out" and self._is_covered(target):
                self.folders[target] = known  # The watch moves with it.
            return True

    def serve(self, wire: Wire) -> None:
        """Answer Treadle. Around each scan it has the claims listed, and then settled."""
        while True:
            (verb, *words), fds = wire.receive()
            with self._lock:
                reply: list[object] = []
                if verb == "observe":
                    self.root, self._names, self._treadle = words[0], frozenset(words[1:]), Wire(fds[0])
                elif verb == "end":  # of a call. The next one's changes in left-out folders are to be named too.
                    reply, self._pause, self._left_out, self.folders = [len(self._claims)], _QUIET_SECONDS, (), {}
                elif verb == "list":
                    self._drain()
                    for path, claim in self._claims.items():
                        reply.append(path)
                        claim.fresh = False
                elif verb == "refused":
                    reply = [path for path, when in reversed(self.refused.copy().items()) if when > float(words[0])]
                elif verb == "marks":
                    self._drain()
                    reply = [
                        word for path in words if path in self._claims for word in (self._claims[path].marks, path)
                    ]
                elif verb == "settle":
                    reply = self._settle()
                else:
                    self._drain()
                    self._reset()
            wire.send("" if self.complete else "incomplete", *reply)

    def _enter(self, folder: str, now_at: str = "") -> str:
        self._is_idle = False
        if folder not in self.folders:
            self.folders[folder] = self._watch_folder(folder, now_at) if self._is_covered(folder) else "left out"
        return self.folders[folder]

    def _watch_folder(self, folder: str, now_at: str = "") -> str:
        if (watch := self._watch(now_at or folder, _WANTED)) < 0:
            return "unwatched"
        self._watches[watch] = folder
        return "watched" if self._names.isdisjoint(folder[len(self.root) :].split("/")) else "perhaps left out"

    def _is_covered(self, folder: str) -> bool:
        return (inside := f"{folder}/").startswith(self.root) and not inside.startswith(self._left_out)

    def _must_ask(self, path: str, status: os.stat_result | None, event: int, folder_is: str) -> bool:
        if status or path in self._claims:
            self._drain()
        claim = self._claims.get(path)
        if claim and not (claim.mixed or (claim.new and _writes_through_link(status, event))):  # to old bytes
            return False
        if not status or stat.S_ISDIR(status.st_mode):
            return folder_is == "perhaps left out" and path not in self._saved
        return self._saved.get(path) != status.st_ctime_ns

    def _claim(self, path: str, status: os.stat_result | None, event: int) -> Claim:
        claim = self._claims.get(path) or self._claims.setdefault(path, Claim(new=not status))
        claim.fresh = True
        if event == CLOSE_WRITE:
            if not status:
                claim.expected.append(CREATE)
            else:
                self._look_for_other_writer(path, claim)
                self._watch(path, CLOSE_WRITE)  # Its events fall between the folder's, which then cannot be merged.
            claim.writers += 1
        elif event:
            claim.expected.append(event)
        if event in (CREATE, DELETE):
            self.folders.pop(path, None)
        return claim

    def _settle(self) -> list[object]:
        """Each claim's marks and path. Those that the scan has seen the end of are dropped."""
        self._drain()
        for path, claim in self._claims.items():
            self._look_for_other_writer(path, claim)
        self._drain()
        reply: list[object] = []
        is_moving = any(MOVED_FROM in claim.expected for claim in self._claims.values())  # which may be a whole folder
        for path, claim in list(self._claims.items()):
            reply += (claim.marks, path)
            claim.new &= claim.fresh
            if claim.fresh or claim.writers:
                self._due = min(self._due, time.monotonic() + self._pause)
            elif not (claim.expected or is_moving):
                del self._claims[path]
        return reply

    def _look_for_other_writer(self, path: str, claim: Claim) -> None:
        """The kernel reports a close before it counts that writer out, so after one of ours a refusal has to last."""
        deadline = time.monotonic() + (_CLOSING_SECONDS if claim.was_closed else 0)
        while not (claim.writers or claim.mixed) and is_open_for_writing(path):
            if time.monotonic() < deadline:
                time.sleep(0.001)
            else:
                claim.mixed = claim.fresh = True

    # Events

    def _watch(self, path: str, mask: int) -> int:
        try:
            if self._queue < 0:
                self._queue = call("inotify_init1", os.O_NONBLOCK | os.O_CLOEXEC)
                _thread.start_new_thread(self._keep_up, (self._queue,))
            return call("inotify_add_watch", self._queue, os.fsencode(path), mask)
        except OSError:
            return -1

    def _keep_up(self, queue: int) -> None:
        """Keep the queue from filling. After a lull, have Treadle scan, so that a later edit by the user stands apart.

        Each lull must be twice the last, or a job that saves a file every second would fill the store.
        """
        while self._queue == queue:
            is_busy = select.select([queue], [], [], _QUIET_SECONDS)[0]
            with self._lock:
                if is_busy:
                    self._drain() if len(self._events) > 1 << 22 else self._read()
                elif self._is_idle and not self._claims:  # A user may have only so many queues.
                    self._queue, self._events, self._watches, self.folders = -1, bytearray(), {}, {}
                self._is_idle = True
            time.sleep(0.01)
            if time.monotonic() > self._due:
                self._due, self._pause = float("inf"), self._pause * 2
                self._treadle.send("lull")
        os.close(queue)

    def _read(self) -> None:
        if self._queue >= 0 and (size := int.from_bytes(fcntl.ioctl(self._queue, FIONREAD, bytes(4)), sys.byteorder)):
            self._events += os.read(self._queue, size)

    def _drain(self) -> None:
        self._read()
        events, offset = bytes(self._events), 0
        self._events.clear()
        while offset < len(events):
            watch, mask, _, length = _EVENT.unpack_from(events, offset)
            offset += _EVENT.size + length
            if mask & _OVERFLOW:
                for each in self._claims.values():
                    each.mixed = each.fresh = True
            elif length:
                path = f"{self._watches.get(watch)}/{os.fsdecode(events[offset - length : offset].rstrip(bytes(1)))}"
                if claim := self._claims.get(path):
                    self._account(claim, mask)
                elif not mask & ATTRIB:
                    self._saved.pop(path, None)
                if mask & _IS_FOLDER and mask & (MOVED_FROM | MOVED_TO):
                    self._move_watches(*((path, _IN_TRANSIT) if mask & MOVED_FROM else (_IN_TRANSIT, path)))

    def _move_watches(self, source: str, target: str) -> None:
        for watch, folder in self._watches.items():
            if within(folder, source):
                self._watches[watch] = target + folder[len(source) :]
                self.folders.pop(folder, None)

    def _account(self, claim: Claim, mask: int) -> None:
        claim.fresh = True
        if expected := next((event for event in claim.expected if event & mask), 0):
            claim.expected.remove(expected)
        elif claim.writers and mask & CLOSE_WRITE:
            claim.writers, claim.was_closed = claim.writers - 1, True
        elif not (mask & (ATTRIB | _IS_FOLDER) or (claim.writers and mask & MODIFY)):
            claim.mixed = True
        if mask & (MOVED_FROM | DELETE):  # An open file raises its events under its new name, or raises no more.
            self._moving, claim.writers = claim.writers if mask & MOVED_FROM else 0, 0
        elif mask & MOVED_TO:
            self._moving, claim.writers = 0, self._moving


def _writes_through_link(status: os.stat_result | None, event: int) -> bool:
    return event in (CLOSE_WRITE, MODIFY) and status is not None and status.st_nlink > 1


def is_open_for_writing(path: str) -> bool:
    """Whether any process has a file open for writing, which is when the kernel refuses a lease on it."""
    file = -1
    try:
        if stat.S_ISREG(os.lstat(path).st_mode):
            file = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            fcntl.fcntl(file, fcntl.F_SETSIG, _SIGURG)  # The usual signal of a broken lease is fatal.
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError) and file >= 0
    finally:
        if file >= 0:
            os.close(file)
    return False
