"""The broker's file operations, for the Landlock backend and for what bubblewrap cannot mount.

Landlock cannot protect a path below one that it allows, and does not cover modes, owners or times. So commands get
no right to write at all, and the broker makes each change that the rules allow. It opens every file for them too: a
call that it let continue could name another path by the time the kernel read it.
"""

import errno
import os
import stat

from . import family
from .broker import AT_FDCWD, CONTINUE, PendingSyscall, fail
from .devices import Devices
from .libc import call
from .pin import PathHandle
from .rules import HIDE, SHARED, STAND_IN, Rules
from .seccomp import ALLOW, ASK, HAS_BITS, Verdict, refuse

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .broker import Handler, Outcome

_NO_FOLLOW, _REMOVE_FOLDER, _FOLLOW, _EMPTY_PATH = 0x100, 0x200, 0x400, 0x1000
_CHANGES = os.O_ACCMODE | os.O_CREAT | os.O_TRUNC
_CWD = AT_FDCWD
_MAX_LINKS = 40


class Paths:
    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self.shelters = rules.shelters() | rules.modes.keys()
        self.devices = Devices()

    def handlers(self) -> "dict[str, Handler]":
        """Each older call is put in terms of its newest form."""
        return {
            "openat": self.open,
            "open": lambda t, path, flags, mode, *_: self.open(t, _CWD, path, flags, mode),
            "creat": lambda t, path, mode, *_: self.open(t, _CWD, path, os.O_CREAT | os.O_WRONLY | os.O_TRUNC, mode),
            "truncate": self.truncate,
            "mkdirat": self.mkdir,
            "mkdir": lambda t, path, mode, *_: self.mkdir(t, _CWD, path, mode),
            "mknodat": self.mknod,
            "mknod": lambda t, path, mode, *_: self.mknod(t, _CWD, path, mode),
            "unlinkat": self.unlink,
            "unlink": lambda t, path, *_: self.unlink(t, _CWD, path, 0),
            "rmdir": lambda t, path, *_: self.unlink(t, _CWD, path, _REMOVE_FOLDER),
            "renameat2": self.rename,
            "renameat": lambda t, at, old, to, new, *_: self.rename(t, at, old, to, new, 0),
            "rename": lambda t, old, new, *_: self.rename(t, _CWD, old, _CWD, new, 0),
            "linkat": self.link,
            "link": lambda t, old, new, *_: self.link(t, _CWD, old, _CWD, new, 0),
            "symlinkat": self.symlink,
            "symlink": lambda t, target, path, *_: self.symlink(t, target, _CWD, path),
            "fchmodat2": self.chmod,
            "fchmodat": lambda t, at, path, mode, *_: self.chmod(t, at, path, mode, 0),
            "fchmod": lambda t, fd, mode, *_: self.chmod(t, fd, 0, mode, 0),
            "chmod": lambda t, path, mode, *_: self.chmod(t, _CWD, path, mode, 0),
            "fchownat": self.chown,
            "fchown": lambda t, fd, user, group, *_: self.chown(t, fd, 0, user, group, 0),
            "chown": lambda t, path, user, group, *_: self.chown(t, _CWD, path, user, group, 0),
            "lchown": lambda t, path, user, group, *_: self.chown(t, _CWD, path, user, group, _NO_FOLLOW),
            "utimensat": self.touch,
        }

    def verdicts(self) -> dict[str, Verdict]:
        attributes = [f"{form}{verb}xattr" for form in ("", "l", "f") for verb in ("set", "remove")]
        superseded = ("openat2", "utime", "utimes", "futimesat", "setxattrat", "removexattrat", "file_setattr")
        # In a namespace of its own, a command could mount a folder again, under a name that no rule covers.
        mounting = ("mount", "pivot_root", "open_tree", "open_tree_attr", "move_mount", "fsopen")
        return {
            **dict.fromkeys(self.handlers(), ASK),
            **dict.fromkeys(mounting, refuse(errno.EPERM)),
            **dict.fromkeys(attributes, refuse(errno.EOPNOTSUPP)),
            **dict.fromkeys(superseded, refuse(errno.ENOSYS)),
        }

    def verdicts_on_changes(self) -> dict[str, Verdict]:
        """For where mounts decide what can be read. Flags are in a register, so a caller cannot change them later."""
        opens_to_change = HAS_BITS, _CHANGES, ASK, ALLOW
        return self.verdicts() | {"open": (1, *opens_to_change), "openat": (2, *opens_to_change)}

    def open(self, trap: PendingSyscall, at: int, name: int, flags: int, mode: int, *_: int) -> "Outcome":
        if flags & os.O_PATH:
            return CONTINUE  # Such a descriptor can neither read nor write, and the flags are not in memory.
        path, flags = trap.locate(trap.text(name), at), flags & 0x7FFFFFFF
        exclusive = flags & os.O_CREAT and flags & os.O_EXCL
        follow = not (exclusive or flags & os.O_NOFOLLOW)
        path = _past_links(trap, path) if follow else path
        try:
            pin = PathHandle(path, follow)
        except FileNotFoundError:
            if not flags & os.O_CREAT:
                raise
            entry = self._new(path)
            return trap.hand_over(os.open(entry.handle, flags | os.O_NOFOLLOW, _masked(trap, mode)), flags)
        if exclusive:
            raise fail(errno.EEXIST)
        rule, found = self.rules.mode(pin.real), os.fstat(pin.fd)
        if rule == HIDE or _belongs_to_an_outsider(path, pin, found.st_mode):
            raise fail(errno.EACCES)
        if rule == STAND_IN and not flags & _CHANGES:
            pin = PathHandle(self.rules.stand_in(pin.real))
        kind, again = stat.S_IFMT(found.st_mode), flags & ~(os.O_NOFOLLOW | os.O_CREAT)
        if kind in (stat.S_IFCHR, stat.S_IFBLK):
            return trap.hand_over(self.devices.open(pin, again, trap.pid), flags)
        # In a shared folder itself, O_TMPFILE makes a file that is nobody else's.
        if flags & _CHANGES and not pin.unnamed and self.rules.modes.get(pin.real) != SHARED:
            self._require(pin)
        mode = _masked(trap, mode) if kind == stat.S_IFDIR and flags & _CHANGES else 0

        def reopen() -> int:
            return trap.hand_over(os.open(pin.handle, again, mode), flags)

        return reopen if kind == stat.S_IFIFO else reopen()

    def truncate(self, trap: PendingSyscall, name: int, length: int, *_: int) -> int:
        pin = self._existing(trap, _CWD, name, 0)
        os.truncate(pin.handle, length)
        return 0

    def mkdir(self, trap: PendingSyscall, at: int, name: int, mode: int, *_: int) -> int:
        entry = self._new(trap.locate(trap.text(name), at))
        os.mkdir(entry.handle, _masked(trap, mode))
        return 0

    def mknod(self, trap: PendingSyscall, at: int, name: int, mode: int, *_: int) -> int:
        if stat.S_ISCHR(mode & 0xFFFF) or stat.S_ISBLK(mode & 0xFFFF):
            raise fail(errno.EPERM)
        entry = self._new(trap.locate(trap.text(name), at))
        os.mknod(entry.handle, mode & 0o170000 | _masked(trap, mode))
        return 0

    def symlink(self, trap: PendingSyscall, target: int, at: int, name: int, *_: int) -> int:
        entry = self._new(trap.locate(trap.text(name), at))
        self._require_movable(entry)
        os.symlink(trap.text(target), entry.handle)
        return 0

    def unlink(self, trap: PendingSyscall, at: int, name: int, flags: int, *_: int) -> int:
        os.lstat((entry := PathHandle.entry(trap.locate(trap.text(name), at))).handle)
        self._require_movable(entry)
        (os.rmdir if flags & _REMOVE_FOLDER else os.unlink)(entry.handle)
        self._record(entry, present=False)
        return 0

    def rename(self, trap: PendingSyscall, at: int, old: int, to: int, new: int, flags: int, *_: int) -> int:
        source, target = (
            PathHandle.entry(trap.locate(trap.text(old), at)),
            PathHandle.entry(trap.locate(trap.text(new), to)),
        )
        os.lstat(source.handle)
        self._require_movable(source)
        self._require_movable(target)
        call("renameat2", _CWD, os.fsencode(source.handle), _CWD, os.fsencode(target.handle), flags)
        self._record(target, present=True)
        self._record(source, present=os.path.lexists(source.handle))
        return 0

    def link(self, trap: PendingSyscall, at: int, old: int, to: int, new: int, flags: int, *_: int) -> int:
        source = _pin(trap, at, old, flags if flags & _FOLLOW else flags | _NO_FOLLOW)
        if not self.rules.writable(source.real):
            raise fail(errno.EXDEV)  # which makes package managers copy it
        entry = self._new(trap.locate(trap.text(new), to))
        self._require_movable(entry)
        return call("linkat", _CWD, os.fsencode(source.handle), _CWD, os.fsencode(entry.handle), _FOLLOW)

    def chmod(self, trap: PendingSyscall, at: int, name: int, mode: int, flags: int, *_: int) -> int:
        pin = self._existing(trap, at, name, flags)
        os.chmod(pin.handle, mode & 0o7777)
        return 0

    def chown(self, trap: PendingSyscall, at: int, name: int, user: int, group: int, flags: int, *_: int) -> int:
        pin = self._existing(trap, at, name, flags)
        return call("fchownat", pin.fd, b"", user, group, _EMPTY_PATH)

    def touch(self, trap: PendingSyscall, at: int, name: int, times: int, flags: int, *_: int) -> int:
        pin = self._existing(trap, at, name, flags)
        return call("utimensat", _CWD, os.fsencode(pin.handle), trap.read(times, 32) if times else None, 0)

    def _existing(self, trap: PendingSyscall, at: int, name: int, flags: int) -> PathHandle:
        pin = _pin(trap, at, name, flags)
        if not pin.unnamed and not self.devices.is_own_terminal(pin):
            self._require(pin)
        return pin

    def _new(self, path: str) -> PathHandle:
        entry = PathHandle.entry(path)
        if not self.rules.writable(entry.real):
            raise fail(errno.EEXIST if os.path.lexists(entry.handle) else errno.EACCES)
        self._record(entry, present=True)
        return entry

    def _require(self, pin: PathHandle) -> None:
        if not self.rules.writable(pin.real):
            raise fail(errno.EACCES)

    def _require_movable(self, entry: PathHandle) -> None:
        if not self.rules.writable(entry.real) or entry.real in self.shelters:
            raise fail(errno.EACCES)

    def _record(self, entry: PathHandle, present: bool) -> None:
        if self.rules.modes.get(os.path.dirname(entry.real)) == SHARED and entry.real not in self.rules.modes:
            claimed = os.path.lexists(claim := self.rules.claim(entry.real))
            if present and not claimed:
                os.symlink(entry.real, claim)
            elif claimed and not present:
                os.unlink(claim)


def _pin(trap: PendingSyscall, at: int, name: int, flags: int) -> PathHandle:
    path = trap.text(name) if name else ""
    if not path and (not name or flags & _EMPTY_PATH):
        return PathHandle(trap.descriptor(at))
    return PathHandle(trap.locate(path, at), follow=not flags & _NO_FOLLOW)


def _past_links(trap: PendingSyscall, path: str) -> str:
    """Follow the links at the end of `path` as the caller would: one to `/dev/stdout` means its own."""
    for _ in range(_MAX_LINKS):
        if not os.path.islink(path) or (link := PathHandle.entry(path)).real.startswith("/proc/"):
            return path
        path = trap.locate(os.path.join(os.path.dirname(link.real), os.readlink(link.handle)))
    raise fail(errno.ELOOP)


def _belongs_to_an_outsider(path: str, pin: PathHandle, mode: int) -> bool:
    """Whether this is a pipe, or a private file in `/proc`, of the broker or of anything else outside the sandbox."""
    if pin.unnamed:
        name = PathHandle.entry(path).real
    elif pin.real.startswith("/proc/") and (mode & stat.S_IROTH) == 0:
        name = pin.real
    else:
        return False
    owner = name.removeprefix("/proc/").partition("/")[0]
    return not (owner.isdecimal() and family.lineage(int(owner)))


def _masked(trap: PendingSyscall, mode: int) -> int:
    return mode & 0o7777 & ~int(trap.fact("Umask"), 8)
