"""Answers the brokers' questions about sockets, for all the runners of a thread."""

import errno
import ipaddress
import os
import socket
from contextlib import closing, suppress
from functools import partial

from treadle.base import hosts
from treadle.base.access import Access
from treadle.kernel.errors import ToolError
from treadle.sandbox.network.command_network import CommandNetwork, Refused, connect_to_any
from treadle.sandbox.network.relay import in_background, serve, splice
from treadle.sandbox.runner import listeners
from treadle.sandbox.runner.wire import Wire
from treadle.sandbox.runner_client import Runner

PROXY = ("127.77.0.1", 3128)
"""Nothing listens here. The broker diverts a connection to it, which also tells whose it is."""
_ROUTINE = ("/run/nscd/", "/run/systemd/", "/var/lib/sss/")
"""The C library tries these sockets by itself, and does well without."""


class ConnectionRouter:
    def __init__(self, isolated: bool) -> None:
        self._isolated = isolated
        self._own: set[str] = set()
        """The sockets on which the sandbox listens."""
        self.visitors: dict[tuple[Runner, int], CommandNetwork] = {}
        """By runner and keeper."""

    def attend(self, runner: Runner) -> None:
        def listen() -> None:
            with closing(runner.questions), suppress(OSError):
                while True:
                    words, (fd,) = runner.questions.receive()
                    in_background(self._answer, runner, Wire(fd), *words)

        in_background(listen)

    def _answer(self, runner: Runner, wire: Wire, keeper: str, verb: str, host: str, port: str, *inodes: str) -> None:
        with closing(wire), suppress(OSError):
            if not (visitor := self.visitors.get((runner, int(keeper)))):
                wire.send(errno.EACCES)
            elif verb == "listen":
                self._own.update(inodes)
                if int(port):
                    visitor.listens(int(port), partial(self._publish, runner, visitor, host, int(port)))
                wire.send("")
            elif verb == "unix":
                wire.send("direct" if self._owns(inodes) else _refuse_socket(visitor, host))
            else:
                self._connect(visitor, wire, host.removeprefix("::ffff:"), int(port), inodes)

    def _owns(self, inodes: tuple[str, ...]) -> bool:
        return bool(inodes) and self._own.issuperset(inodes)

    def _connect(self, visitor: CommandNetwork, wire: Wire, host: str, port: int, inodes: tuple[str, ...]) -> None:
        if (host, port) == PROXY:
            serve_proxy(_take_over(wire), visitor)
            return
        address = ipaddress.ip_address(host)
        local = address.is_loopback or address.is_unspecified
        if local and self._owns(inodes):
            wire.send("direct")
        elif local and self._own.issuperset(listeners.on_port(port)):
            wire.send(errno.ECONNREFUSED)  # The user has nothing there either, so there is nothing to ask.
        elif not local and not visitor.lists(host, port):
            name = hosts.join(host, port)
            cause = f"The sandbox refused a direct connection to {name}, which only --allow-host {name} opens."
            visitor.refusal(cause, Access(hosts=frozenset({name})))
            wire.send(errno.ENETUNREACH)
        else:
            try:
                visitor.admit(hosts.LOCALHOST if local else host, port)
                server = connect_to_any([host], port)
            except (Refused, OSError):
                wire.send(errno.ECONNREFUSED)
                return
            with server:
                splice(_take_over(wire), server, visitor)

    def _publish(self, runner: Runner, visitor: CommandNetwork, host: str, port: int) -> None:
        """Open the same port on the user's loopback, unless something of theirs has it."""
        if self._isolated:
            try:
                listener = socket.create_server(("127.0.0.1", port))
            except OSError:
                return
            self._own.add(str(os.fstat(listener.fileno()).st_ino))
            serve(listener, visitor, partial(_forward, runner, visitor, host, port))
        visitor.ports.append(port)


def serve_proxy(client: socket.socket, visitor: CommandNetwork) -> None:
    from treadle.sandbox.network.proxy import handle

    handle(client, visitor)


def _refuse_socket(visitor: CommandNetwork, path: str) -> int:
    if not path:
        return errno.ECONNREFUSED
    if not path.startswith(_ROUTINE):
        visitor.refusal(f"The sandbox refused the connection to the socket {path}.", Access(write=frozenset({path})))
    return errno.EACCES


def _take_over(wire: Wire) -> socket.socket:
    wire.send("relay")
    connection = socket.socket(fileno=wire.receive()[1][0])
    connection.setblocking(True)
    return connection


def _forward(runner: Runner, visitor: CommandNetwork, host: str, port: int, client: socket.socket) -> None:
    with client, suppress(OSError, ToolError):
        with runner.line() as line:
            _, (fd,) = line.ask("socket", int(socket.AF_INET6 if ":" in host else socket.AF_INET))
        with socket.socket(fileno=fd) as server:
            server.connect((host, port))
            splice(client, server, visitor)
