"""Carries one message a line, and ends the program when the client goes away."""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from queue import SimpleQueue
from typing import BinaryIO

from treadle import Agent
from treadle.base.descriptors import allow_open_files
from treadle.base.jsonrpc import INVALID_REQUEST, Peer, RpcError
from treadle.frontends.acp.connection import Connection
from treadle.frontends.acp.dispatch import LAST_WORDS, Dispatcher
from treadle.frontends.acp.server import Server
from treadle.frontends.cli.exec import cancel_on_signals

LONGEST_MESSAGE = 100 << 20
OPEN_FILES = 10_240
"""The most that macOS allows. A desktop program may start with 256, which a few dozen threads use up."""


def serve(make_agent: Callable[[Path], Agent], folder: str) -> None:
    allow_open_files(OPEN_FILES)
    incoming, outgoing = _take_streams()
    endings = SimpleQueue[None]()  # unlike an event, it is safe in a signal handler

    def listen() -> None:
        try:
            _read(incoming, peer, dispatcher)
        finally:
            endings.put(None)

    peer = Connection(outgoing, lambda: endings.put(None))
    server = Server(peer, make_agent, Path(folder))
    dispatcher = Dispatcher(peer, server.methods)
    with closing(server), closing(dispatcher):
        cancel_on_signals(lambda: endings.put(None))
        threading.Thread(target=listen, name="acp reader", daemon=True).start()
        endings.get()
    peer.drain(LAST_WORDS)


def _take_streams() -> tuple[BinaryIO, BinaryIO]:
    """From here on, whatever prints goes to stderr, and whatever reads finds nothing: child processes too."""
    streams = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return streams


def _read(incoming: BinaryIO, peer: Peer, dispatcher: Dispatcher) -> None:
    while line := incoming.readline(LONGEST_MESSAGE + 1):
        if len(line) > LONGEST_MESSAGE:
            peer.respond(None, RpcError(INVALID_REQUEST, f"A message may hold {LONGEST_MESSAGE >> 20} MB."))
            while line and not line.endswith(b"\n"):
                line = incoming.readline(1 << 20)
        elif not line.isspace() and (frame := peer.receive(line.removeprefix(b"\xef\xbb\xbf"))):
            dispatcher.take(frame)
