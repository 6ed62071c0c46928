"""`treadle web` serves the page, and prints the address that lets its owner in."""

import argparse
import re
import socket
import sys
import threading
import webbrowser
from contextlib import ExitStack
from urllib.parse import urlsplit

from treadle import ConfigError
from treadle.base.web_ports import reserved, web_folder
from treadle.frontends.cli import shared
from treadle.frontends.cli.options import flag, option

LOOPBACK, PORT = "127.0.0.1", 7433


@option("--port", type=int, default=PORT, metavar="N", help=f"{PORT} by default; 0 picks a free one")
@flag("--no-open", help="do not open a browser")
@flag("--revoke", help="sign every browser out, void the address, and exit")
def web_command(options: argparse.Namespace) -> None:
    """Serve a private page to watch, answer, review and undo threads from a browser."""
    import segno

    from treadle.frontends.web.guard import Guard, Secret
    from treadle.frontends.web.server import serve

    with shared.open_agent(options, "web") as agent, ExitStack() as held:
        secret = Secret(web_folder(agent.folders) / "secret")
        if options.revoke:
            secret.renew()
            shared.note("Every browser is signed out. Start `treadle web` again for the new address.")
            return
        public = _public_origin(agent.settings.web_address)
        port = (listener := held.enter_context(_listen(options.port))).getsockname()[1]
        origins = [f"http://{LOOPBACK}:{port}", f"http://localhost:{port}", *filter(None, [public])]
        addresses = [(url.hostname or "", url.port or 443) for url in map(urlsplit, origins)]
        held.enter_context(reserved(agent.folders, addresses, port))
        guard = Guard(secret, origins)
        print(f"{origins[0]}/?secret={secret.read()}", flush=True)
        if public:
            print(for_phone := f"{public}/?secret={secret.read()}", flush=True)
            segno.make(for_phone).terminal(sys.stderr, compact=True)
        shared.note("Whoever has this address can run commands as you. Ctrl+C ends the page, and threads go on.")
        if not options.no_open:
            threading.Thread(target=webbrowser.open, args=[f"{origins[0]}/?secret={guard.ticket}"], daemon=True).start()
        serve(agent, guard, listener)


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server((LOOPBACK, port))
    except (OSError, OverflowError) as error:
        raise ConfigError(f"Cannot listen on port {port}: {error}. Choose another with --port.") from None


def _public_origin(address: str | None) -> str:
    origin = (address or "").strip().lower().removesuffix("/").removesuffix(":443")
    if origin and not re.fullmatch(r"https://[a-z0-9.-]+(:[1-5]?\d{1,4})?", origin):
        raise ConfigError(f"`web_address` must be an HTTPS address with no path, like https://box.example: {address}")
    return origin
