"""Routes the connections of all of a thread's runners: it answers their brokers, and is their HTTP proxy."""

import errno
import ipaddress
import os
import re
import socket
from base64 import b64encode
from contextlib import ExitStack, closing, suppress
from functools import partial
from urllib.parse import SplitResult, unquote, urlsplit

from treadle.base import hosts
from treadle.base.access import Access
from treadle.base.config.folders import Folders
from treadle.base.web_ports import has_served
from treadle.kernel.errors import ToolError
from treadle.sandbox.network.command_network import CommandNetwork, Refused, connect_to_any
from treadle.sandbox.runner import listeners
from treadle.sandbox.runner.git_client import ORIGIN
from treadle.sandbox.runner.wire import Wire
from treadle.sandbox.runner_client import Runner, in_background

MAX_HEAD_BYTES = 1 << 16
_REPLACED = (b"host:", b"connection:", b"keep-alive:", b"proxy-")

PROXY = ("127.77.0.1", 3128)
"""The proxy's address for commands. Nothing listens: the broker diverts each connection, and says whose it is."""
_ROUTINE = ("/run/nscd/", "/run/systemd/", "/var/lib/sss/")
"""Sockets that the C library tries by itself, and does well without."""


def serve_proxy(client: socket.socket, network: CommandNetwork) -> None:
    with client, suppress(OSError):
        try:
            if network.serve_git and f" {ORIGIN}".encode() in client.recv(64, socket.MSG_PEEK):
                network.serve_git(client)
            else:
                network.splice(client, _open(client, network))
        except Refused as refusal:
            _reply(client, "403 Forbidden by the sandbox", str(refusal))
        except ValueError:
            _reply(client, "400 Bad Request", "This is the sandbox's HTTP proxy, and that is no request for one.")
        except OSError as error:
            _reply(client, "502 Bad Gateway", f"The host cannot be reached: {error}.")


def _open(client: socket.socket, network: CommandNetwork) -> socket.socket:
    """The connection to the host, with the client's request already passed on."""
    head, body = _read_head(client)
    request, *headers = head.split(b"\r\n")
    method, target, version = request.decode("ascii").split(" ")
    tunnel = method == "CONNECT"
    url = urlsplit(f"https://{target}" if tunnel else target)
    host, port = hosts.canonical(url.hostname or ""), url.port or (443 if tunnel else 80)
    if not re.fullmatch(r"[a-z0-9_.:-]{1,253}", host) or not (tunnel or url.scheme == "http"):
        raise ValueError
    network.admit(host, port)
    authority = hosts.join(host, port) if tunnel else url.netloc.rpartition("@")[2]
    path = url._replace(scheme="", netloc="", path=url.path or "/").geturl()
    lines = [f"Host: {authority}".encode()]
    if not tunnel:
        lines += [b"Connection: close", *(line for line in headers if not line.lower().startswith(_REPLACED))]
    if onward := _users_proxy(url.scheme, host):
        network.resolve(host, port, missing_ok=True)
        server = connect_to_any([onward.hostname or ""], onward.port or 80)
        path = authority if tunnel else f"http://{authority}{path}"
        if onward.username:
            login = unquote(f"{onward.username}:{onward.password or ''}")
            lines.append(b"Proxy-Authorization: Basic " + b64encode(login.encode()))
    else:
        server = connect_to_any(network.resolve(host, port), port)
    if tunnel and not onward:
        client.sendall(b"HTTP/1.1 200 Connection established\r\n\r\n")
    else:
        body = b"\r\n".join([f"{method} {path} {version}".encode(), *lines, b"", body])
    server.sendall(body)
    return server


def _users_proxy(scheme: str, host: str) -> SplitResult | None:
    """The user's own proxy for `host`, if any. Their network may have no other way out."""
    from urllib import request  # noqa: PLC0415 (slow, and most commands make no connection)

    proxies = request.getproxies_environment()
    address = proxies.get(scheme)
    if not address or host == hosts.LOCALHOST or request.proxy_bypass_environment(host, proxies):  # type: ignore[attr-defined]
        return None
    return urlsplit(address if "://" in address else f"http://{address}")


def _read_head(client: socket.socket) -> tuple[bytes, bytes]:
    data = b""
    while b"\r\n\r\n" not in data:
        if len(data) > MAX_HEAD_BYTES or not (piece := client.recv(MAX_HEAD_BYTES)):
            raise ValueError
        data += piece
    head, _, rest = data.partition(b"\r\n\r\n")
    return head, rest


def _reply(client: socket.socket, status: str, text: str) -> None:
    body = f"{text}\n".encode()
    head = f"HTTP/1.1 {status}\r\nContent-Type: text/plain\r\nContent-Length: {len(body)}\r\nConnection: close\r\n\r\n"
    client.sendall(head.encode() + body)


class ConnectionRouter:
    """Decides whether a command's connection goes direct, to the proxy, through a relay or nowhere."""

    def __init__(self, isolated: bool, folders: Folders) -> None:
        self._isolated, self._folders = isolated, folders
        self._own: set[str] = set()
        """The sockets on which the sandbox listens."""
        self._substitutes: dict[int, int] = {}
        """On the user's own loopback, the port that the sandbox uses in place of each that someone else had."""
        self.networks: dict[tuple[Runner, int], CommandNetwork] = {}
        """Each running command's network, by its runner and its command worker's process id."""

    def serve_broker(self, runner: Runner) -> None:
        def listen() -> None:
            with closing(runner.questions), suppress(OSError):
                while True:
                    words, (fd,) = runner.questions.receive()
                    in_background(self._answer, runner, Wire(fd), *words)

        in_background(listen)

    def _answer(self, runner: Runner, wire: Wire, pid: str, verb: str, host: str, port: str, *inodes: str) -> None:
        with closing(wire), suppress(OSError):
            if not (network := self.networks.get((runner, int(pid)))):
                wire.send(errno.EACCES)
            elif verb == "listen":
                self._own.update(inodes)
                if int(port) not in (0, *self._substitutes.values()):
                    network.listens(int(port), partial(self._publish, runner, network, host, int(port)))
                wire.send("")
            elif verb == "bind":
                wire.send(self._substitute(network, int(port)) or "direct")
            elif verb == "git":
                _change_protected(network, wire, host, port, *inodes)
            elif verb == "unix":
                wire.send("direct" if self._owns(inodes) else _refuse_socket(network, host))
            else:
                self._connect(network, wire, host.removeprefix("::ffff:"), int(port), inodes)

    def _owns(self, inodes: tuple[str, ...]) -> bool:
        return bool(inodes) and self._own.issuperset(inodes)

    def _substitute(self, network: CommandNetwork, port: int) -> int | None:
        """The port to bind in place of one that is taken. It stays the same, so that a restarted server keeps it."""
        tried = self._substitutes.get(port, port)
        if has_served(self._folders, tried) or not self._own.issuperset(listeners.on_port(tried)):
            with socket.create_server(("127.0.0.1", 0)) as spare:
                self._substitutes[port] = spare.getsockname()[1]
        if substitute := self._substitutes.get(port):
            network.listens(port, partial(network.opened, port, substitute))
        return substitute

    def _connect(self, network: CommandNetwork, wire: Wire, host: str, port: int, inodes: tuple[str, ...]) -> None:
        if (host, port) == PROXY:
            serve_proxy(_take_over(wire), network)
            return
        address = ipaddress.ip_address(host)
        local = address.is_loopback or address.is_unspecified
        if local and (moved := self._substitutes.get(port)) and self._owns(tuple(listeners.on_port(moved))):
            network.splice(_take_over(wire), connect_to_any([host, "127.0.0.1", "::1"], moved))
        elif local and self._owns(inodes):
            wire.send("direct")
        elif local and self._own.issuperset(listeners.on_port(port)):
            wire.send(errno.ECONNREFUSED)  # The user has nothing there either, so there is nothing to ask.
        elif not local and not network.lists(host, port):
            name = hosts.join(host, port)
            cause = f"The sandbox refused a direct connection to {name}, which only --allow-host {name} opens."
            network.refusal(cause, Access(hosts=frozenset({name})))
            wire.send(errno.ENETUNREACH)
        else:
            try:
                network.admit(hosts.LOCALHOST if local else host, port)
                server = connect_to_any([host], port)
            except (Refused, OSError):
                wire.send(errno.ECONNREFUSED)
                return
            with server:
                network.splice(_take_over(wire), server)

    def _publish(self, runner: Runner, network: CommandNetwork, host: str, port: int) -> None:
        """Open the same port on the user's loopback, or any other if something there has it."""
        outside = port
        if self._isolated:
            try:
                listener = socket.create_server(("127.0.0.1", 0 if has_served(self._folders, port) else port))
            except OSError:
                listener = socket.create_server(("127.0.0.1", 0))
            outside = listener.getsockname()[1]
            self._own.add(str(os.fstat(listener.fileno()).st_ino))
            network.serve(listener, partial(_forward, runner, network, host, port))
        network.opened(port, outside)


def _change_protected(network: CommandNetwork, wire: Wire, *change: str) -> None:
    try:
        if not network.change_protected:
            raise PermissionError
        fds = network.change_protected(*change)
    except OSError as error:
        wire.send(error.errno or errno.EACCES)
        return
    with ExitStack() as opened:
        for fd in fds:
            opened.callback(os.close, fd)
        wire.send("", fds=fds)


def _refuse_socket(network: CommandNetwork, path: str) -> int:
    if not path:
        return errno.ECONNREFUSED
    if not path.startswith(_ROUTINE):
        network.refusal(f"The sandbox refused the connection to the socket {path}.", Access(write=frozenset({path})))
    return errno.EACCES


def _take_over(wire: Wire) -> socket.socket:
    wire.send("relay")
    connection = socket.socket(fileno=wire.receive()[1][0])
    connection.setblocking(True)
    return connection


def _forward(runner: Runner, network: CommandNetwork, host: str, port: int, client: socket.socket) -> None:
    with client, suppress(OSError, ToolError):
        with runner.worker() as worker:
            _, (fd,) = worker.ask("socket", int(socket.AF_INET6 if ":" in host else socket.AF_INET))
        with socket.socket(fileno=fd) as server:
            server.connect((host, port))
            network.splice(client, server)
