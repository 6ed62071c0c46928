"""Messages between Treadle and a runner: a list of strings, with open files attached.

A runner's words are not trusted, so the format can express nothing else.
"""

import _socket
import os
import sys

MAX_BYTES = 256 << 20
_FD_BYTES = 4
_ROOM_FOR_FDS = _socket.CMSG_SPACE(8 * _FD_BYTES)


class Wire:
    """One end of a Unix socket that carries such messages."""

    def __init__(self, fd: int) -> None:
        os.set_inheritable(fd, False)
        self.socket = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM, 0, fd)
        self.socket.setblocking(True)

    @classmethod
    def pair(cls) -> "tuple[Wire, int]":
        """One end, and the descriptor of the other."""
        near, far = _socket.socketpair()
        return cls(near.detach()), far.detach()

    def send(self, *fields: object, fds: tuple[int, ...] | list[int] = ()) -> None:
        body = os.fsencode("\0".join(map(str, fields)))
        if body.count(0) >= len(fields):
            raise OSError(22, "A command or path cannot hold a NUL character")
        data = len(body).to_bytes(4) + body
        packed = b"".join(fd.to_bytes(_FD_BYTES, sys.byteorder) for fd in fds)
        sent = self.socket.sendmsg([data], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, packed)] if fds else [])
        if sent < len(data):
            self.socket.sendall(data[sent:])

    def receive(self) -> tuple[list[str], list[int]]:
        """The next message. Raises `ConnectionError` once the other side is gone."""
        flags = _socket.MSG_WAITALL | getattr(_socket, "MSG_CMSG_CLOEXEC", 0)
        head, attached, _, _ = self.socket.recvmsg(4, _ROOM_FOR_FDS, flags)
        fds = [fd for _, _, packed in attached for fd in memoryview(packed).cast("i")]
        for fd in fds:
            os.set_inheritable(fd, False)
        if len(head) < 4 or (size := int.from_bytes(head)) > MAX_BYTES:
            raise ConnectionResetError
        body = bytearray()
        while len(body) < size:
            if not (piece := self.socket.recv(size - len(body))):
                raise ConnectionResetError
            body += piece
        return os.fsdecode(bytes(body)).split("\0"), fds

    def hang_up(self) -> None:
        """Wake both sides. Unlike `close`, it is safe while another thread is using the wire."""
        try:  # noqa: SIM105
            self.socket.shutdown(_socket.SHUT_RDWR)
        except OSError:
            pass

    def close(self) -> None:
        self.socket.close()
