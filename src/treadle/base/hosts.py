"""Patterns for hosts: `example.com`, `*.example.com` or `*`, each with an optional `:port`."""

import re

LOCALHOST = "localhost"
_LOOPBACK_NAMES = (LOCALHOST, "127.0.0.1", "::1", "0.0.0.0", "::")


def canonical(host: str) -> str:
    host = host.strip("[]").lower().rstrip(".")
    return LOCALHOST if host in _LOOPBACK_NAMES else host


def split(pattern: str) -> tuple[str, int | None]:
    """A pattern's host and port. One that was pasted as a URL is understood too."""
    pattern = pattern.strip().rpartition("://")[2].partition("/")[0]
    host, colon, port = pattern.rpartition(":")
    if colon and port.isdecimal() and len(port) <= 5 and (":" not in host or host.endswith("]")):
        return canonical(host), int(port)
    return canonical(pattern), None


def join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def remote_address(url: str) -> tuple[str, str, int] | None:
    """The scheme, host and port of a remote. None if it is a path, or is not understood."""
    host = r"(?:[^/]*@)?(\w[\w.-]*|\[[\da-fA-F:.]+\])"
    if found := re.match(rf"(?:git\+)?(ssh|https?)://{host}(?::(\d{{1,5}}))?(/|$)", url):
        return found[1], found[2], int(found[3] or {"ssh": 22, "http": 80, "https": 443}[found[1]])
    return ("ssh", found[1], 22) if (found := re.match(rf"{host}:(?!//|:)", url)) else None


def matches(pattern: str, host: str, port: int) -> bool:
    """Whether `pattern` covers a host and port. `*.example.com` covers the names below `example.com` only."""
    wanted, wanted_port = split(pattern)
    host = canonical(host)
    named = wanted in (host, "*") or (wanted.startswith("*.") and host.endswith(wanted[1:]))
    return named and wanted_port in (None, port)


def is_private(host: str) -> bool:
    """Whether `host` is an address, and not one of the public internet."""
    import ipaddress  # noqa: PLC0415 (slow, and this module is loaded before the first request)

    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    if isinstance(address, ipaddress.IPv6Address):
        translated = address in ipaddress.ip_network("64:ff9b::/96")
        inner = ipaddress.IPv4Address(address.packed[12:]) if translated else address.ipv4_mapped or address.sixtofour
        address = inner or address
    return not address.is_global or address.is_multicast
