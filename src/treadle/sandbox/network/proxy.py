"""An HTTP proxy: CONNECT for any protocol, and plain requests, one to a connection."""

import re
import socket
from base64 import b64encode
from contextlib import suppress
from urllib.parse import SplitResult, unquote, urlsplit

from treadle.base import hosts
from treadle.sandbox.network.command_network import CommandNetwork, Refused, connect_to_any

MAX_HEAD_BYTES = 1 << 16
_REPLACED = (b"host:", b"connection:", b"keep-alive:", b"proxy-")


def serve_proxy(client: socket.socket, network: CommandNetwork) -> None:
    with client, suppress(OSError):
        try:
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
