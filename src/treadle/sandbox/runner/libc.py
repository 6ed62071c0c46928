"""The system calls that Python does not wrap."""

import ctypes
import errno
import os
from _struct import Struct

PR_SET_DUMPABLE, PR_SET_NAME, PR_SET_CHILD_SUBREAPER, PR_SET_NO_NEW_PRIVS = 4, 15, 36, 38

_libc = ctypes.CDLL(None, use_errno=True)
_SPAN, _ONE = Struct("QQ"), ctypes.c_ulong(1)


def call(function: str, *arguments: object) -> int:
    widened = (ctypes.c_long(value) if isinstance(value, int) else value for value in arguments)
    result: int = getattr(_libc, function)(*widened)
    if result < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return result


def prctl(option: int, value: int | bytes) -> None:
    call("prctl", option, value, 0, 0, 0)


def children_on_macos(pid: int) -> list[int]:
    pids = (ctypes.c_int * 4096)()
    _libc.proc_listchildpids(pid, pids, ctypes.sizeof(pids))
    return [child for child in pids if child]


def syscall(number: int, *arguments: object) -> int:
    return call("syscall", number, *arguments)


def exists(path: str) -> bool:
    """`os.path.lexists`, without the cost of a failed `stat`."""
    return os.access(path, os.F_OK, effective_ids=True, follow_symlinks=False)


def pack(*fields: tuple[int, int]) -> bytes:
    """A C structure, from each field's value and size."""
    return b"".join(value.to_bytes(size, "little", signed=value < 0) for value, size in fields)


def address_of(data: bytes) -> int:
    """The address of `data`, which is valid for as long as the caller keeps it."""
    return ctypes.cast(ctypes.c_char_p(data), ctypes.c_void_p).value or 0


def read_memory(pid: int, address: int, size: int) -> bytes:
    """Up to `size` bytes of another process's memory. The broker does this for almost every call, so it is lean."""
    buffer = (ctypes.c_char * size)()
    here, there = _SPAN.pack(ctypes.addressof(buffer), size), _SPAN.pack(address, size)
    if (read := _libc.process_vm_readv(pid, here, _ONE, there, _ONE, None)) < 0:
        raise OSError(errno.EFAULT, os.strerror(errno.EFAULT))
    return buffer.raw[:read]


def raw_status(number: int, fd: int) -> bytes:
    """The `struct stat` that system call `number` gives for `fd`, less the padding, which differs by machine."""
    syscall(number, fd, status := ctypes.create_string_buffer(144))
    return status.raw[:120]


def keep_only_capabilities(mask: int) -> None:
    """Drop all other capabilities for good. Even as root, no program that is run afterwards can gain any."""
    prctl(PR_SET_NO_NEW_PRIVS, 1)
    header, held = pack((0x20080522, 4), (0, 4)), ctypes.create_string_buffer(24)
    call("capget", header, held)
    mask &= int.from_bytes(held.raw[:4], "little")
    call("capset", header, pack((mask, 4), (mask, 4), (0, 16)))
