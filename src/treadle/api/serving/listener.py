"""An open thread's socket. What serves it loads with the first client, since most threads never have one."""

from __future__ import annotations

import _socket
import os
import threading
import time
from typing import TYPE_CHECKING

from treadle.journal import presence
from treadle.kernel.hooks import TurnHooks
from treadle.kernel.turn import Turn
from treadle.runtime.thread import ThreadContext

if TYPE_CHECKING:
    from treadle.api.serving.server import Server
    from treadle.api.thread import Thread


class Listener(TurnHooks):
    def __init__(self, context: ThreadContext) -> None:
        self._context = context
        self._socket: _socket.socket | None = None
        self._server: Server | None = None
        self._lock = threading.Lock()
        self._released = False

    def listen(self, thread: Thread) -> None:
        """Take clients for `thread`, if it is saved. Only a host cannot do without."""
        self._thread = thread
        try:
            if thread.journal_path:
                self._socket = presence.listen(thread.journal_path)
                threading.Thread(target=self._accept, args=(self._socket,), name="listener", daemon=True).start()
        except OSError as error:
            if self._context.agent.hosted:
                raise
            self._context.warn(f"No other process can attach to this thread, or see it run: {error}")

    @property
    def server(self) -> Server:
        from treadle.api.serving.server import Server

        with self._lock:
            self._server = self._server or Server(self._thread, self._context)
            return self._server

    def before_turn(self, turn: Turn) -> None:
        if self._released:
            self._released = False
            self.listen(self._thread)

    def release(self) -> None:
        self._released |= bool(self._socket)
        self.close()

    def close(self) -> None:
        state, journal = self._context.state, self._context.journal_path
        listening, self._socket = self._socket, None
        if journal and listening:
            if (wake := presence.connect(journal, blocking=False)) is not None:
                os.close(wake)
            failed = self._context.agent.hosted and state.last_stop not in ("end_turn", "cancelled")
            presence.leave(journal, needs_person=bool(state.turn_id or state.queued or failed))

    def _accept(self, listening: _socket.socket) -> None:
        while self._socket is listening:
            try:
                descriptor, _ = listening._accept()  # type: ignore[attr-defined]
                if self._socket is listening:
                    self.server.serve(descriptor)
                else:
                    os.close(descriptor)
            except (OSError, RuntimeError):  # out of descriptors or workers, which may pass
                time.sleep(0.1)
        listening.close()
