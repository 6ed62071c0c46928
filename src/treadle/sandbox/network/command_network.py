"""One command's use of the network: which hosts it may reach, and the connections that are relayed for it."""

import socket
import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial

from treadle.base import hosts
from treadle.base.access import NOTHING, Access, Blocked
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import Cancelled
from treadle.sandbox.runner_client import alarm_of, in_background, ready

CONNECT_SECONDS = 30
MAX_RECORDED_REFUSALS = 20
MAX_PORTS = 64
AskHost = Callable[[str, int, CancelToken], bool]
"""Decides on a host that no setting or `Access` lists, while its connection waits. It is called once for each command
and host, on a worker of the proxy. The token flips when the command is closed. The user's machine is `localhost`."""
OnPort = Callable[[int, int], object]


class Refused(Exception):
    """A connection that the policy refuses. The message is for whoever reads the command's output."""


class CommandNetwork:
    """One command's use of the network. Its approvals and connections end with it."""

    def __init__(
        self,
        allowed: Collection[str],
        denies: Callable[[str, int], bool],
        ask: AskHost,
        blocked: list[Blocked],
        ports: dict[int, int],
        on_port: OnPort,
    ) -> None:
        self.ports = ports
        """Each of the command's ports that the user can reach, with its number on their loopback."""
        self._on_port = on_port
        self.ended = CancelToken()
        self.serve_git: Callable[[socket.socket], None] | None = None
        """Serves a connection that git makes to Treadle itself."""
        self.change_protected: Callable[..., list[int]] | None = None
        """Makes a change to a protected path for git, if the command has the git grant."""
        self._allowed, self._denies, self._ask, self._blocked = allowed, denies, ask, blocked
        self._answers: dict[tuple[str, int], bool] = {}
        self._asking = threading.Lock()
        self._unpublished: dict[int, Callable[[], None]] | None = {}
        self._publishing = threading.Lock()

    def listens(self, port: int, publish: Callable[[], None]) -> None:
        """Have `publish` called once this command is a background job, which it may be already."""
        with self._publishing:
            if self._unpublished is not None:
                self._unpublished[port] = publish
            elif port not in self.ports and len(self.ports) < MAX_PORTS:
                publish()

    def opened(self, port: int, outside: int) -> None:
        self.ports[port] = outside
        self._on_port(port, outside)

    def go_to_background(self) -> None:
        with self._publishing:
            waiting, self._unpublished = self._unpublished or {}, None
        if not self.ended.cancelled:
            for port, publish in waiting.items():
                self.listens(port, publish)

    def admit(self, host: str, port: int) -> None:
        """Judge a host by its name, asking if need be. Raises `Refused`."""
        name = hosts.join(host, port)
        covered = host != hosts.LOCALHOST and any(hosts.matches(pattern, host, port) for pattern in self._allowed)
        if self._denies(host, port):
            raise self.refusal(f"The sandbox refused the connection to {name}: that host is denied.")
        if hosts.is_private(host):
            self._require_listed(host, host, port)
        elif not (self.lists(host, port) or covered or self._answer(host, port)):
            raise self.refusal(f"The sandbox refused the connection to {name}: it was not approved.")

    def resolve(self, host: str, port: int, *, missing_ok: bool = False) -> list[str]:
        """Judge an admitted host's addresses. Connect to these and not to the name, whose meaning can change."""
        if host == hosts.LOCALHOST:
            return ["127.0.0.1", "::1"]
        try:
            addresses = [str(found[4][0]) for found in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)]
        except socket.gaierror:
            if missing_ok:
                return []
            raise
        for address in addresses:
            if self._denies(address, port):
                raise self.refusal(f"The sandbox refused the connection to {host}: its address {address} is denied.")
            if hosts.is_private(address):
                self._require_listed(host, address, port)
        return addresses

    def lists(self, host: str, port: int) -> bool:
        """Whether it is allowed by name, as a private address has to be."""
        return any("*" not in pattern and hosts.matches(pattern, host, port) for pattern in self._allowed)

    def refusal(self, cause: str, access: Access = NOTHING) -> Refused:
        blocked = Blocked(cause, access, final=not access)
        if blocked not in self._blocked and len(self._blocked) < MAX_RECORDED_REFUSALS:
            self._blocked.append(blocked)
        return Refused(cause)

    def splice(self, near: socket.socket, far: socket.socket) -> None:
        """Relay bytes until both directions have ended, or the command has. It closes both sockets."""
        with near, far, self.ended.on_cancel(partial(_shut, near, far)):
            back = in_background(_pump, far, near)
            _pump(near, far)
            back.join()

    def serve(self, listener: socket.socket, handle: Callable[[socket.socket], None]) -> None:
        """Hand each connection to `handle`, on a worker of its own, from now until the command ends."""

        def accept() -> None:
            # To shut the listener down frees its port at once on Linux, and the alarm wakes `accept` elsewhere.
            shut = self.ended.on_cancel(partial(_shut, listener))
            with suppress(Cancelled), listener, shut, alarm_of(self.ended) as alarm:
                while alarm not in ready([listener.fileno(), alarm]):
                    with suppress(OSError):
                        in_background(handle, listener.accept()[0])

        in_background(accept)

    def _require_listed(self, host: str, address: str, port: int) -> None:
        if not self.lists(address, port):
            name = hosts.join(hosts.canonical(address), port)
            cause = f"The sandbox refused {host}: {address} is a private address, which only --allow-host {name} opens."
            raise self.refusal(cause, Access(hosts=frozenset({name})))

    def _answer(self, host: str, port: int) -> bool:
        # A package manager opens many connections at once, and all of them wait for the one answer.
        if (key := (host, port)) not in self._answers:
            with self._asking, suppress(Cancelled):
                if key not in self._answers:
                    self._answers[key] = self._ask(host, port, self.ended)
        return self._answers.get(key, False)


def connect_to_any(addresses: list[str], port: int) -> socket.socket:
    for address in addresses[:-1]:
        with suppress(OSError):
            return connect_to_any([address], port)
    connection = socket.create_connection((addresses[-1], port), CONNECT_SECONDS)
    connection.settimeout(None)
    return connection


def _shut(*connections: socket.socket) -> None:
    for connection in connections:
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)


def _pump(source: socket.socket, sink: socket.socket) -> None:
    try:
        with suppress(OSError):  # It is already closed, or is a Unix socket.
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(1 << 17):
            sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_WR)
    except OSError:
        _shut(source, sink)
