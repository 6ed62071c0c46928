"""Treadle's end of a runner, and the file system as seen through it."""

import os
import selectors
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import BinaryIO

from treadle.base.access import SandboxUnavailable
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import ToolError
from treadle.sandbox.runner.rules import Rules
from treadle.sandbox.runner.wire import Wire

MAX_IDLE_WORKERS = 4
START_SECONDS = 30
# On macOS, `poll` does not support terminals.
_Selector = selectors.DefaultSelector if sys.platform == "darwin" else selectors.PollSelector

StrPath = str | os.PathLike[str]


class RunnerLost(ToolError):
    def __init__(self) -> None:
        super().__init__("The process that runs commands has ended. Try again.")


def runner_command(module: str = "main") -> list[str]:
    code = f"import sys; sys.path.append({os.path.dirname(__file__)!r}); from runner.{module} import main; main()"
    return [os.path.realpath(sys.executable), "-I", "-S", "-X", "utf8", "-c", code]


class WorkerConnection:
    """The connection to one command worker, for one user at a time."""

    def __init__(self, wire: Wire) -> None:
        self.wire = wire
        self.broken = False
        self.pid = int(self._reply()[0][0])
        """The worker's process id, as the runner sees it."""

    def ask(self, *fields: object, fds: Sequence[int] = ()) -> tuple[list[str], list[int]]:
        with suppress(ConnectionError):
            self.wire.send(*fields, fds=list(fds))
        return self._reply()

    def _reply(self) -> tuple[list[str], list[int]]:
        """The worker's next reply. Raises the `OSError` that it met."""
        self.broken = True
        try:
            (error, *words), fds = self.wire.receive()
        except ConnectionError:
            raise RunnerLost from None
        self.broken = False
        if error:
            raise OSError(int(error), os.strerror(int(error)), words[0] or None)
        return words, fds


class Runner:
    """Starts a runner, and lends out connections to its command workers.

    `wrapper` is the command that runs it, and `jail` the arguments with which it confines itself.
    """

    def __init__(self, wrapper: Sequence[str] = (), jail: Sequence[str] = (), stdout: int | None = None) -> None:
        self._lock = threading.Lock()
        self._idle: list[WorkerConnection] = []
        self._lent: set[WorkerConnection] = set()
        self._retired = False
        self.closed = False
        self.before_close, self.at_close = ExitStack(), ExitStack()
        self._wire, far = Wire.pair()
        self.questions, asker = Wire.pair()
        """The wire on which its broker asks about sockets."""
        self.claims, claimer = Wire.pair()
        """The wire on which its observer says what commands have changed."""
        with open(far, "rb", 0):
            self._child = start_detached([*wrapper, *runner_command()], far, stdout, subprocess.PIPE)
        assert self._child.stderr
        with self._child.stderr as errors:
            try:
                with suppress(ConnectionError):
                    self._wire.send("start", *jail, fds=[asker, claimer])
                os.close(asker)
                os.close(claimer)
                if not ready([self._wire.socket.fileno()], START_SECONDS):
                    os.killpg(self._child.pid, signal.SIGKILL)
                self.namespaces = self._wire.receive()[1]
            except ConnectionError:
                self.close()
                said = os.read(errors.fileno(), 1 << 16) if ready([errors.fileno()], 1) else b""
                raise SandboxUnavailable(said.decode(errors="replace").strip() or "it did not start") from None

    def borrow(self) -> WorkerConnection:
        with self._lock:
            while self._idle:
                # An idle worker says nothing, so a wire that can be read has been closed.
                if not ready([(worker := self._idle.pop()).wire.socket.fileno()], 0):
                    break
                worker.wire.close()
            else:
                worker = self._fork_worker()
            self._lent.add(worker)
            return worker

    def give_back(self, worker: WorkerConnection) -> None:
        with self._lock:
            self._lent.discard(worker)
            if worker.broken or self.closed or len(self._idle) >= MAX_IDLE_WORKERS:
                worker.wire.close()
            else:
                self._idle.append(worker)
        if self._retired:
            self.retire()

    @contextmanager
    def worker(self) -> Iterator[WorkerConnection]:
        worker = self.borrow()
        try:
            yield worker
        finally:
            self.give_back(worker)

    def open(self, path: str) -> BinaryIO:
        """A file as its commands read it."""
        with self.worker() as worker:
            return open(worker.ask("open", path, os.O_RDONLY, 0)[1][0], "rb")

    @property
    def alive(self) -> bool:
        with self._lock:
            return not self.closed and not ready([self._wire.socket.fileno()], 0)

    def retire(self) -> None:
        """Close once the commands that are running have ended."""
        with self._lock:
            self._retired = True
            unused = not self._lent
        if unused:
            self.close()

    def close(self) -> None:
        """Hang up, without waiting: the runner stops its processes by itself."""
        self.before_close.close()
        with self._lock:
            if self.closed:
                return
            self.closed = True
            for worker in self._lent:
                worker.wire.hang_up()
            for wire in (self._wire, *(worker.wire for worker in self._idle)):
                wire.hang_up()
                wire.close()
            self._idle.clear()
        self.questions.hang_up()
        self.claims.close()
        self.at_close.close()
        reap_later(self._child)

    def _fork_worker(self) -> WorkerConnection:
        wire, far = Wire.pair()
        try:
            with open(far, "rb", 0):
                self._wire.send("fork", fds=[far])
        except OSError:
            wire.close()
            raise RunnerLost from None
        return WorkerConnection(wire)


def start_detached(argv: Sequence[str], *streams: int | None) -> subprocess.Popen[bytes]:
    """Start a program in its own session, so that Ctrl-C does not reach it, with none of Treadle's environment."""
    stdin, stdout, stderr = (subprocess.DEVNULL if fd is None else fd for fd in streams)
    needed = {name: value for name in ("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH") if (value := os.environ.get(name))}
    return subprocess.Popen(argv, stdin=stdin, stdout=stdout, stderr=stderr, env=needed, start_new_session=True)


def in_background(work: Callable[..., object], *arguments: object) -> threading.Thread:
    worker = threading.Thread(target=work, args=arguments, name="sandbox", daemon=True)
    worker.start()
    return worker


def reap_later(child: subprocess.Popen[bytes]) -> None:
    with suppress(RuntimeError):  # the interpreter is shutting down
        in_background(child.wait)


def ready(fds: Sequence[int], seconds: float | None = None, *, writing: int | None = None) -> set[int]:
    """Those of `fds` that can be read or have been closed, and `writing` if it has room. Waits `seconds` for one."""
    seconds = None if seconds is None else min(max(seconds, 0), 1e6)
    with _Selector() as selector:
        for fd in fds:
            selector.register(fd, selectors.EVENT_READ)
        if writing is not None:
            selector.register(writing, selectors.EVENT_WRITE)
        return {key.fd for key, _ in selector.select(seconds)}


@contextmanager
def alarm_of(cancel: CancelToken | None) -> Iterator[int]:
    """A descriptor that a cancel makes readable. Leaving the block then raises `Cancelled`."""
    cancel = cancel or CancelToken()
    alarm, ring = os.pipe()
    with open(alarm, "rb", 0), open(ring, "wb", 0) as bell, cancel.on_cancel(lambda: bell.write(b"!")):
        yield alarm
    cancel.check()


class SandboxFiles:
    """File operations inside the sandbox. Each raises `OSError` as its namesake in `os` does.

    A relative path starts at the thread's working folder.
    """

    def __init__(self, runner: Callable[[], Runner], cwd: StrPath, scratch: str) -> None:
        self._runner, self._cwd, self._stand_in = runner, cwd, Rules(scratch, {}).stand_in

    def open(self, path: StrPath, flags: int = os.O_RDONLY, mode: int = 0o666) -> int:
        """A real descriptor, which the caller closes. It is non-blocking, so that a named pipe cannot hang a tool."""
        try:
            return self._ask("open", path, flags, mode)[1][0]
        except PermissionError:  # A stand-in may not be in its file's place.
            if flags & os.O_ACCMODE or not os.path.isfile(stand_in := self._stand_in(self.resolve(path))):
                raise
            return self._ask("open", stand_in, flags, mode)[1][0]

    def stat(self, path: StrPath, *, follow_symlinks: bool = True) -> os.stat_result:
        numbers = [int(word) for word in self._ask("stat" if follow_symlinks else "lstat", path)[0]]
        times = numbers[7:]
        return os.stat_result((*numbers[:7], *(ns // 10**9 for ns in times), *(ns / 1e9 for ns in times), *times))

    def list(self, path: StrPath) -> Sequence[str]:
        """The names in a folder. A subfolder's ends with a slash."""
        return self._ask("list", path)[0]

    def resolve(self, path: StrPath) -> str:
        """The absolute path, with every link followed. It need not exist."""
        return self._ask("resolve", path)[0][0]

    def mkdir(self, path: StrPath) -> None:
        self._ask("mkdir", path)

    def rmdir(self, path: StrPath) -> None:
        self._ask("rmdir", path)

    def unlink(self, path: StrPath) -> None:
        self._ask("unlink", path)

    def rename(self, source: StrPath, target: StrPath) -> None:
        """Move `source`, replacing `target` if it exists."""
        self._ask("replace", source, os.path.join(self._cwd, target))

    def _ask(self, verb: str, path: StrPath, *more: object) -> tuple[Sequence[str], Sequence[int]]:
        with self._runner().worker() as worker:
            return worker.ask(verb, os.path.join(self._cwd, path), *more)
