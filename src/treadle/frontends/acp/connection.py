"""The way to the client. Sending never waits, so a client that has stopped reading cannot hold up a cancel."""

import threading
from collections.abc import Callable
from typing import BinaryIO

from treadle.base.jsonrpc import Peer
from treadle.frontends.acp.inbound import AboutRequest

BACKLOG = 1 << 20
"""The unsent bytes at which sessions stop relaying their events."""


class Connection(Peer):
    def __init__(self, stream: BinaryIO, on_broken: Callable[[], object]) -> None:
        super().__init__(self._queue, lambda id: self.notify("$/cancel_request", AboutRequest(id)))
        self._stream, self._on_broken = stream, on_broken
        self._unsent = bytearray()
        self._broken = False
        self._changed = threading.Condition()
        threading.Thread(target=self._write, name="acp writer", daemon=True).start()

    def wait_for_room(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: len(self._unsent) < BACKLOG or self._broken)

    def drain(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._unsent or self._broken, seconds)

    def _queue(self, message: bytes) -> None:
        with self._changed:
            self._unsent += message + b"\n"
            self._changed.notify_all()

    def _write(self) -> None:
        while not self._broken:
            with self._changed:
                self._changed.wait_for(lambda: self._unsent)
                data = self._unsent[:BACKLOG]
            try:
                self._stream.write(data)
                self._stream.flush()
            except OSError:
                self._broken = True
            with self._changed:
                del self._unsent[: len(data)]
                self._changed.notify_all()
        self._on_broken()
