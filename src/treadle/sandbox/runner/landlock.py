"""Landlock's part: the limits that the kernel holds by itself, whatever the broker is tricked into."""

import errno
import os

from .broker import CONTINUE, PendingSyscall, SyscallHandler, as_int, fail
from .libc import pack, syscall
from .paths import PLAIN_DEVICES
from .process_tree import GROUP, descendants, lineage, stat_field
from .rules import HIDE, SHARED, WRITE, Rules, ancestors
from .seccomp import ALLOW, ASK, EQUALS, FilterAction, always_refused, refuse

_WRITE_FILE, _READ_FILE, _MAKE_DEVICES, _MAKE_SOCKET = 1 << 1, 1 << 2, 1 << 6 | 1 << 11, 1 << 9
_REMOVE_AND_MAKE = 0x1FF0
"""Bits 4 to 12: to remove a file or folder, and to make each kind of entry."""
_LIST_FOLDER, _REFER, _TRUNCATE = 1 << 3, 1 << 13, 1 << 14
_FOR_FILES = _WRITE_FILE | _READ_FILE | _TRUNCATE
_SCOPE_SIGNALS = 2
_SIGNALS_ABI = 6
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1
_DEVICES = (*PLAIN_DEVICES, "/dev/ptmx", "/dev/pts")
_OPEN_PEER = 0x5441  # TIOCGPTPEER


def abi() -> int:
    try:
        return syscall(_CREATE_RULESET, None, 0, _ASK_VERSION)
    except OSError:
        raise OSError("this kernel has no Landlock, which needs Linux 5.13 or later") from None


def _readable(rules: Rules) -> set[str]:
    """The largest trees that hold nothing hidden. A writable tree is whole, since running a new program reads it."""
    hidden = [path for path in rules.having(HIDE) if os.path.lexists(path)]
    mixed = {"/", *(folder for path in hidden for folder in ancestors(path) if rules.mode(folder) != HIDE)}
    beside = {os.path.join(folder, name) for folder in mixed for name in _names(folder)}
    named = {path for path, mode in rules.modes.items() if mode != HIDE}
    trees = {path for path in (beside | named) - mixed - {"/dev", *hidden} if not os.path.islink(path)}
    return trees | set(rules.having(WRITE))


def confine_broker(rules: Rules, version: int) -> None:
    """Let the broker write below the writable roots only. ABI 1 would forbid it any move between folders."""
    if version > 1:
        roots = [*rules.having(WRITE, SHARED), f"{rules.scratch}/claims", *_DEVICES]
        _restrict(version, _changes(version), dict.fromkeys(roots, _changes(version) & ~_MAKE_DEVICES))


def confine_commands(rules: Rules, version: int) -> None:
    """Let commands read what is open, and change nothing. Terminals are the broker's to open: most are the user's."""
    rights = dict.fromkeys([*_readable(rules), *PLAIN_DEVICES, "/dev/tty"], _READ_FILE | _LIST_FOLDER)
    for root in rules.having(WRITE):
        rights[root] |= _MAKE_SOCKET
    _restrict(version, _changes(version) | _READ_FILE | _LIST_FOLDER, rights)


def filter_actions(version: int) -> dict[str, FilterAction]:
    """The filter that keeps the user's processes out of reach, since there is no process namespace."""
    limits: dict[str, FilterAction] = {
        "prlimit64": (0, EQUALS, 0, ALLOW, ASK),
        "ioctl": (1, EQUALS, _OPEN_PEER, refuse(errno.ENOSYS), always_refused()["ioctl"]),  # it is then opened by name
    }
    if version >= _SIGNALS_ABI:
        return limits
    return {**dict.fromkeys(handlers(), ASK), "pidfd_send_signal": refuse(errno.ENOSYS), **limits}


def handlers() -> dict[str, SyscallHandler]:
    return dict.fromkeys(("kill", "tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo", "prlimit64"), _own_only)


def _own_only(pending: PendingSyscall, target: int, *_: int) -> int:
    if (pid := as_int(target)) > 0:
        os.getpgid(pid)  # to report that there is no such process
        own = bool(lineage(pid))
    else:
        own = pid == 0 or -pid in (stat_field(member, GROUP) for member in descendants())
        if not own and pid != -1:
            os.killpg(-pid, 0)
    if not own:
        raise fail(errno.EPERM)
    return CONTINUE


def _changes(version: int) -> int:
    return _WRITE_FILE | _REMOVE_AND_MAKE | (_REFER if version > 1 else 0) | (_TRUNCATE if version > 2 else 0)


def _restrict(version: int, handled: int, rights: dict[str, int]) -> None:
    """Forbid `handled`, except as `rights` allows. An older kernel accepts newer fields that are zero."""
    wanted = pack((handled, 8), (0, 8), (_SCOPE_SIGNALS if version >= _SIGNALS_ABI else 0, 8))
    ruleset = syscall(_CREATE_RULESET, wanted, len(wanted), 0)
    for path, allowed in rights.items():
        try:
            fd = os.open(path, os.O_PATH)
        except OSError:
            continue
        allowed &= handled if os.path.isdir(path) else _FOR_FILES
        syscall(_ADD_RULE, ruleset, _PATH_BENEATH, pack((allowed, 8), (fd, 4)), 0)
        os.close(fd)
    syscall(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _names(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []
