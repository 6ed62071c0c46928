"""Answers the system calls that the filter holds up.

A caller can change its memory after the broker has read it. So the broker carries a call out itself, on its own copy
of the arguments, and lets one continue only where the kernel's own rules are enough to make that safe.
"""

import _thread
import errno
import fcntl
import os

from . import seccomp
from .libc import address_of, call, pack

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

    Work = Callable[[], "Outcome"]
    Outcome = int | Work
    """What the call returns, or `CONTINUE`, or the rest of the work if that may block."""
    Handler = Callable[..., Outcome]
    """Takes the `PendingSyscall`, then the system call's arguments."""

CONTINUE = -1
AT_FDCWD = -100
_RECEIVE, _SEND, _ADD_FD, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40182103, 0x40082104
_OWN_NAMES = {"/dev/stdin": "/fd/0", "/dev/stdout": "/fd/1", "/dev/stderr": "/fd/2", "/dev/fd": "/fd"}


def fail(code: int) -> OSError:
    return OSError(code, os.strerror(code))


def as_int(register: int) -> int:
    """The C `int` in a 64-bit register."""
    return ((register & 0xFFFFFFFF) ^ 0x80000000) - 0x80000000


class PendingSyscall:
    """One waiting system call."""

    def __init__(self, listener: int, notice: bytearray) -> None:
        self._listener = listener
        self._id = bytes(notice[:8])
        _, _, self.pid, _, self.number = memoryview(notice)[:20].cast("I")
        self.arguments = memoryview(notice)[32:].cast("Q").tolist()

    def read(self, address: int, size: int) -> bytes:
        memory = os.open(f"/proc/{self.pid}/mem", os.O_RDONLY)
        try:
            return os.pread(memory, size, address)
        except (OSError, OverflowError):
            raise fail(errno.EFAULT) from None
        finally:
            os.close(memory)

    def write(self, address: int, data: bytes) -> None:
        here, there = (pack((start, 8), (len(data), 8)) for start in (address_of(data), address))
        call("process_vm_writev", self.pid, here, 1, there, 1, 0)

    def text(self, address: int) -> str:
        text, ended, _ = self.read(address, 4096).partition(b"\0")
        if not ended:
            raise fail(errno.ENAMETOOLONG)
        return os.fsdecode(text)

    def locate(self, path: str, folder: int = AT_FDCWD) -> str:
        """A name by which the broker reaches what the caller means by `path`."""
        own = f"/proc/{self.pid}"
        if not path:
            raise fail(errno.ENOENT)
        if path[0] != "/":
            return f"{own}/cwd/{path}" if as_int(folder) == AT_FDCWD else f"{self.descriptor(folder)}/{path}"
        if path.startswith(("/dev/", "/proc/")):
            start = "/".join(path.split("/")[:3])
            if start in _OWN_NAMES or start in ("/proc/self", "/proc/thread-self"):
                return own + _OWN_NAMES.get(start, "") + path[len(start) :]
        return path

    def descriptor(self, fd: int) -> str:
        return f"/proc/{self.pid}/cwd" if as_int(fd) == AT_FDCWD else f"/proc/{self.pid}/fd/{as_int(fd)}"

    def fact(self, name: str, file: str = "status") -> str:
        with open(f"/proc/{self.pid}/{file}", "rb", buffering=0) as facts:
            return facts.read(4096).partition(f"\n{name}:".encode())[2].split()[0].decode()

    def give(self, fd: int, flags: int, *, replacing: int | None = None) -> int:
        """Put a copy of `fd` in the caller's table, and return its number there."""
        place = pack((replacing is not None, 4), (fd, 4), (replacing or 0, 4), (flags & os.O_CLOEXEC, 4))
        return int(fcntl.ioctl(self._listener, _ADD_FD, bytearray(self._id + place)))

    def hand_over(self, fd: int, flags: int) -> int:
        try:
            return self.give(fd, flags)
        finally:
            os.close(fd)

    def settle(self, work: "Work") -> None:
        value = error = 0
        try:
            if not isinstance(outcome := work(), int):
                _thread.start_new_thread(self.settle, (outcome,))
                return
            value = outcome
        except OSError as failure:
            error = failure.errno or errno.EACCES
        except Exception:  # arguments that make no sense must not end the broker
            error = errno.EINVAL
        try:
            answer = pack((max(value, 0), 8), (-error, 4), (value == CONTINUE, 4))
            fcntl.ioctl(self._listener, _SEND, self._id + answer)
        except OSError:  # the caller was killed meanwhile
            return


def serve(listener: int, handlers: "Mapping[str, Handler]") -> None:
    by_number = {number: handlers[name] for name, number in seccomp.numbers().items() if name in handlers}
    try:  # noqa: SIM105
        fcntl.ioctl(listener, _SET_FLAGS, 1)  # Since Linux 6.6, both sides can then stay on one core.
    except OSError:
        pass
    while True:
        try:
            fcntl.ioctl(listener, _RECEIVE, notice := bytearray(80))
        except (FileNotFoundError, InterruptedError):
            continue
        trap = PendingSyscall(listener, notice)
        trap.settle(lambda: by_number[trap.number](trap, *trap.arguments))  # noqa: B023
