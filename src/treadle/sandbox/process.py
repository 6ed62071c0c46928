"""A running command with everything that it has started, and the environment that it may inherit."""

import os
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from fnmatch import fnmatchcase
from functools import cache, lru_cache
from typing import Self

from msgspec import Struct

from treadle.base.access import NOTHING, Blocked
from treadle.base.config.settings import Settings
from treadle.base.secrets import is_secret_variable, key_variables
from treadle.kernel.cancel import CancelToken
from treadle.sandbox.runner_client import Runner, RunnerLost, StrPath, alarm_of, in_background, ready

_is_secret = lru_cache(maxsize=1024)(is_secret_variable)

CommandLine = str | Sequence[str]
"""A line for the shell, or a program and its arguments."""
Env = Mapping[str, str]
MAX_PIPE_BYTES = 1 << 20
MAX_STOP_SECONDS = 3
"""How long a command worker may take to stop a command. A slower one was tampered with, so its runner is closed."""


def scrubbed(settings: Settings, *, confined: bool) -> dict[str, str]:
    """Treadle's own environment, without keys and whatever else looks secret, except for `pass_env`."""
    keys, given = key_variables(settings), os.environ | settings.env
    patterns = settings.pass_env if confined else (*settings.pass_env, "SSH_AUTH_SOCK")
    passed = {name for pattern in patterns for name in given if fnmatchcase(name, pattern)}
    kept = {name: it for name, it in given.items() if name in passed or not (name in keys or _is_secret(name, it))}
    # Git refuses to run if one of its numbered settings is missing, so an idle one takes a secret one's place.
    for key in [name for name in os.environ if name.startswith("GIT_CONFIG_KEY_")]:
        value = key.replace("KEY", "VALUE")
        header = kept.get(key, "").lower().endswith("extraheader") and value not in passed
        if header or key not in kept or value not in kept:
            kept |= {key: "treadle.withheld", value: ""}
    return kept


class Finished(Struct, frozen=True):
    """The result of a command that was run to its end."""

    code: int | None
    """The exit code: negative for a signal, and None if the time ran out."""
    output: bytes
    """What it printed, or the start and end of that if it passed the limit."""
    errors: bytes = b""
    """The end of standard error, if that was kept apart."""

    @property
    def text(self) -> str:
        return self.output.decode(errors="replace")


class Process(AbstractContextManager["Process"]):
    """A command and its descendants. It is thread-safe. Its owner must `close` it, once nobody else is reading."""

    def __init__(self, runner: Runner, clock: Callable[[], float] = time.monotonic) -> None:
        self.stdout = -1
        """A descriptor for its output, standard error included unless that is kept apart. The process owns it."""
        self.stderr: int | None = None
        self.stdin: int | None = None
        self._exited = self._gone = -1
        """Descriptors that are readable from the moment the command itself, and its last descendant, has ended."""
        self.command: CommandLine = ""
        self.cwd = ""
        self.access = NOTHING
        self.began = 0.0
        self.removed: Collection[str] = ()
        """The variables of Treadle's that it did not get."""
        self.blocked: list[Blocked] = []
        """What the sandbox is known to have refused it."""
        self.ports: dict[int, int] = {}
        """Its listening ports that are open on the user's loopback."""
        self.at_close = ExitStack()
        self.runner, self._worker, self._clock = runner, runner.borrow(), clock
        self.worker_pid = self._worker.pid
        self._code: int | None = None
        self._tty = self._closed = False
        self._lock = threading.Lock()
        self._closing = threading.RLock()

    def start(
        self, command: CommandLine, cwd: str, env: Env, *, tty: bool = False, stdin: bool = False, stderr: bool = False
    ) -> Self:
        """Start `command`, or raise the `OSError` that prevented that. `stdin` and `stderr` each ask for a pipe."""
        argv = [shell(), "-c", command] if isinstance(command, str) else list(command)
        entries = [f"{name}={value}" for name, value in env.items()]
        self.command, self.cwd, self._tty = command, cwd, tty
        self._exited, exited = os.pipe()
        self._gone, gone = os.pipe()
        theirs = [exited, gone]
        try:
            if not tty:
                source, self.stdin = os.pipe() if stdin else (os.open(os.devnull, os.O_RDONLY), None)
                self.stdout, sink = os.pipe()
                self.stderr, error_sink = os.pipe() if stderr else (None, os.dup(sink))
                theirs += [source, sink, error_sink]
            _, handed = self._worker.ask("spawn", cwd, len(argv), *argv, *entries, fds=theirs)
        except BaseException:
            self._release()
            raise
        finally:
            for fd in theirs:
                os.close(fd)
        if tty:
            self.stdout, self.stdin = handed[0], os.dup(handed[0])
        return self

    @property
    def code(self) -> int | None:
        """The command's exit code, negative for a signal, or None while it runs."""
        with self._lock:
            if self._code is None and ready([self._exited], 0):
                self._code = int(os.read(self._exited, 16) or -9)
            return self._code

    @property
    def alive(self) -> bool:
        """Whether the command, or anything that it left behind, is still running."""
        with self._lock:
            return not self._closed and not ready([self._gone], 0)

    def wait(self, cancel: CancelToken | None = None, timeout: float | None = None) -> int | None:
        """The exit code, or None if the time ran out. Neither that nor a cancel stops the command."""
        if self.code is None:
            with alarm_of(cancel) as alarm:
                ready([self._exited, alarm], timeout)
        return self.code

    def output(self, cancel: CancelToken | None = None, timeout: float | None = None) -> Iterator[bytes]:
        """Output as it comes, until the command itself has ended or `timeout` has passed on its clock.

        It does not wait for what the command left running. Neither a timeout nor a cancel stops the command.
        """
        return (data for _, data in self._streams([self.stdout], cancel, timeout))

    def write(self, data: bytes, cancel: CancelToken | None = None, timeout: float | None = None) -> None:
        """Send it input. Raises `BrokenPipeError` if it takes none, and `TimeoutError` if it stalls that long."""
        if (fd := self.stdin) is None or not self.alive:  # Its owner may be closing the descriptor.
            raise BrokenPipeError
        os.set_blocking(fd, False)
        left = memoryview(data)
        with alarm_of(cancel) as alarm:
            while left and not (cancel and cancel.cancelled):
                if not ready([alarm], timeout, writing=fd):
                    raise TimeoutError
                with suppress(BlockingIOError):
                    left = left[os.write(fd, left) :]

    def close_input(self) -> None:
        if self._tty:
            self.write(b"\x04")
        elif (fd := self.stdin) is not None:
            self.stdin = None
            os.close(fd)

    def stop(self) -> None:
        """End it and all its descendants, politely and then by force. Returns when they are gone."""
        with self._closing:
            if self.alive:
                with suppress(OSError):
                    self._worker.wire.send("stop")
                if not ready([self._gone], MAX_STOP_SECONDS):
                    self.runner.close()
            self.wait()

    def abandon(self) -> None:
        """Have it stopped, without waiting. Its owner still closes it."""
        with self._lock:
            if not self._closed:
                self._worker.broken = True
                self._worker.wire.hang_up()

    def close(self) -> None:
        """Stop whatever is left, and free its descriptors."""
        with self._closing:
            if not self._closed:
                self.stop()
                self._release()

    def leftovers(self) -> Iterator[bytes]:
        """What the command's descendants print after it has ended, until they are all gone."""
        while self._gone not in ready([self.stdout, self._gone]) and (data := _read(self.stdout)):
            yield data
        ready([self._gone])

    def finish(
        self, cancel: CancelToken | None = None, timeout: float | None = None, *, input: bytes = b"", limit: int = 2**20
    ) -> Finished:
        """Give it `input`, collect at most `limit` bytes of output, and close it."""
        head, tail, errors = bytearray(), bytearray(), b""
        feeder = in_background(self._feed, input)
        streams = [fd for fd in (self.stdout, self.stderr) if fd is not None]
        try:
            for fd, data in self._streams(streams, cancel, timeout):
                if fd == self.stderr:
                    errors = (errors + data)[-limit:]
                    continue
                room = limit // 2 - len(head)
                head += data[:room]
                tail += data[room:]
                del tail[: -(limit - limit // 2)]
            return Finished(self.code, bytes(head + tail), errors)
        finally:
            self.stop()
            feeder.join()
            self.close()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _feed(self, data: bytes) -> None:
        with suppress(OSError):
            self.write(data)
            self.close_input()

    def _streams(
        self, fds: list[int], cancel: CancelToken | None, timeout: float | None
    ) -> Iterator[tuple[int, bytes]]:
        deadline = None if timeout is None else self._clock() + timeout
        with alarm_of(cancel) as alarm:
            while True:
                left = None if deadline is None else deadline - self._clock()
                found = ready([*fds, self._exited, alarm], left)
                if alarm in found or self._exited in found:
                    break
                for fd in found:
                    if data := _read(fd):
                        yield fd, data
                    elif data is not None:
                        fds.remove(fd)
                if left is not None and left <= 0:
                    return
        for fd in fds:
            # What was left running may write for ever, so take no more than a pipe can have held.
            taken = 0
            while taken < MAX_PIPE_BYTES and ready([fd], 0) and (data := _read(fd)):
                taken += len(data)
                yield fd, data

    def _release(self) -> None:
        with self._lock:
            self._closed = True
        self.at_close.close()
        for fd in (self.stdout, self.stderr, self.stdin, self._exited, self._gone):
            if fd is not None and fd >= 0:
                os.close(fd)
        self.stdin = None
        self.runner.give_back(self._worker)


def _read(fd: int) -> bytes | None:
    try:
        return os.read(fd, 1 << 16)
    except BlockingIOError:
        return None
    except OSError:  # how a terminal says that its last user has gone
        return b""


@cache
def shell() -> str:
    """The shell for command lines. That of macOS is bash 3.2, so a package manager's comes first there."""
    newer = ("/opt/homebrew/bin/bash", "/usr/local/bin/bash", "/opt/local/bin/bash") if sys.platform == "darwin" else ()
    return next(filter(os.path.exists, (*newer, "/bin/bash")), "/bin/sh")


class Unconfined:
    """Starts programs in `cwd`, with no sandbox. They end when it closes or Treadle ends, even by `kill -9`."""

    def __init__(self, cwd: StrPath) -> None:
        self._cwd = cwd
        self._runner: Runner | None = None
        self._closed = False
        self._lock = threading.Lock()

    def runner(self) -> Runner:
        with self._lock:
            if self._closed:
                raise RunnerLost
            if not (self._runner and self._runner.alive):
                self._runner = Runner()
            return self._runner

    def spawn(self, command: CommandLine, *, cwd: StrPath = "", env: Env = os.environ, **streams: bool) -> Process:
        """Start a program, or raise `OSError`. `env` is its whole environment."""
        return Process(self.runner()).start(command, os.path.join(self._cwd, cwd), env, **streams)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._runner:
                self._runner.close()
