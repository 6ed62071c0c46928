"""The broker's file operations, for the Landlock backend and for what bubblewrap cannot mount.

Landlock cannot protect a path below one that it allows, and does not cover modes, owners or times. So commands get
no right to write at all, and the broker makes each change that the rules allow. Where only it can hide a file, it opens
every file for them too: a call that it let continue could name another path by the time the kernel read it.
"""

import errno
import fcntl
import os
import stat
import sys

from . import broker, process_tree
from .broker import CHANGES, CONTINUE, CWD, NO_FOLLOW, PathHandle, PendingSyscall, SyscallHandler, SyscallResult, fail
from .libc import call, exists, pack, raw_status
from .rules import HIDE, LOGIN_FILES, SHARED, STAND_IN, WRITE, Rules, within
from .seccomp import ALLOW, ASK, EQUALS, FilterAction, numbers, refuse

_FOLLOW, _EMPTY_PATH = 0x400, 0x1000
PLAIN_DEVICES = tuple(f"/dev/{name}" for name in ("null", "zero", "full", "random", "urandom"))
_MASTERS = ("/dev/ptmx", "/dev/pts/ptmx")
_NUMBER_OF_TERMINAL = 0x80045430  # TIOCGPTN
_COPIERS, _COPIED_FD = ("cp", "install", "coreutils"), 253
"""These skip a file whose inode differs once it is open. They get a stand-in under this number, the only one for which
`fstat` is held up, so that no other work is slowed."""


class FileCalls:
    """Makes a command's file system calls for it, as far as the rules allow."""

    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self.unmovable = rules.protected_ancestors() | rules.modes.keys()
        self.devices = Devices(rules)
        self.passages, self.kernel_decides_reading = rules.passages(), rules.kernel_decides_reading()

    def handlers(self) -> dict[str, SyscallHandler]:
        return {
            "openat": self.open,
            "newfstatat": self.status,
            "truncate": self.truncate,
            "mkdirat": self.mkdir,
            "mknodat": self.mknod,
            "unlinkat": self.unlink,
            "renameat2": self.rename,
            "linkat": self.link,
            "symlinkat": self.symlink,
            "fchmodat2": self.chmod,
            "fchownat": self.chown,
            "utimensat": self.touch,
        }

    def filter_actions(self) -> dict[str, FilterAction]:
        attributes = [f"{form}{verb}xattr" for form in ("", "l", "f") for verb in ("set", "remove")]
        superseded = ("openat2", "utime", "utimes", "futimesat", "setxattrat", "removexattrat", "file_setattr")
        # In a namespace of its own, a command could mount a folder again, under a name that no rule covers.
        mounting = ("mount", "pivot_root", "open_tree", "open_tree_attr", "move_mount", "fsopen")
        return {
            **broker.asking(self.handlers()),
            **dict.fromkeys(("fstat", "newfstatat"), (0, EQUALS, _COPIED_FD, ASK, ALLOW)),
            **dict.fromkeys(mounting, refuse(errno.EPERM)),
            **dict.fromkeys(attributes, refuse(errno.EOPNOTSUPP)),
            **dict.fromkeys(superseded, refuse(errno.ENOSYS)),
        }

    def open(self, pending: PendingSyscall, at: int, name: int, flags: int, mode: int, *_: int) -> SyscallResult:
        if flags & os.O_PATH:
            return CONTINUE  # Such a descriptor can neither read nor write, and the flags are not in memory.
        path, flags = pending.path(name, at), flags & 0x7FFFFFFF
        if flags & os.O_CREAT and flags & os.O_EXCL:
            return self._create(pending, path, flags, mode)
        try:
            found = os.fstat((handle := PathHandle(path, follow=False)).fd)
            if stat.S_ISLNK(found.st_mode) and not flags & os.O_NOFOLLOW:
                found = os.fstat((handle := PathHandle(path := _past_links(pending, path))).fd)
        except FileNotFoundError:
            if not flags & os.O_CREAT:
                raise
            return self._create(pending, path, flags, mode)
        rule = self.rules.mode(handle.real)
        if rule == WRITE and self.kernel_decides_reading and not flags & CHANGES:
            return CONTINUE  # which spares both sides a sleep
        if rule == HIDE and os.path.basename(path) in LOGIN_FILES:
            raise fail(errno.ENOENT)
        if (rule == HIDE and handle.real not in self.passages) or _belongs_to_an_outsider(path, handle, found.st_mode):
            raise fail(errno.EACCES)
        if rule == STAND_IN and not flags & CHANGES:
            handle = PathHandle(self.rules.stand_in(handle.real))
            if pending.runs(*_COPIERS) and not os.path.lexists(pending.descriptor(_COPIED_FD)):
                with open(handle.proc_path, "rb") as file:
                    return pending.give(file.fileno(), flags, replacing=_COPIED_FD)
        kind, again = stat.S_IFMT(found.st_mode), flags & ~(os.O_NOFOLLOW | os.O_CREAT)
        if kind in (stat.S_IFCHR, stat.S_IFBLK):
            return pending.hand_over(self.devices.open(handle, again, pending.pid), flags)
        # In a shared folder itself, O_TMPFILE makes a file that is nobody else's.
        if flags & CHANGES and not handle.unnamed and self.rules.modes.get(handle.real) != SHARED:
            self._require_writable(handle)
        mode = _masked(pending, mode) if kind == stat.S_IFDIR and flags & CHANGES else 0

        def reopen() -> int:
            plain_reading = not flags & CHANGES and kind != stat.S_IFIFO
            give = pending.answer_with if plain_reading else pending.hand_over
            return give(os.open(handle.proc_path, again, mode), flags)

        return reopen if kind == stat.S_IFIFO else reopen()

    def status(self, pending: PendingSyscall, fd: int, name: int, address: int, *_: int) -> SyscallResult:
        """Describe an open stand-in, with the device and inode of the file that it stands for."""
        if not pending.runs(*_COPIERS) or (name and pending.text(name)):
            return CONTINUE
        opened = PathHandle(pending.descriptor(fd))
        if self.rules.mode(real := opened.real.removeprefix(self.rules.stand_in(""))) != STAND_IN:
            return CONTINUE
        found, own = os.stat(real), raw_status(numbers()["fstat"], opened.fd)
        pending.write(address, pack((found.st_dev, 8), (found.st_ino, 8)) + own[16:])
        return None

    def truncate(self, pending: PendingSyscall, name: int, length: int, *_: int) -> None:
        handle = self._existing(pending, CWD, name, 0)
        os.truncate(handle.proc_path, length)

    def mkdir(self, pending: PendingSyscall, at: int, name: int, mode: int, *_: int) -> None:
        if exists(path := pending.path(name, at)):
            raise fail(errno.EEXIST)
        entry = self._new(path)
        os.mkdir(entry.proc_path, _masked(pending, mode))

    def mknod(self, pending: PendingSyscall, at: int, name: int, mode: int, *_: int) -> None:
        if stat.S_ISCHR(mode & 0xFFFF) or stat.S_ISBLK(mode & 0xFFFF):
            raise fail(errno.EPERM)
        entry = self._new(pending.path(name, at))
        os.mknod(entry.proc_path, mode & 0o170000 | _masked(pending, mode))

    def symlink(self, pending: PendingSyscall, target: int, at: int, name: int, *_: int) -> None:
        entry = self._new(pending.path(name, at))
        self._require_writable(entry, moving=True)
        os.symlink(pending.text(target), entry.proc_path)

    def unlink(self, pending: PendingSyscall, at: int, name: int, flags: int, *_: int) -> None:
        os.lstat((entry := PathHandle.entry(pending.path(name, at))).proc_path)
        self._require_writable(entry, moving=True)
        (os.rmdir if flags & broker.REMOVE_FOLDER else os.unlink)(entry.proc_path)
        self._record(entry, present=False)

    def rename(self, pending: PendingSyscall, at: int, old: int, to: int, new: int, flags: int, *_: int) -> None:
        source, target = PathHandle.entry(pending.path(old, at)), PathHandle.entry(pending.path(new, to))
        os.lstat(source.proc_path)
        self._require_writable(source, moving=True)
        self._require_writable(target, moving=True)
        call("renameat2", CWD, os.fsencode(source.proc_path), CWD, os.fsencode(target.proc_path), flags)
        self._record(target, present=True)
        self._record(source, present=os.path.lexists(source.proc_path))

    def link(self, pending: PendingSyscall, at: int, old: int, to: int, new: int, flags: int, *_: int) -> int:
        source = _resolve(pending, at, old, flags if flags & _FOLLOW else flags | NO_FOLLOW)
        if not self.rules.writable(source.real):
            raise fail(errno.EXDEV)  # which makes package managers copy it
        entry = self._new(pending.path(new, to))
        self._require_writable(entry, moving=True)
        return call("linkat", CWD, os.fsencode(source.proc_path), CWD, os.fsencode(entry.proc_path), _FOLLOW)

    def chmod(self, pending: PendingSyscall, at: int, name: int, mode: int, flags: int, *_: int) -> None:
        handle = self._existing(pending, at, name, flags)
        os.chmod(handle.proc_path, mode & 0o7777)

    def chown(self, pending: PendingSyscall, at: int, name: int, user: int, group: int, flags: int, *_: int) -> int:
        handle = self._existing(pending, at, name, flags)
        return call("fchownat", handle.fd, b"", user, group, _EMPTY_PATH)

    def touch(self, pending: PendingSyscall, at: int, name: int, times: int, flags: int, *_: int) -> int:
        handle = self._existing(pending, at, name, flags)
        return call("utimensat", CWD, os.fsencode(handle.proc_path), pending.read(times, 32) if times else None, 0)

    def _create(self, pending: PendingSyscall, path: str, flags: int, mode: int) -> int:
        entry = self._new(path)
        give = pending.hand_over if mode & 0o111 else pending.answer_with  # a `chmod` waits for the broker
        return give(os.open(entry.proc_path, flags | os.O_NOFOLLOW, _masked(pending, mode)), flags)

    def _existing(self, pending: PendingSyscall, at: int, name: int, flags: int) -> PathHandle:
        handle = _resolve(pending, at, name, flags)
        if not handle.unnamed and not self.devices.is_own_terminal(handle):
            self._require_writable(handle)
        return handle

    def _new(self, path: str) -> PathHandle:
        entry = PathHandle.entry(path)
        if not self.rules.writable(entry.real):
            raise fail(errno.EEXIST if os.path.lexists(entry.proc_path) else errno.EACCES)
        self._record(entry, present=True)
        return entry

    def _require_writable(self, handle: PathHandle, *, moving: bool = False) -> None:
        if not self.rules.writable(handle.real) or (moving and handle.real in self.unmovable):
            raise fail(errno.EACCES)

    def _record(self, entry: PathHandle, present: bool) -> None:
        if self.rules.modes.get(os.path.dirname(entry.real)) == SHARED and entry.real not in self.rules.modes:
            claimed = os.path.lexists(claim := self.rules.claim(entry.real))
            if present and not claimed:
                os.symlink(entry.real, claim)
            elif claimed and not present:
                os.unlink(claim)


def _resolve(pending: PendingSyscall, at: int, name: int, flags: int) -> PathHandle:
    path = pending.text(name) if name else ""
    if not path and (not name or flags & _EMPTY_PATH):
        return PathHandle(pending.descriptor(at))
    return PathHandle(pending.locate(path, at), follow=not flags & NO_FOLLOW)


def _past_links(pending: PendingSyscall, path: str) -> str:
    """Follow the links at the end of `path` as the caller would: one to `/dev/stdout` means its own."""
    for _ in range(broker.MAX_LINKS):
        if not os.path.islink(path) or (link := PathHandle.entry(path)).real.startswith("/proc/"):
            return path
        path = pending.locate(os.path.join(os.path.dirname(link.real), os.readlink(link.proc_path)))
    raise fail(errno.ELOOP)


def _belongs_to_an_outsider(path: str, handle: PathHandle, mode: int) -> bool:
    """Whether this is a pipe, or a private file in `/proc`, of the broker or of anything else outside the sandbox."""
    if handle.unnamed:
        name = PathHandle.entry(path).real
    elif handle.real.startswith("/proc/") and (mode & stat.S_IROTH) == 0:
        name = handle.real
    else:
        return False
    owner = name.removeprefix("/proc/").partition("/")[0]
    return not (owner.isdecimal() and process_tree.lineage(int(owner)))


def _masked(pending: PendingSyscall, mode: int) -> int:
    return mode & 0o7777 & ~int(pending.proc_field("Umask"), 8)


class Devices:
    """Opens devices for commands under Landlock, where the sandbox shares `/dev` with the user."""

    def __init__(self, rules: Rules) -> None:
        self._granted = {path for path in rules.having(WRITE) if within(path, "/dev") or not os.path.isdir(path)}
        self._terminals: dict[str, PathHandle] = {}
        """The terminals that commands have made. All others are the user's."""

    def open(self, device: PathHandle, flags: int, caller: int) -> int:
        if device.real == "/dev/tty":
            device = self._controlling(caller)
        elif not (within(device.real, *PLAIN_DEVICES, *_MASTERS, *self._granted) or self.is_own_terminal(device)):
            raise fail(errno.EACCES)
        fd = os.open(device.proc_path, flags | os.O_NOCTTY)
        if device.real in _MASTERS:
            number = int.from_bytes(fcntl.ioctl(fd, _NUMBER_OF_TERMINAL, bytes(4)), sys.byteorder)
            terminal = PathHandle(f"/dev/pts/{number}")
            self._terminals[terminal.real] = terminal
        return fd

    def is_own_terminal(self, device: PathHandle) -> bool:
        """Whether a command made it. A closed terminal's number is used again, but its inode then has no name."""
        return device.real in self._terminals and os.fstat(self._terminals[device.real].fd).st_nlink > 0

    def _controlling(self, caller: int) -> PathHandle:
        number = process_tree.stat_field(caller, process_tree.TERMINAL)
        for terminal in self._terminals.values():
            if os.fstat(terminal.fd).st_rdev == number:
                return terminal
        raise fail(errno.ENXIO)
