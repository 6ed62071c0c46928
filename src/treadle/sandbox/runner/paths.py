"""The broker's file operations, for the Landlock backend.

Landlock cannot protect a path below one that it allows, and does not cover modes, owners or times. So commands get
no right to write at all, and the broker makes each change that the rules allow.
"""

import errno
import os
import stat

from .broker import AT_FDCWD, CONTINUE, Trap, fail
from .libc import call
from .rules import HIDE, SHARED, STAND_IN, Rules, ancestors
from .seccomp import ASK, Verdict, refuse

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .broker import Handler, Outcome

_NO_FOLLOW, _REMOVE_FOLDER, _FOLLOW, _EMPTY_PATH = 0x100, 0x200, 0x400, 0x1000
_CHANGES = os.O_ACCMODE | os.O_CREAT | os.O_TRUNC
_CWD = AT_FDCWD


class Pin:
    """Holds a file or folder, so that what was judged is what is acted on, whatever links are swapped meanwhile."""

    def __init__(self, path: str, follow: bool = True) -> None:
        self.fd = os.open(path, os.O_PATH | (0 if follow else os.O_NOFOLLOW))
        self.handle = f"/proc/self/fd/{self.fd}"
        self.real = os.readlink(self.handle)

    @classmethod
    def entry(cls, path: str) -> "Pin":
        """A name in a folder. It need not exist, and is not followed."""
        folder, _, name = path.rstrip("/").rpartition("/")
        pin = cls(f"{folder}/")
        pin.handle, pin.real = f"{pin.handle}/{name}", os.path.normpath(os.path.join(pin.real, name))
        return pin

    def __del__(self) -> None:
        if hasattr(self, "fd"):
            os.close(self.fd)


class Paths:
    def __init__(self, rules: Rules, readable: set[str]) -> None:
        self.rules = rules
        self.readable = readable
        """What Landlock lets commands read by themselves."""
        self.shelters = rules.shelters() | rules.modes.keys()
        self.terminals = {f"/dev/pts/{name}": _age(f"/dev/pts/{name}") for name in os.listdir("/dev/pts")}
        """The user's own, since they were there first."""
        self.terminals.pop("/dev/pts/ptmx", None)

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
        return {
            **dict.fromkeys(self.handlers(), ASK),
            **dict.fromkeys(attributes, refuse(errno.EOPNOTSUPP)),
            **dict.fromkeys(superseded, refuse(errno.ENOSYS)),
        }

    def open(self, trap: Trap, at: int, name: int, flags: int, mode: int, *_: int) -> "Outcome":
        path, flags = trap.locate(trap.text(name), at), flags & 0x7FFFFFFF
        try:
            pin = Pin(path, follow=not flags & (os.O_NOFOLLOW | os.O_EXCL))
        except FileNotFoundError:
            if not flags & os.O_CREAT:
                raise
            entry = self._new(os.path.realpath(path) if os.path.islink(path) else path)
            return trap.hand_over(os.open(entry.handle, flags | os.O_NOFOLLOW, _masked(trap, mode)), flags)
        if flags & os.O_CREAT and flags & os.O_EXCL:
            raise fail(errno.EEXIST)
        rule = self.rules.mode(pin.real)
        if rule == HIDE or (pin.real in self.terminals and self.terminals[pin.real] == _age(pin.handle)):
            raise fail(errno.EACCES)
        if rule == STAND_IN and not flags & _CHANGES:
            return trap.hand_over(os.open(self.rules.stand_in(pin.real), os.O_RDONLY), flags)
        kind = stat.S_IFMT(os.fstat(pin.fd).st_mode)
        if flags & os.O_PATH or _unnamed(pin) or kind in (stat.S_IFCHR, stat.S_IFBLK):
            # Before ABI 3, Landlock takes this for a read.
            if flags & os.O_TRUNC and not flags & os.O_ACCMODE:
                raise fail(errno.EACCES)
            return CONTINUE
        if flags & _CHANGES:
            if self.rules.modes.get(pin.real) != SHARED:  # where O_TMPFILE makes a file that is nobody else's
                self._require(pin)
        elif kind == stat.S_IFDIR or not self.readable.isdisjoint((pin.real, *ancestors(pin.real))):
            return CONTINUE
        mode = _masked(trap, mode) if kind == stat.S_IFDIR else 0  # for O_TMPFILE

        def reopen() -> int:
            return trap.hand_over(os.open(pin.handle, flags & ~(os.O_NOFOLLOW | os.O_CREAT), mode), flags)

        return reopen if kind == stat.S_IFIFO else reopen()

    def truncate(self, trap: Trap, name: int, length: int, *_: int) -> int:
        pin = self._existing(trap, _CWD, name, 0)
        os.truncate(pin.handle, length)
        return 0

    def mkdir(self, trap: Trap, at: int, name: int, mode: int, *_: int) -> int:
        entry = self._new(trap.locate(trap.text(name), at))
        os.mkdir(entry.handle, _masked(trap, mode))
        return 0

    def mknod(self, trap: Trap, at: int, name: int, mode: int, *_: int) -> int:
        if stat.S_ISCHR(mode & 0xFFFF) or stat.S_ISBLK(mode & 0xFFFF):
            raise fail(errno.EPERM)
        entry = self._new(trap.locate(trap.text(name), at))
        os.mknod(entry.handle, mode & 0o170000 | _masked(trap, mode))
        return 0

    def symlink(self, trap: Trap, target: int, at: int, name: int, *_: int) -> int:
        entry = self._new(trap.locate(trap.text(name), at))
        self._require_movable(entry)
        os.symlink(trap.text(target), entry.handle)
        return 0

    def unlink(self, trap: Trap, at: int, name: int, flags: int, *_: int) -> int:
        os.lstat((entry := Pin.entry(trap.locate(trap.text(name), at))).handle)
        self._require_movable(entry)
        (os.rmdir if flags & _REMOVE_FOLDER else os.unlink)(entry.handle)
        self._record(entry, present=False)
        return 0

    def rename(self, trap: Trap, at: int, old: int, to: int, new: int, flags: int, *_: int) -> int:
        source, target = Pin.entry(trap.locate(trap.text(old), at)), Pin.entry(trap.locate(trap.text(new), to))
        os.lstat(source.handle)
        self._require_movable(source)
        self._require_movable(target)
        call("renameat2", _CWD, os.fsencode(source.handle), _CWD, os.fsencode(target.handle), flags)
        self._record(target, present=True)
        self._record(source, present=os.path.lexists(source.handle))
        return 0

    def link(self, trap: Trap, at: int, old: int, to: int, new: int, flags: int, *_: int) -> int:
        source = _pin(trap, at, old, flags if flags & _FOLLOW else flags | _NO_FOLLOW)
        if not self.rules.writable(source.real):
            raise fail(errno.EXDEV)  # which makes package managers copy it
        entry = self._new(trap.locate(trap.text(new), to))
        self._require_movable(entry)
        return call("linkat", _CWD, os.fsencode(source.handle), _CWD, os.fsencode(entry.handle), _FOLLOW)

    def chmod(self, trap: Trap, at: int, name: int, mode: int, flags: int, *_: int) -> int:
        pin = self._existing(trap, at, name, flags)
        os.chmod(pin.handle, mode & 0o7777)
        return 0

    def chown(self, trap: Trap, at: int, name: int, user: int, group: int, flags: int, *_: int) -> int:
        pin = self._existing(trap, at, name, flags)
        return call("fchownat", pin.fd, b"", user, group, _EMPTY_PATH)

    def touch(self, trap: Trap, at: int, name: int, times: int, flags: int, *_: int) -> int:
        pin = self._existing(trap, at, name, flags)
        return call("utimensat", _CWD, os.fsencode(pin.handle), trap.read(times, 32) if times else None, 0)

    def _existing(self, trap: Trap, at: int, name: int, flags: int) -> Pin:
        pin = _pin(trap, at, name, flags)
        new_terminal = pin.real.startswith("/dev/pts/") and pin.real not in self.terminals
        if not _unnamed(pin) and not new_terminal:
            self._require(pin)
        return pin

    def _new(self, path: str) -> Pin:
        entry = Pin.entry(path)
        if not self.rules.writable(entry.real):
            raise fail(errno.EEXIST if os.path.lexists(entry.handle) else errno.EACCES)
        self._record(entry, present=True)
        return entry

    def _require(self, pin: Pin) -> None:
        if not self.rules.writable(pin.real):
            raise fail(errno.EACCES)

    def _require_movable(self, entry: Pin) -> None:
        if not self.rules.writable(entry.real) or entry.real in self.shelters:
            raise fail(errno.EACCES)

    def _record(self, entry: Pin, present: bool) -> None:
        if self.rules.modes.get(os.path.dirname(entry.real)) == SHARED and entry.real not in self.rules.modes:
            claimed = os.path.lexists(claim := self.rules.claim(entry.real))
            if present and not claimed:
                os.symlink(entry.real, claim)
            elif claimed and not present:
                os.unlink(claim)


def _pin(trap: Trap, at: int, name: int, flags: int) -> Pin:
    path = trap.text(name) if name else ""
    if not path and (not name or flags & _EMPTY_PATH):
        return Pin(trap.descriptor(at))
    return Pin(trap.locate(path, at), follow=not flags & _NO_FOLLOW)


def _unnamed(pin: Pin) -> bool:
    """A pipe, a socket or a file in memory."""
    return not pin.real.startswith("/") or pin.real.startswith("/memfd:")


def _masked(trap: Trap, mode: int) -> int:
    return mode & 0o7777 & ~int(trap.fact("Umask"), 8)


def _age(terminal: str) -> int:
    """Tells a terminal from a later one that is given its number."""
    try:
        return os.stat(terminal).st_ctime_ns
    except OSError:
        return 0
