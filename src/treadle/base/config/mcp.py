"""Reads a project's `.mcp.json`, and fills in the variables that a server's settings mention."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from treadle.base.config.layers import checked, letters_of, parsed_file
from treadle.base.config.settings import McpServer
from treadle.base.config.variables import filled
from treadle.base.secrets import secret_values
from treadle.kernel.errors import ConfigError

EXAMPLE = '{"mcpServers": {"NAME": {"command": "PROGRAM", "args": []}}}'
TABLES = ("mcpservers", "servers")
# Strings are matched too, so that what looks like a comment inside one stays.
STRING = r'("(?:[^"\\]|\\.)*+"?)'
COMMENT = STRING + r"|//[^\n]*|/\*.*?(?:\*/|\Z)"
LAST_COMMA = STRING + r"|,(?=\s*[}\]])"
TRANSPORTS = {"sse": "sse", "http": "http", "streamablehttp": "http"}
KEYS = {key: key for key in ("command", "args", "env", "cwd", "url", "headers", "transport", "enabled", "disabled")}
"""The keys that are read. Other clients' own are not, nor `timeout`, which is seconds to some and ms to others."""
KEYS |= {"serverurl": "url", "httpurl": "url", "type": "transport"}


def read_mcp_json(file: Path) -> dict[str, McpServer]:
    """The servers in a file as Claude Code, Cursor or VS Code write it."""
    table = parsed_file(file, parse_json, "JSON")
    if isinstance(table, dict):
        table = next((value for key, value in table.items() if letters_of(key) in TABLES), table)
    if not isinstance(table, dict) or not all(isinstance(entry, dict) for entry in table.values()):
        raise ConfigError(f"{file}: it must look like {EXAMPLE}")
    layer = checked({"mcp_servers": {name: server_entry(entry) for name, entry in table.items()}}, str(file))
    return msgspec.convert(layer["mcp_servers"], dict[str, McpServer], strict=False)


def expanded(server: McpServer, workspace: Path, env: Mapping[str, str] | None = None) -> McpServer:
    """The server with `${NAME}`, `${env:NAME}` and `${NAME:-default}` replaced from the environment.

    An argument keeps a name that only the server's own `env` sets. Programs such as `mcp-remote` fill that in
    themselves, so that a secret stays off their command line.
    """
    if bool(server.command) == bool(server.url):
        raise ConfigError("Give it either a `command` or a `url`.")
    variables = {"workspaceFolder": str(workspace), "CLAUDE_PROJECT_DIR": str(workspace), **os.environ, **(env or {})}
    fill = partial(filled, variables=variables)
    return replace(
        server,
        command=server.command and os.path.expanduser(fill(server.command)),
        args=tuple(fill(argument, keep=server.env) for argument in server.args),
        env={name: fill(text) for name, text in server.env.items()},
        cwd=str(workspace / os.path.expanduser(fill(server.cwd or ""))),
        url=server.url and fill(server.url),
        headers={name: fill(text) for name, text in server.headers.items()},
        client_secret=server.client_secret and fill(server.client_secret),
    )


def secrets_of(server: McpServer, workspace: Path) -> Iterator[tuple[str, str]]:
    """Each secret in a server's variables, headers, options and URL, with its name."""
    with suppress(ConfigError):  # it is reported when the server starts
        server = expanded(server, workspace)
    words = [*server.args, server.url or ""]
    pairs = [
        *server.env.items(),
        ("client_secret", server.client_secret or ""),
        *((name, value.rpartition(" ")[2]) for name, value in server.headers.items()),
        *((option.lstrip("-"), value) for option, value in pairwise(words) if re.fullmatch(r"-[\w-]+", option)),
        *(pair for word in words for pair in re.findall(r"(?:^-*|[?&])([\w-]+)(?:=|: *(?:Bearer )?)([^&\s]+)", word)),
        *(("URL", word) for word in words),
    ]
    for name, value in pairs:
        yield from secret_values({name: value})


def parse_json(text: str) -> Any:
    """JSON as people write it, with comments and last commas."""
    import json  # noqa: PLC0415

    for extra in (COMMENT, LAST_COMMA):
        text = re.sub(extra, lambda match: match[1] or "\n" * match[0].count("\n"), text, flags=re.DOTALL)
    return json.loads(text if text.strip() else "{}")


def server_entry(entry: dict[str, Any]) -> dict[str, Any]:
    """Another client's table for a server, under Treadle's keys."""
    known = {name: value for key, value in entry.items() if (name := KEYS.get(letters_of(key))) and value is not None}
    if str(known.pop("disabled", "")).casefold() in ("true", "1", "yes"):
        known["enabled"] = False
    if transport := TRANSPORTS.get(letters_of(str(known.pop("transport", "")))):
        known["transport"] = transport
    if isinstance(entry.get("oauth"), dict):
        oauth = {letters_of(key): value for key, value in entry["oauth"].items()}
        port = oauth.get("callbackport")
        callback = oauth.get("callbackurl") or (port and f"http://localhost:{port}/callback")
        known.update(client_id=oauth.get("clientid"), client_secret=oauth.get("clientsecret"), redirect_uri=callback)
    # A port or a flag is often written without quotes.
    if isinstance(arguments := known.get("args"), list):
        known["args"] = list(map(as_text, arguments))
    for key in ("env", "headers"):
        if isinstance(table := known.get(key), dict):
            known[key] = {name: as_text(value) for name, value in table.items()}
    return known


def as_text(value: Any) -> Any:
    return msgspec.json.encode(value).decode() if isinstance(value, int | float) else value
