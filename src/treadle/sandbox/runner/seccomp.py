"""The seccomp filter: which system calls are refused outright, and which wait for the broker."""

import errno
import os

from .libc import PR_SET_DUMPABLE, address_of, pack, syscall

# Each name, with its number on x86-64 and on ARM64.
_TABLE = """
    open 2 -  creat 85 -  openat 257 56  openat2 437 437  truncate 76 45  mkdir 83 -  mkdirat 258 34  rmdir 84 -
    unlink 87 -  unlinkat 263 35  rename 82 -  renameat 264 38  renameat2 316 276  link 86 -  linkat 265 37
    symlink 88 -  symlinkat 266 36  chmod 90 -  fchmod 91 52  fchmodat 268 53  fchmodat2 452 452  chown 92 -
    fchown 93 55  lchown 94 -  fchownat 260 54  utime 132 -  utimes 235 -  futimesat 261 -  utimensat 280 88
    setxattr 188 5  lsetxattr 189 6  fsetxattr 190 7  setxattrat 463 463  removexattr 197 14  lremovexattr 198 15
    fremovexattr 199 16  removexattrat 466 466  file_setattr 469 469  socket 41 198  socketpair 53 199
    connect 42 203  listen 50 201  sendto 44 206  sendmsg 46 211  sendmmsg 307 269  kill 62 129  tkill 200 130
    tgkill 234 131  rt_sigqueueinfo 129 138  rt_tgsigqueueinfo 297 240  pidfd_send_signal 424 424  prlimit64 302 261
    ioctl 16 29  prctl 157 167  seccomp 317 277  io_uring_setup 425 425  add_key 248 217  request_key 249 218
    keyctl 250 219  mknod 133 -  mknodat 259 33  mount 165 40  pivot_root 155 41  open_tree 428 428
    open_tree_attr 467 467  move_mount 429 429  fsopen 430 430  ptrace 101 117  process_vm_writev 311 271
    pidfd_getfd 438 438  bind 49 200  fstat 5 80  newfstatat 262 79
"""
_MACHINES = {"x86_64": (1, 0xC000003E), "aarch64": (2, 0xC00000B7)}

ALLOW, ASK = 0x7FFF0000, 0x7FC00000
_LOAD, _RETURN = 0x20, 0x06
_NUMBER, _MACHINE, _ARGUMENTS = 0, 4, 16
"""Where a filter finds these facts about a call."""
_X32_BIT = 0x40000000
_SET_FILTER, _NEW_LISTENER, _WAIT_KILLABLE = 1, 1 << 3, 1 << 5
EQUALS, HAS_BITS, _AT_LEAST = 0x15, 0x45, 0x35
FilterAction = int | tuple[int, int, int, "FilterAction", "FilterAction"]
"""A return value; or an argument's index, a test and its operand, and the actions if it holds and if not."""


def refuse(code: int) -> int:
    return 0x50000 | code


def numbers() -> dict[str, int]:
    if (machine := os.uname().machine) not in _MACHINES:
        raise OSError(f"there is no system call filter for {machine}")
    words = _TABLE.split()
    return {name: int(n) for name, n in zip(words[::3], words[_MACHINES[machine][0] :: 3], strict=True) if n != "-"}


def among(argument: int, values: tuple[int, ...], then: FilterAction, otherwise: FilterAction) -> FilterAction:
    for value in values:
        otherwise = (argument, EQUALS, value, then, otherwise)
    return otherwise


def always_refused() -> dict[str, FilterAction]:
    typing_into_a_terminal = (0x5412, 0x541C)  # TIOCSTI, TIOCLINUX
    return {
        "io_uring_setup": refuse(errno.ENOSYS),  # its operations pass no filter
        **dict.fromkeys(("add_key", "request_key", "keyctl"), refuse(errno.ENOSYS)),
        "ioctl": among(1, typing_into_a_terminal, refuse(errno.EPERM), ALLOW),
        # PR_SET_DUMPABLE is accepted and ignored, since it would hide a caller's arguments from the broker.
        "prctl": (0, EQUALS, PR_SET_DUMPABLE, refuse(0), ALLOW),
    }


def install(actions: dict[str, FilterAction]) -> int:
    """Filter this process and its descendants. Returns the descriptor on which their questions arrive."""
    known = numbers()
    foreign = _step(_RETURN, refuse(errno.ENOSYS))
    # The 32-bit and x32 interfaces number their calls differently, so they are closed.
    program = _step(_LOAD, _MACHINE) + _step(EQUALS, _MACHINES[os.uname().machine][1], 1) + foreign
    program += _step(_LOAD, _NUMBER) + _step(_AT_LEAST, _X32_BIT, 0, 1) + foreign
    for name in actions.keys() & known:
        body = _compile(actions[name])
        program += _step(EQUALS, known[name], 0, len(body) // 8) + body
    program += _step(_RETURN, ALLOW)
    header = pack((len(program) // 8, 8), (address_of(program), 8))
    try:
        return syscall(known["seccomp"], _SET_FILTER, _NEW_LISTENER | _WAIT_KILLABLE, header)
    except OSError:  # before Linux 5.19
        return syscall(known["seccomp"], _SET_FILTER, _NEW_LISTENER, header)


def _compile(action: FilterAction) -> bytes:
    if isinstance(action, int):
        return _step(_RETURN, action)
    argument, test, operand, then, otherwise = action
    holds = _compile(then)
    load = _step(_LOAD, _ARGUMENTS + 8 * argument)
    return load + _step(test, operand, 0, len(holds) // 8) + holds + _compile(otherwise)


def _step(code: int, operand: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return pack((code, 2), (skip_if_true, 1), (skip_if_false, 1), (operand, 4))
