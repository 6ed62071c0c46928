"""`treadle acp`: serve an editor on stdin and stdout."""

import argparse
import os
import sys
import threading
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import BinaryIO

from treadle import Agent
from treadle.base.descriptors import allow_open_files
from treadle.frontends.acp.rpc import CLOSING_SECONDS, ClientPeer, Dispatcher
from treadle.frontends.acp.server import AcpServer
from treadle.frontends.cli import options as shared
from treadle.frontends.cli.exec import cancel_on_signals
from treadle.frontends.cli.models import login_main

OPEN_FILES = 10_240
"""The most open files that macOS allows. A desktop program may start with 256, which a few dozen threads use up."""


def parser() -> argparse.ArgumentParser:
    made = shared.parser("acp", "Serve an editor over the Agent Client Protocol, on stdin and stdout.")
    shared.add_settings(made)
    made.add_argument("--login", action="store_true", help="store a provider's key and exit; editors pass this")
    return made


def main(argv: list[str]) -> int:
    options = parser().parse_args(argv)
    if options.login:
        return login_main(["--cwd", options.cwd])
    settings = shared.given_settings(options)
    _serve(partial(Agent, interactive=True, personal=True, face="acp", **settings), options.cwd)
    return 0


def _serve(make_agent: Callable[[Path], Agent], folder: str) -> None:
    """Serve until the client goes away, or a signal comes."""
    allow_open_files(OPEN_FILES)
    incoming, outgoing = _take_streams()
    endings = SimpleQueue[None]()  # unlike an event, it is safe in a signal handler

    def listen() -> None:
        try:
            dispatcher.read(incoming)
        finally:
            endings.put(None)

    peer = ClientPeer(outgoing, lambda: endings.put(None))
    server = AcpServer(peer, make_agent, Path(folder))
    dispatcher = Dispatcher(peer, server.methods)
    with closing(server), closing(dispatcher):
        cancel_on_signals(lambda: endings.put(None))
        threading.Thread(target=listen, name="acp reader", daemon=True).start()
        endings.get()
    peer.drain(CLOSING_SECONDS)


def _take_streams() -> tuple[BinaryIO, BinaryIO]:
    """The protocol's two streams. From here on, whatever prints goes to stderr and whatever reads finds nothing."""
    streams = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return streams
