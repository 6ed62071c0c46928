"""What a server said on standard error before it failed."""

import os
import threading


class StderrTail:
    """Reads the stream to its end, so that the program never blocks on it, and keeps the last `size` bytes."""

    def __init__(self, stderr: int, size: int) -> None:
        self._tail = b""
        self._listener = threading.Thread(target=self._listen, args=(os.dup(stderr), size), name="stderr", daemon=True)
        self._listener.start()

    def text(self) -> str:
        """For a program that has ended. It waits briefly for what is still in the pipe."""
        self._listener.join(1)
        return self._tail.decode(errors="replace").strip()

    def _listen(self, stderr: int, size: int) -> None:
        with open(stderr, "rb", buffering=0) as stream:
            while data := stream.read(1 << 16):
                self._tail = (self._tail + data)[-size:]
