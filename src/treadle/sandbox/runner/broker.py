"""Answers the system calls that the filter holds up.

A caller can change its memory after the broker has read it. So the broker carries a call out itself, on its own copy
of the arguments, and lets one continue only where the kernel's own rules are enough to make that safe.
"""

import _thread
import errno
import fcntl
import os
from _collections_abc import Callable, Mapping
from _struct import Struct

from . import seccomp
from .libc import address_of, call, pack, read_memory

SyscallResult = int | Callable[[], "SyscallResult"] | None
"""What the call returns (None for 0), or `CONTINUE`, or the rest of the work if that may block."""
SyscallHandler = Callable[..., SyscallResult]
"""A function of the `PendingSyscall` and the system call's arguments."""

CONTINUE = -1
AT_FDCWD = -100
_RECEIVE, _SEND, _ADD_FD, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40182103, 0x40082104
_AND_SEND = 2
_NOTICE, _REPLY = Struct("8sI4xI12x6Q"), Struct("8sqiI")
_NO_NOTICE = bytes(_NOTICE.size)
_OWN_NAMES = {"/dev/stdin": "/fd/0", "/dev/stdout": "/fd/1", "/dev/stderr": "/fd/2", "/dev/fd": "/fd"}
_DELETED = " (deleted)"


def fail(code: int) -> OSError:
    return OSError(code, os.strerror(code))


def as_int(register: int) -> int:
    """The C `int` in a 64-bit register."""
    return ((register & 0xFFFFFFFF) ^ 0x80000000) - 0x80000000


class PendingSyscall:
    """One waiting system call."""

    def __init__(self, listener: int, notice: bytes) -> None:
        self._listener = listener
        self._id, self.pid, self.number, *self.arguments = _NOTICE.unpack(notice)

    def read(self, address: int, size: int) -> bytes:
        return read_memory(self.pid, address, size)

    def write(self, address: int, data: bytes) -> None:
        here, there = (pack((start, 8), (len(data), 8)) for start in (address_of(data), address))
        call("process_vm_writev", self.pid, here, 1, there, 1, 0)

    def text(self, address: int) -> str:
        for size in (256, 4096):
            text, ended, _ = read_memory(self.pid, address, size).partition(b"\0")
            if ended:
                return text.decode(errors="surrogateescape")
        raise fail(errno.ENAMETOOLONG)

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

    def path(self, address: int, folder: int) -> str:
        """`locate`, for the path at `address` in the caller's memory."""
        return self.locate(self.text(address), folder)

    def descriptor(self, fd: int) -> str:
        return f"/proc/{self.pid}/cwd" if as_int(fd) == AT_FDCWD else f"/proc/{self.pid}/fd/{as_int(fd)}"

    def proc_field(self, name: str, file: str = "status") -> str:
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

    def answer_with(self, fd: int, flags: int) -> int:
        """`hand_over` as the call's result. From Linux 5.14 that takes the caller one waking, and not two.

        The caller goes on before `fd` is closed here, so a program that is written could not be run at once.
        """
        place = pack((_AND_SEND, 4), (fd, 4), (0, 4), (flags & os.O_CLOEXEC, 4))
        try:
            fcntl.ioctl(self._listener, _ADD_FD, self._id + place)
        except OSError:
            return self.hand_over(fd, flags)
        os.close(fd)
        return 0

    def answer(self, work: Callable[[], SyscallResult]) -> None:
        value = error = 0
        try:
            if callable(outcome := work()):
                _thread.start_new_thread(self.answer, (outcome,))
                return
            value = outcome or 0
        except OSError as failure:
            error = failure.errno or errno.EACCES
        except Exception:  # arguments that make no sense must not end the broker
            error = errno.EINVAL
        try:
            fcntl.ioctl(self._listener, _SEND, _REPLY.pack(self._id, max(value, 0), -error, value == CONTINUE))
        except OSError:  # the caller was killed meanwhile
            return


def serve(listener: int, handlers: Mapping[str, SyscallHandler]) -> None:
    by_number = {number: handlers[name] for name, number in seccomp.numbers().items() if name in handlers}
    try:  # noqa: SIM105
        fcntl.ioctl(listener, _SET_FLAGS, 1)  # Since Linux 6.6, both sides can then stay on one core.
    except OSError:
        pass
    while True:
        try:
            notice = fcntl.ioctl(listener, _RECEIVE, _NO_NOTICE)
        except (FileNotFoundError, InterruptedError):
            continue
        pending = PendingSyscall(listener, notice)
        pending.answer(lambda: by_number[pending.number](pending, *pending.arguments))  # noqa: B023


class PathHandle:
    """An open file or folder, so that what was judged is what is acted on, whatever links are swapped meanwhile."""

    def __init__(self, path: str, follow: bool = True) -> None:
        self.fd = os.open(path, os.O_PATH | (0 if follow else os.O_NOFOLLOW))
        self.proc_path = f"/proc/self/fd/{self.fd}"
        self.real = os.readlink(self.proc_path)
        if self.real.endswith(_DELETED) and not os.fstat(self.fd).st_nlink:
            self.real = self.real.removesuffix(_DELETED)

    @classmethod
    def entry(cls, path: str) -> "PathHandle":
        """A name in a folder. It need not exist, and is not followed."""
        folder, _, name = path.rstrip("/").rpartition("/")
        entry = cls(f"{folder}/")
        entry.proc_path, entry.real = f"{entry.proc_path}/{name}", os.path.normpath(os.path.join(entry.real, name))
        return entry

    @property
    def unnamed(self) -> bool:
        """Whether it is a pipe, a socket or a file in memory."""
        return not self.real.startswith("/") or self.real.startswith("/memfd:")

    @property
    def mount(self) -> bytes:
        with open(f"/proc/self/fdinfo/{self.fd}", "rb") as facts:
            return facts.read().partition(b"mnt_id:")[2].split()[0]

    def __del__(self) -> None:
        if hasattr(self, "fd"):
            os.close(self.fd)
