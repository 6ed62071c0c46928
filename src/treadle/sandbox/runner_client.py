"""Treadle's end of a runner."""

import os
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from msgspec import Struct

from treadle.base.access import SandboxUnavailable
from treadle.kernel.errors import ToolError
from treadle.sandbox.runner.family import SIGKILL
from treadle.sandbox.runner.wire import Wire

MAX_IDLE_KEEPERS = 4
START_SECONDS = 30


class RunnerLost(ToolError):
    def __init__(self) -> None:
        super().__init__("The process that runs commands has ended. Try again.")


def runner_command(module: str = "main") -> list[str]:
    code = f"import sys; sys.path.append({os.path.dirname(__file__)!r}); from runner.{module} import main; main()"
    return [os.path.realpath(sys.executable), "-I", "-S", "-X", "utf8", "-c", code]


class WorkerConnection:
    """The wire to one keeper. One worker uses it at a time."""

    def __init__(self, wire: Wire) -> None:
        self.wire = wire
        self.broken = False
        self.pid = int(self.reply()[0][0])
        """As the runner sees it."""

    def ask(self, *fields: object, fds: Sequence[int] = ()) -> tuple[list[str], list[int]]:
        with suppress(ConnectionError):
            self.wire.send(*fields, fds=list(fds))
        return self.reply()

    def reply(self) -> tuple[list[str], list[int]]:
        """Raises the `OSError` that the keeper met."""
        self.broken = True
        try:
            (error, *words), fds = self.wire.receive()
        except ConnectionError:
            raise RunnerLost from None
        self.broken = False
        if error:
            raise OSError(int(error), os.strerror(int(error)), words[0] or None)
        return words, fds


class Launch(Struct, frozen=True):
    """How to start a runner. By default it is not confined."""

    wrapper: Sequence[str] = ()
    """The command that runs it."""
    orders: Sequence[str] = ()
    """How it is to confine itself."""
    stdout: int | None = None


class Runner:
    """Starts a runner, and lends out its keepers."""

    def __init__(self, launch: Launch | None = None) -> None:
        launch = launch or Launch()
        self._lock = threading.Lock()
        self._idle: list[WorkerConnection] = []
        self._lent: set[WorkerConnection] = set()
        self._retired = False
        self.closed = False
        self.at_close = ExitStack()
        self._wire, far = Wire.pair()
        self.questions, asker = Wire.pair()
        """What its broker asks."""
        complaints, complain = os.pipe()
        with open(complaints, "rb") as errors:
            try:
                self._child = start_detached([*launch.wrapper, *runner_command()], far, launch.stdout, complain)
            finally:
                os.close(far)
                os.close(complain)
            try:
                with suppress(ConnectionError):
                    self._wire.send("start", *launch.orders, fds=[asker])
                os.close(asker)
                if not ready([self._wire.socket.fileno()], START_SECONDS):
                    os.killpg(self._child.pid, SIGKILL)
                self.namespaces = self._wire.receive()[1]
            except ConnectionError:
                self.close()
                said = errors.read1().decode(errors="replace").strip() if ready([complaints], 1) else ""
                raise SandboxUnavailable(said or "it did not start") from None

    def borrow(self) -> WorkerConnection:
        with self._lock:
            while self._idle:
                # An idle keeper says nothing, so a wire that can be read has been closed.
                if not ready([(line := self._idle.pop()).wire.socket.fileno()], 0):
                    break
                line.wire.close()
            else:
                line = self._new_line()
            self._lent.add(line)
            return line

    def give_back(self, line: WorkerConnection) -> None:
        with self._lock:
            self._lent.discard(line)
            if line.broken or self.closed or len(self._idle) >= MAX_IDLE_KEEPERS:
                line.wire.close()
            else:
                self._idle.append(line)
        if self._retired:
            self.retire()

    @contextmanager
    def line(self) -> Iterator[WorkerConnection]:
        line = self.borrow()
        try:
            yield line
        finally:
            self.give_back(line)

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
        """The runner stops its processes by itself, so this does not wait."""
        with self._lock:
            if self.closed:
                return
            self.closed = True
            for line in self._lent:
                line.wire.hang_up()
            for wire in (self._wire, *(line.wire for line in self._idle)):
                wire.hang_up()
                wire.close()
            self._idle.clear()
        self.questions.hang_up()
        self.at_close.close()
        reap_later(self._child)

    def _new_line(self) -> WorkerConnection:
        wire, far = Wire.pair()
        try:
            self._wire.send("keeper", fds=[far])
        except OSError:
            wire.close()
            raise RunnerLost from None
        finally:
            os.close(far)
        return WorkerConnection(wire)


def start_detached(argv: Sequence[str], *streams: int | None) -> subprocess.Popen[bytes]:
    """In a session of its own, so that Ctrl-C does not reach it, and with none of Treadle's environment."""
    stdin, stdout, stderr = (subprocess.DEVNULL if fd is None else fd for fd in streams)
    needed = {name: value for name in ("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH") if (value := os.environ.get(name))}
    return subprocess.Popen(argv, stdin=stdin, stdout=stdout, stderr=stderr, env=needed, start_new_session=True)


def reap_later(child: subprocess.Popen[bytes]) -> None:
    with suppress(RuntimeError):  # the interpreter is shutting down
        threading.Thread(target=child.wait, name="reap", daemon=True).start()


def ready(fds: Sequence[int], seconds: float | None = None) -> set[int]:
    """Those of `fds` that can be read or have been closed, once there is one or the time is up."""
    import select

    seconds = None if seconds is None else min(max(seconds, 0), 1e6)
    if sys.platform == "darwin":  # whose `poll` does not support terminals
        import selectors

        with selectors.DefaultSelector() as selector:
            for fd in fds:
                selector.register(fd, selectors.EVENT_READ)
            return {key.fd for key, _ in selector.select(seconds)}
    poll = select.poll()
    for fd in fds:
        poll.register(fd, select.POLLIN)
    return {fd for fd, _ in poll.poll(None if seconds is None else seconds * 1000)}
