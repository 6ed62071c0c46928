"""Answers the system calls that the filter holds up.

A caller can change its memory after the broker has read it. So the broker carries a call out itself, on its own copy
of the arguments, and lets one continue only where the kernel's own rules are enough to make that safe.
"""

import _thread
import errno
import fcntl
import os
from _collections_abc import Callable, Collection, Mapping
from _struct import Struct

from . import seccomp
from .libc import address_of, call, pack, read_memory

SyscallResult = int | Callable[[], "SyscallResult"] | None
"""What the call returns (None for 0), or `CONTINUE`, or the rest of the work if that may block."""
SyscallHandler = Callable[..., SyscallResult]
"""A function of the `PendingSyscall` and the system call's arguments."""

CONTINUE, _ANSWERED = -1, -2
CWD, NO_FOLLOW, REMOVE_FOLDER = -100, 0x100, 0x200
"""The kernel's `AT_FDCWD`, `AT_SYMLINK_NOFOLLOW` and `AT_REMOVEDIR`."""
CHANGES = os.O_ACCMODE | os.O_CREAT | os.O_TRUNC
"""The flags with which `open` may change a file."""
MAX_LINKS = 40
_OLDER_FORMS: dict[str, tuple[str, Callable[..., tuple[int, ...]]]] = {
    "open": ("openat", lambda path, flags, mode, *_: (CWD, path, flags, mode)),
    "creat": ("openat", lambda path, mode, *_: (CWD, path, os.O_CREAT | os.O_WRONLY | os.O_TRUNC, mode)),
    "fstat": ("newfstatat", lambda fd, status, *_: (fd, 0, status, 0)),
    "mkdir": ("mkdirat", lambda path, mode, *_: (CWD, path, mode)),
    "mknod": ("mknodat", lambda path, mode, *_: (CWD, path, mode)),
    "unlink": ("unlinkat", lambda path, *_: (CWD, path, 0)),
    "rmdir": ("unlinkat", lambda path, *_: (CWD, path, REMOVE_FOLDER)),
    "renameat": ("renameat2", lambda at, old, to, new, *_: (at, old, to, new, 0)),
    "rename": ("renameat2", lambda old, new, *_: (CWD, old, CWD, new, 0)),
    "link": ("linkat", lambda old, new, *_: (CWD, old, CWD, new, 0)),
    "symlink": ("symlinkat", lambda target, path, *_: (target, CWD, path)),
    "fchmodat": ("fchmodat2", lambda at, path, mode, *_: (at, path, mode, 0)),
    "fchmod": ("fchmodat2", lambda fd, mode, *_: (fd, 0, mode, 0)),
    "chmod": ("fchmodat2", lambda path, mode, *_: (CWD, path, mode, 0)),
    "fchown": ("fchownat", lambda fd, user, group, *_: (fd, 0, user, group, 0)),
    "chown": ("fchownat", lambda path, user, group, *_: (CWD, path, user, group, 0)),
    "lchown": ("fchownat", lambda path, user, group, *_: (CWD, path, user, group, NO_FOLLOW)),
}
"""Each older system call in terms of its newest form, which is the only one that has a handler."""
_RECEIVE, _SEND, _ADD_FD, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40182103, 0x40082104
_AND_SEND = 2
_NOTICE, _REPLY, _PLACE = Struct("8sI4xI12x6Q"), Struct("8sqiI"), Struct("8sIIiI")
_NO_NOTICE = bytes(_NOTICE.size)
_OWN_NAMES = {"/dev/stdin": "/fd/0", "/dev/stdout": "/fd/1", "/dev/stderr": "/fd/2", "/dev/fd": "/fd"}
_DELETED = " (deleted)"


def fail(code: int) -> OSError:
    return OSError(code, os.strerror(code))


def asking(names: Collection[str]) -> dict[str, seccomp.FilterAction]:
    """The filter that holds up these calls, in all their forms."""
    return dict.fromkeys([*names, *(old for old, (new, _) in _OLDER_FORMS.items() if new in names)], seccomp.ASK)


def asking_opens(flags: int) -> dict[str, seccomp.FilterAction]:
    """The filter that holds up only an `open` with one of these flags. A caller cannot swap them, in a register."""
    test = seccomp.HAS_BITS, flags, seccomp.ASK, seccomp.ALLOW
    return {"open": (1, *test), "openat": (2, *test)}


def as_int(register: int) -> int:
    """The C `int` in a 64-bit register."""
    return ((register & 0xFFFFFFFF) ^ 0x80000000) - 0x80000000


class PendingSyscall:
    """One waiting system call."""

    def __init__(self, listener: int, notice: bytes) -> None:
        self._listener, self._texts = listener, dict[int, str]()
        self._id, self.pid, self.number, *self.arguments = _NOTICE.unpack(notice)

    def read(self, address: int, size: int) -> bytes:
        return read_memory(self.pid, address, size)

    def write(self, address: int, data: bytes) -> None:
        here, there = (pack((start, 8), (len(data), 8)) for start in (address_of(data), address))
        call("process_vm_writev", self.pid, here, 1, there, 1, 0)

    def text(self, address: int) -> str:
        """The string at `address`. It is read once, so that the observer and the handler judge the same."""
        if address in self._texts:
            return self._texts[address]
        for size in (256, 4096):
            text, ended, _ = read_memory(self.pid, address, size).partition(b"\0")
            if ended:
                return self._texts.setdefault(address, text.decode("utf-8", "surrogateescape"))
        raise fail(errno.ENAMETOOLONG)

    def locate(self, path: str, folder: int = CWD) -> str:
        """A name by which the broker reaches what the caller means by `path`."""
        if not path:
            raise fail(errno.ENOENT)
        if path[0] != "/":
            return f"{self.descriptor(folder)}/{path}"
        if path.startswith(("/dev/", "/proc/")):
            start = "/".join(path.split("/")[:3])
            if start in _OWN_NAMES or start in ("/proc/self", "/proc/thread-self"):
                return f"/proc/{self.pid}{_OWN_NAMES.get(start, '')}{path[len(start) :]}"
        return path

    def path(self, address: int, folder: int) -> str:
        """`locate`, for the path at `address` in the caller's memory."""
        return self.locate(self.text(address), folder)

    def descriptor(self, fd: int) -> str:
        return f"/proc/{self.pid}/cwd" if (fd := as_int(fd)) == CWD else f"/proc/{self.pid}/fd/{fd}"

    def runs(self, *programs: str) -> bool:
        return os.path.basename(os.readlink(f"/proc/{self.pid}/exe")) in programs

    def proc_field(self, name: str, file: str = "status") -> str:
        return _proc_field(f"/proc/{self.pid}/{file}", name)

    def give(self, fd: int, flags: int, *, replacing: int | None = None) -> int:
        """Put a copy of `fd` in the caller's table, and return its number there."""
        place = _PLACE.pack(self._id, replacing is not None, fd, replacing or 0, flags & os.O_CLOEXEC)
        return int(fcntl.ioctl(self._listener, _ADD_FD, bytearray(place)))

    def hand_over(self, fd: int, flags: int) -> int:
        try:
            return self.give(fd, flags)
        finally:
            os.close(fd)

    def answer_with(self, fd: int, flags: int) -> int:
        """`hand_over` as the call's result. From Linux 5.14 that takes the caller one waking, and not two.

        The caller goes on before `fd` is closed here, so a program that is written could not be run at once.
        """
        try:
            fcntl.ioctl(self._listener, _ADD_FD, _PLACE.pack(self._id, _AND_SEND, fd, 0, flags & os.O_CLOEXEC))
        except OSError:
            return self.hand_over(fd, flags)
        os.close(fd)
        return _ANSWERED

    def answer(self, work: SyscallHandler, *arguments: object) -> None:
        value = error = 0
        try:
            if callable(outcome := work(*arguments)):
                _thread.start_new_thread(self.answer, (outcome,))
                return
            if outcome == _ANSWERED:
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
    names = {number: name for name, number in seccomp.numbers().items()}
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
        name, arguments = names[pending.number], tuple(pending.arguments)
        if name in _OLDER_FORMS:
            name, convert = _OLDER_FORMS[name]
            arguments = convert(*arguments)
        pending.answer(handlers[name], pending, *arguments)


def _proc_field(file: str, name: str) -> str:
    facts = os.open(file, os.O_RDONLY)
    try:
        return os.read(facts, 4096).partition(f"\n{name}:".encode())[2].split(None, 1)[0].decode()
    finally:
        os.close(facts)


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
        entry.proc_path, entry.real = f"{entry.proc_path}/{name}", os.path.normpath(f"{entry.real.rstrip('/')}/{name}")
        return entry

    @property
    def unnamed(self) -> bool:
        """Whether it is a pipe, a socket or a file in memory."""
        return not self.real.startswith("/") or self.real.startswith("/memfd:")

    @property
    def mount(self) -> str:
        return _proc_field(f"/proc/self/fdinfo/{self.fd}", "mnt_id")

    def __del__(self) -> None:
        if hasattr(self, "fd"):
            os.close(self.fd)
