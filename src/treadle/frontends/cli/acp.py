"""`treadle acp`: serve an editor on stdin and stdout."""

import argparse
import os
import threading
from contextlib import closing
from functools import partial
from pathlib import Path
from queue import SimpleQueue

from treadle import Agent
from treadle.frontends.acp.rpc import CLOSING_SECONDS, ClientPeer, Dispatcher
from treadle.frontends.acp.server import AcpServer
from treadle.frontends.cli import shared
from treadle.frontends.cli.exec import cancel_on_signals
from treadle.frontends.cli.models import login_command
from treadle.frontends.cli.options import flag, settings


@settings
@flag("--login", help="store a provider's key and exit; editors pass this")
def acp_command(options: argparse.Namespace) -> None:
    """Serve an editor over the Agent Client Protocol, on stdin and stdout."""
    if options.login:
        login_command(argparse.Namespace(cwd=options.cwd, provider=None, remove=False))
        return
    make_agent = partial(Agent, interactive=True, personal=True, face="acp", **shared.given_settings(options))
    incoming, outgoing = os.fdopen(os.dup(0), "rb"), shared.take_stdout()
    with open(os.devnull, "rb") as nothing:  # whatever else reads stdin must not take the protocol's bytes
        os.dup2(nothing.fileno(), 0)
    endings = SimpleQueue[None]()  # unlike an event, it is safe in a signal handler

    def listen() -> None:
        try:
            dispatcher.read(incoming)
        finally:
            endings.put(None)

    peer = ClientPeer(outgoing, lambda: endings.put(None))
    server = AcpServer(peer, make_agent, Path(options.cwd))
    dispatcher = Dispatcher(peer, server.methods)
    with closing(server), closing(dispatcher):
        cancel_on_signals(lambda: endings.put(None))
        threading.Thread(target=listen, name="acp reader", daemon=True).start()
        endings.get()
        server.detach()
    (draining := threading.Thread(target=peer.drain, daemon=True)).start()
    draining.join(CLOSING_SECONDS)  # the client may have stopped reading
