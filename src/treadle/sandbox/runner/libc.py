"""The system calls that Python does not wrap."""

import ctypes
import os

PR_SET_DUMPABLE, PR_SET_NAME, PR_SET_CHILD_SUBREAPER, PR_SET_NO_NEW_PRIVS = 4, 15, 36, 38

_libc = ctypes.CDLL(None, use_errno=True)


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
