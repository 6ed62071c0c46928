"""Keeps a command from taking over a process of another, and with it the hosts that the other may reach."""

import errno

from .broker import CONTINUE, PendingSyscall, SyscallHandler, as_int, fail
from .process_tree import lineage
from .seccomp import ALLOW, ASK, FilterAction, among, refuse

_ATTACH, _SEIZE = 16, 0x4206
FILTER_ACTIONS: dict[str, FilterAction] = {
    "ptrace": among(0, (_ATTACH, _SEIZE), ASK, ALLOW),
    "process_vm_writev": ASK,
    "pidfd_getfd": refuse(errno.EPERM),
}


def handlers() -> dict[str, SyscallHandler]:
    return {"ptrace": lambda pending, _, *rest: _own_only(pending, *rest), "process_vm_writev": _own_only}


def same_command(caller: int, target: int) -> bool:
    """Whether both descend from one command worker. The worker itself is left out, since it serves later commands."""
    ours, theirs = lineage(caller), lineage(target)
    return len(theirs) > 2 and ours[-2:] == theirs[-2:]


def _own_only(pending: PendingSyscall, target: int, *_: int) -> int:
    if not same_command(pending.pid, as_int(target)):
        raise fail(errno.EPERM)
    return CONTINUE
