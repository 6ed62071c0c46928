"""A command worker serves one request at a time: a file operation, or a command with everything that it starts.

Since it runs one command at a time and adopts orphans, its descendants are exactly the processes of that command.
It is used again afterwards, so a command costs one `posix_spawn` and no fork of Python.
"""

import _signal as signal  # type: ignore[import-not-found]
import _socket
import errno
import os
import select
import termios
import time

from . import process_tree
from .wire import Wire

GRACE_SECONDS = 0.4
"""The time between asking processes to end and killing them."""
_POLL_SECONDS = 0.02
_MAX_KILL_SECONDS = 1.6
"""How long a kill may take. A process that even SIGKILL has not ended, such as one under `sudo`, is given up."""


class CommandWorker:
    def __init__(self, wire: Wire) -> None:
        self.wire = wire
        self.command = 0
        self.code: int | None = None
        process_tree.adopt_orphans()
        self.signals = process_tree.watch_children()

    def serve(self) -> None:
        """Answer requests until Treadle hangs up or dies."""
        try:
            self.wire.send("", os.getpid())
            while True:
                (verb, *words), fds = self.wire.receive()
                try:
                    if verb == "spawn":
                        self._run_command(words, *fds)
                    elif verb == "open":  # A named pipe must not hold the worker up.
                        self._hand_over(os.open(words[0], int(words[1]) | os.O_NONBLOCK | os.O_NOCTTY, int(words[2])))
                    elif verb == "socket":
                        self._hand_over(_socket.socket(int(words[0])).detach())
                    elif verb != "stop":
                        self.wire.send("", *_operate(verb, *words))
                except OSError as error:
                    self.wire.send(error.errno or errno.EIO, error.filename or "")
        finally:
            self._stop(grace=GRACE_SECONDS / 2)

    def _hand_over(self, fd: int) -> None:
        self.wire.send("", fds=[fd])
        os.close(fd)

    def _run_command(self, words: list[str], exited: int, gone: int, *streams: int) -> None:
        """Run a command. `exited` gets its exit code and is closed. `gone` is closed once no descendant is left."""
        pending = [gone, exited]
        try:
            self._start(words, streams)
            while self._reap():
                if self.code is not None and exited in pending:
                    _report(pending.pop(), self.code)
                if (told := self.wire.socket.fileno()) in select.select([told, self.signals], [], [])[0]:
                    self.wire.receive()
                    self._stop(GRACE_SECONDS)
                    break
                os.read(self.signals, 4096)
        finally:
            os.close(gone)
            if exited in pending:
                _report(exited, -signal.SIGKILL if self.code is None else self.code)

    def _start(self, words: list[str], streams: tuple[int, ...]) -> None:
        try:
            cwd, count, *rest = words
            argv = rest[: int(count)]
            env = dict(entry.split("=", 1) for entry in rest[int(count) :])
            os.chdir(cwd)
            program = _find(argv[0], env)
            self.code = None
            if streams:
                self.command = os.posix_spawn(
                    program,
                    argv,
                    env,
                    file_actions=[(os.POSIX_SPAWN_DUP2, fd, target) for target, fd in enumerate(streams)],
                    setpgroup=0,  # portable builds of Python lack `setsid`, and the runner has no terminal anyway
                    setsigdef=_RESTORED,
                )
                self.wire.send("")
            else:
                self.command, terminal = _spawn_on_terminal(program, argv, env)
                self._hand_over(terminal)
        finally:
            os.chdir("/")
            for fd in streams:
                os.close(fd)

    def _reap(self) -> bool:
        """Collect the processes that have ended, and say whether any is left."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self.command:
                    self.code = os.waitstatus_to_exitcode(ended[1])
        except ChildProcessError:
            return _ADOPTS_NOTHING and self._group_lives()
        return True

    def _group_lives(self) -> bool:
        try:
            if self.command:
                os.killpg(self.command, 0)
        except OSError:
            self.command = 0
        return bool(self.command)

    def _stop(self, grace: float) -> None:
        """Each signal's time counts from when it was sent, so that a busy machine skips neither."""
        # Only once: what a process starts in order to clean up after itself gets its time too.
        if self._reap():
            self._signal(signal.SIGTERM, signal.SIGCONT)
        deadline = time.monotonic() + grace
        while self._reap() and (left := deadline - time.monotonic()) > 0:
            self._await_child(_POLL_SECONDS if _ADOPTS_NOTHING else left)
        deadline = float("inf")
        while self._reap() and time.monotonic() < deadline:
            self._signal(signal.SIGKILL)
            deadline = min(deadline, time.monotonic() + _MAX_KILL_SECONDS)
            self._await_child(_POLL_SECONDS)

    def _signal(self, *numbers: int) -> None:
        pids = process_tree.descendants() + ([-self.command] if _ADOPTS_NOTHING and self.command else [])
        for number in numbers:
            process_tree.signal_all(pids, number)

    def _await_child(self, seconds: float) -> None:
        if select.select([self.signals], [], [], seconds)[0]:
            os.read(self.signals, 4096)


_ADOPTS_NOTHING = os.uname().sysname != "Linux"
"""True on macOS, which has no subreapers. There the command's process group stands in for its orphans."""
_RESTORED = (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGTERM)


def _report(exited: int, code: int) -> None:
    try:
        os.write(exited, b"%d" % code)
    except BrokenPipeError:
        return
    finally:
        os.close(exited)


def _find(name: str, env: dict[str, str]) -> str:
    if "/" in name:
        return name
    for folder in env.get("PATH", os.defpath).split(":"):
        if os.access(path := os.path.join(folder, name), os.X_OK) and not os.path.isdir(path):
            return path
    raise OSError(errno.ENOENT, "", name)


def _spawn_on_terminal(program: str, argv: list[str], env: dict[str, str]) -> tuple[int, int]:
    terminal, inside = os.openpty()
    termios.tcsetwinsize(inside, (40, 120))
    if not (pid := os.fork()):
        try:
            os.login_tty(inside)
            for number in _RESTORED:
                signal.signal(number, signal.SIG_DFL)
            os.execve(program, argv, env)
        finally:
            os._exit(127)
    os.close(inside)
    return pid, terminal


def _operate(verb: str, path: str, *more: str) -> list[str] | list[int]:
    match verb:
        case "stat" | "lstat":
            found = os.stat(path, follow_symlinks=verb == "stat")
            return [*found[:7], found.st_atime_ns, found.st_mtime_ns, found.st_ctime_ns]
        case "list":
            with os.scandir(path) as entries:
                return [entry.name + "/" if entry.is_dir(follow_symlinks=False) else entry.name for entry in entries]
        case "resolve":
            return [os.path.realpath(path)]
        case "mkdir" | "unlink" | "rmdir" | "replace":
            getattr(os, verb)(path, *more)
    return []
