"""What git runs in place of ssh or a signing program. It has Treadle run the real one, outside the sandbox."""

import _socket
import _thread
import os
import sys

ORIGIN = "http://git.treadle.invalid/"
"""The name under which the sandbox's proxy answers for Treadle."""
INLINE = "@"
"""What a file's contents start with, where they take the place of its name."""


def main() -> None:
    host, _, port = os.environ["TREADLE_PROXY"].rpartition(":")
    treadle = _socket.socket()
    treadle.connect((host, int(port)))
    treadle.sendall(f"RUN {ORIGIN}{'/'.join(map(_encoded, sys.argv[1:]))} HTTP/1.0\r\n\r\n".encode())
    _thread.start_new_thread(_send_input, (treadle,))
    for line in open(treadle.fileno(), closefd=False):  # noqa: SIM115
        target, _, data = line.partition(" ")
        if target == "exit":
            os._exit(int(data))
        with open(f"{sys.argv[-1]}.sig" if target == "sig" else os.dup(int(target)), "wb") as stream:
            stream.write(bytes.fromhex(data))
    os._exit(255)


def _encoded(word: str) -> str:
    """An argument in hex. A temporary file of git's, which Treadle may not see, goes as its contents."""
    if not (os.path.basename(word).startswith(".git_") and os.path.isfile(word)):
        return os.fsencode(word).hex()
    with open(word, "rb") as stream:
        return INLINE + stream.read().hex()


def _send_input(treadle: _socket.socket) -> None:
    try:
        while data := os.read(0, 1 << 16):
            treadle.sendall(data)
        treadle.shutdown(_socket.SHUT_WR)
    except OSError:  # the program has ended without reading it all
        return
