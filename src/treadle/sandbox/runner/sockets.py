"""The broker's socket calls, for both Linux backends.

Neither a read-only mount nor Landlock stops `connect` to the user's Unix sockets, and Landlock's TCP rules see only
ports. So each connection is put to Treadle, which lets it go straight to a listener of the sandbox, or takes it over
as the proxy or a relay, or refuses it.
"""

import _socket
import _thread
import errno
import os
import sys
from _socket import AF_INET, AF_INET6, AF_NETLINK, AF_UNIX, SOCK_DGRAM, SOCK_SEQPACKET, SOCK_STREAM, SOL_SOCKET

from . import listeners, process_tree
from .broker import CONTINUE, PathHandle, PendingSyscall, SyscallHandler, SyscallResult, as_int, fail
from .libc import call, pack, syscall
from .rules import WRITE, Rules, within
from .seccomp import ALLOW, ASK, EQUALS, HAS_BITS, FilterAction, among, refuse
from .wire import Wire

_PIDFD_OPEN, _PIDFD_GETFD = 434, 438
_KIND = 0xF
_IP_PROTOCOLS = (0, _socket.IPPROTO_TCP, _socket.IPPROTO_UDP)
_FLAGS = _socket.SOCK_NONBLOCK | _socket.SOCK_CLOEXEC
_PROTOCOLS = {b"TCP": (AF_INET, SOCK_STREAM), b"TCPv6": (AF_INET6, SOCK_STREAM)}
_PROTOCOLS |= {b"UNIX-STREAM": (AF_UNIX, SOCK_STREAM), b"UNIX": (AF_UNIX, SOCK_SEQPACKET)}


class SocketCalls:
    """Makes a command's socket calls for it, as far as Treadle allows."""

    def __init__(self, rules: Rules, treadle: Wire, isolated: bool) -> None:
        self.rules = rules
        self.isolated = isolated
        """Whether the sandbox has a network namespace of its own."""
        self._treadle = treadle
        self._lock = _thread.allocate_lock()

    def handlers(self) -> dict[str, SyscallHandler]:
        return {name: getattr(self, name) for name in ("socket", "socketpair", "bind", "listen", "connect")}

    def filter_actions(self) -> dict[str, FilterAction]:
        # A Unix datagram socket can name the user's sockets in each `sendto`, which the broker does not see.
        unix: FilterAction = (1, HAS_BITS, SOCK_DGRAM, ASK, ALLOW)
        others = among(0, (AF_NETLINK,), ALLOW, refuse(errno.EAFNOSUPPORT))
        not_unix = among(0, (AF_INET, AF_INET6), ALLOW if self.isolated else ASK, others)
        no_fast_open = refuse(errno.EOPNOTSUPP), ALLOW  # which connects without `connect`
        return {
            "socket": (0, EQUALS, AF_UNIX, unix, not_unix),
            "socketpair": unix,
            "connect": ASK,
            "listen": ASK,
            "bind": ALLOW if self.isolated else ASK,
            "sendto": (3, HAS_BITS, _socket.MSG_FASTOPEN, *no_fast_open),
            "sendmsg": (2, HAS_BITS, _socket.MSG_FASTOPEN, *no_fast_open),
            "sendmmsg": (3, HAS_BITS, _socket.MSG_FASTOPEN, *no_fast_open),
        }

    def socket(self, pending: PendingSyscall, domain: int, kind: int, protocol: int, *_: int) -> int:
        if as_int(domain) == AF_UNIX:
            kind = SOCK_SEQPACKET | kind & _FLAGS
        elif kind & _KIND not in (SOCK_STREAM, SOCK_DGRAM) or protocol not in _IP_PROTOCOLS:
            raise fail(errno.EPROTONOSUPPORT)
        return pending.hand_over(_make(as_int(domain), kind), kind)

    def socketpair(self, pending: PendingSyscall, domain: int, kind: int, protocol: int, result: int, *_: int) -> None:
        ends = [end.detach() for end in _socket.socketpair(AF_UNIX, SOCK_SEQPACKET | kind & _FLAGS)]
        pending.write(result, pack(*((pending.hand_over(end, kind), 4) for end in ends)))

    def bind(self, pending: PendingSyscall, fd: int, where: int, size: int, *_: int) -> SyscallResult:
        """On the user's own loopback, bind to a substitute for a port that someone else has."""
        address = pending.read(where, min(as_int(size), 128))
        port = int.from_bytes(address[2:4])

        def bind_for_caller() -> int:
            if (answer := self.ask(pending, "bind", "", port)[0]) == "direct":
                return CONTINUE
            caller = _borrow(pending, fd) or _replace(pending, fd)
            try:
                caller.setsockopt(SOL_SOCKET, _socket.SO_REUSEADDR, 1)  # which a replaced socket has lost
                return call("bind", caller.fileno(), address[:2] + int(answer).to_bytes(2) + address[4:], len(address))
            finally:
                caller.close()

        is_ip = int.from_bytes(address[:2], sys.byteorder) in (AF_INET, AF_INET6)
        return bind_for_caller if is_ip and port else CONTINUE

    def listen(self, pending: PendingSyscall, fd: int, backlog: int, *_: int) -> SyscallResult:
        inode = os.stat(pending.descriptor(fd)).st_ino
        host, port = "", 0
        if borrowed := _borrow(pending, fd):
            if borrowed.family in (AF_INET, AF_INET6):
                host, port = borrowed.getsockname()[:2]
            borrowed.close()

        def announce() -> int:
            self.ask(pending, "listen", host, port, inode)
            return CONTINUE

        return announce

    def connect(self, pending: PendingSyscall, fd: int, where: int, size: int, *_: int) -> SyscallResult:
        address = pending.read(where, min(as_int(size), 128))
        domain = int.from_bytes(address[:2], sys.byteorder)
        handle = None
        if domain == AF_UNIX and address[2]:
            handle = PathHandle(pending.locate(os.fsdecode(address[2:].partition(b"\0")[0])))
            address = address[:2] + handle.proc_path.encode()

        def connect_for_caller() -> int:
            caller = _borrow(pending, fd) or _replace(pending, fd)
            try:
                if caller.family == AF_UNIX:
                    self._admit_unix(pending, handle, address)
                elif caller.type == SOCK_STREAM and domain != _socket.AF_UNSPEC:
                    return self._connect_tcp(pending, caller, domain, address)
                elif not self.isolated:
                    raise fail(errno.ENETUNREACH)
                return call("connect", caller.fileno(), address, len(address))
            finally:
                caller.close()

        return connect_for_caller

    def _admit_unix(self, pending: PendingSyscall, handle: PathHandle | None, address: bytes) -> None:
        """Refuse a socket unless it lies in the sandbox's temporary folder, is one of its listeners, or was granted."""
        path = handle.real if handle else ""
        if self.rules.modes.get(path) == WRITE or (handle and self._is_temporary(handle)):
            return
        name = os.fsencode(os.path.basename(path)) if handle else address[2:].replace(b"\0", b"@")
        inodes = listeners.named(name) if not handle or self.rules.writable(path) else []
        if (answer := self.ask(pending, "unix", path, 0, *inodes)[0]) != "direct":
            raise fail(int(answer))

    def _is_temporary(self, handle: PathHandle) -> bool:
        # Under bubblewrap the temporary folder is also the mount on `/tmp`.
        own = self.isolated and handle.mount == PathHandle("/tmp").mount and "/tmp" not in self.rules.modes
        return own or within(handle.real, f"{self.rules.scratch}/tmp")

    def _connect_tcp(self, pending: PendingSyscall, caller: _socket.socket, domain: int, address: bytes) -> int:
        host = _socket.inet_ntop(domain, address[4:8] if domain == AF_INET else address[8:24])
        port = int.from_bytes(address[2:4])
        wire = self._question(pending, "connect", host, port, *listeners.on_port(port))
        try:
            if (answer := wire.receive()[0][0]) == "direct":
                return call("connect", caller.fileno(), address, len(address))
            if answer != "relay":
                raise fail(int(answer))
            return _divert(caller, "." in host, wire)
        finally:
            wire.close()

    def ask(self, pending: PendingSyscall, *question: object) -> tuple[str, list[int]]:
        """Treadle's answer, and the descriptors that came with it."""
        words, fds = (wire := self._question(pending, *question)).receive()
        wire.close()
        return words[0], fds

    def _question(self, pending: PendingSyscall, *question: object) -> Wire:
        """Send it, after the caller's command worker, and return the wire on which the answer comes."""
        lineage = process_tree.lineage(pending.pid)  # which ends with the command worker and the fork server
        worker = lineage[-2] if len(lineage) > 1 else 0
        wire, far = Wire.pair()
        try:
            with self._lock:
                self._treadle.send(worker, *question, fds=[far])
        finally:
            os.close(far)
        return wire


def _make(domain: int, kind: int) -> int:
    """A socket that is tied to the loopback device, which the caller has no right to undo, and sends no datagrams."""
    made = _socket.socket(domain, kind & (_KIND | _FLAGS))
    if domain != AF_UNIX:
        made.setsockopt(SOL_SOCKET, _socket.SO_BINDTODEVICE, b"lo")
    if kind & _KIND == SOCK_DGRAM:
        try:  # noqa: SIM105
            made.shutdown(_socket.SHUT_WR)  # It must still be able to wait for one, or Gradle stops.
        except OSError:  # It says "not connected", and takes effect.
            pass
    return made.detach()


def _borrow(pending: PendingSyscall, fd: int) -> _socket.socket | None:
    """The caller's own socket. None where that is forbidden, as it is by Docker's default filter."""
    process = syscall(_PIDFD_OPEN, int(pending.proc_field("Tgid")), 0)  # Portable Pythons lack `os.pidfd_open`.
    try:
        copy = syscall(_PIDFD_GETFD, process, as_int(fd), 0)
    except PermissionError:
        return None
    finally:
        os.close(process)
    try:
        return _socket.socket(fileno=copy)
    except OSError:
        os.close(copy)
        raise


def _replace(pending: PendingSyscall, fd: int) -> _socket.socket:
    """Swap the caller's socket for a new one that the broker holds too. Options that were set on it are lost."""
    protocol = os.getxattr(pending.descriptor(fd), "system.sockprotoname").rstrip(b"\0")
    if protocol not in _PROTOCOLS:
        raise fail(errno.ENETUNREACH)
    flags = int(pending.proc_field("flags", f"fdinfo/{as_int(fd)}"), 8)
    domain, kind = _PROTOCOLS[protocol]
    made = _socket.socket(fileno=_make(domain, kind | flags & os.O_NONBLOCK))
    pending.give(made.fileno(), flags, replacing=as_int(fd))
    return made


def _divert(caller: _socket.socket, ipv4: bool, treadle: Wire) -> int:
    """Connect the caller to a listener made for it alone, and send Treadle the other end."""
    host = "127.0.0.1" if caller.family == AF_INET else "::ffff:127.0.0.1" if ipv4 else "::1"
    listener = _socket.socket(caller.family)
    try:
        listener.bind((host, 0))
        listener.listen(1)
        listener.settimeout(5)
        code = caller.connect_ex(listener.getsockname())
        if code in (0, errno.EINPROGRESS):
            accepted, _ = listener._accept()  # type: ignore[attr-defined]
            treadle.send("", fds=[accepted])
            os.close(accepted)
    finally:
        listener.close()
    if code:
        raise fail(code)
    return 0
