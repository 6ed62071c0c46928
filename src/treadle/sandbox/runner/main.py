"""The runner's entry point. A runner is three kinds of process.

The supervisor is the ancestor of all the others. It runs the broker, and kills whatever is left when its child ends.
That child, the fork server, confines itself and forks a command worker whenever Treadle asks for one. Command workers
run commands and file operations.

All of them end when their wire to Treadle closes, which even `kill -9` brings about.
"""

import _signal as signal  # type: ignore[import-not-found]
import _thread
import os
import select
import sys
import time
from _collections_abc import Callable

from . import process_tree
from .libc import PR_SET_NAME, prctl
from .wire import Wire
from .worker import GRACE_SECONDS, CommandWorker


def main() -> None:
    wire = Wire(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDWR), 0)
    os.closerange(wire.socket.fileno() + 1, 4096)
    os.closerange(3, wire.socket.fileno())  # Treadle may have inherited files that commands must not have.
    os.chdir("/")
    if sys.platform == "linux":
        prctl(PR_SET_NAME, b"treadle-runner")  # so that `pkill python` spares it
    process_tree.adopt_orphans()
    _finally_exit(lambda: _supervise(wire))


def _supervise(wire: Wire) -> None:
    (_, *jail_arguments), fds = wire.receive()
    (questions, claims), jail = map(Wire, fds), None
    if jail_arguments:
        from .jail import Jail

        jail = Jail(questions, claims, *jail_arguments)
    if not (fork_server := os.fork()):
        questions.close()
        claims.close()
        _finally_exit(lambda: _serve_forks(wire, jail.enter() if jail else []))
    wire.close()
    if jail:
        jail.start_broker()
    os.dup2(0, 2)
    _thread.start_new_thread(_enforce_hang_up, (questions, fork_server))
    while os.wait()[0] != fork_server:
        pass
    while True:
        process_tree.signal_all(process_tree.descendants(), signal.SIGKILL)
        os.wait()


def _enforce_hang_up(questions: Wire, fork_server: int) -> None:
    """Kill the fork server once Treadle is gone, which it cannot notice if a command has stopped it."""
    try:
        questions.socket.recv(1)
    finally:
        time.sleep(GRACE_SECONDS)
        process_tree.signal_all([fork_server], signal.SIGKILL)


def _serve_forks(wire: Wire, namespaces: list[int]) -> None:
    wire.send("", fds=namespaces)
    for fd in namespaces:
        os.close(fd)
    os.dup2(0, 2)

    changes = process_tree.watch_children()
    try:
        while True:
            if changes in select.select([wire.socket.fileno(), changes], [], [])[0]:
                os.read(changes, 4096)
                _check_workers()
                continue
            _, (fd,) = wire.receive()
            if not os.fork():
                wire.close()
                _finally_exit(CommandWorker(Wire(fd)).serve)
            os.close(fd)
    finally:
        wire.close()  # so that nobody waits for a worker that will not come
        while True:
            os.wait()


def _check_workers() -> None:
    """Resume a worker that its command has stopped, and kill the orphans of one that its command has killed."""
    try:
        while (change := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
            if os.WIFSTOPPED(change[1]):
                os.kill(change[0], signal.SIGCONT)
            elif change[1]:
                process_tree.signal_all(process_tree.descendants(of=os.getppid(), spare=os.getpid()), signal.SIGKILL)
    except ChildProcessError:
        return


def _finally_exit(work: Callable[[], None]) -> None:
    try:
        work()
    except (ConnectionError, ChildProcessError):
        os._exit(0)
    except BaseException as error:
        os.write(2, f"{error}\n".encode())
    os._exit(1)
