"""MCP servers as other clients write and list them, and the variables that a server's settings mention."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from treadle.base.config.layers import Layer, checked, letters_of, parsed_file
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
TRANSPORTS = {"stdio": None, "sse": "sse", "http": "http", "streamablehttp": "http"}
KEYS = {key: key for key in ("command", "args", "env", "cwd", "url", "headers", "transport", "enabled", "disabled")} | {
    "serverurl": "url", "httpurl": "url", "type": "transport", "tooltimeoutsec": "timeout",
    "enabledtools": "tools", "includetools": "tools", "disabledtools": "without", "excludetools": "without",
    "oauthclientid": "client_id", "oauthclientsecret": "client_secret",
    "oauthcallbackurl": "redirect_uri", "oauthcallbackport": "port",
}  # fmt: skip
"""The keys that are read, by their letters. `timeout` is not, since it is seconds to some clients and ms to others."""
HARMLESS = ("description", "alwaysallow", "autoapprove", "alwaysload", "timeout", "startuptimeoutsec")
"""The keys without which a server works as well, and no less safely."""


class ServerEntry(NamedTuple):
    """Another client's table for a server."""

    settings: Layer
    """What it says, under Treadle's keys."""
    unused: dict[str, bool]
    """Each key that has no effect, and whether the user must hear of it."""


class ListedServer(msgspec.Struct, frozen=True, rename="camel", forbid_unknown_fields=True):
    """An entry of Claude Code's `allowedMcpServers` or `deniedMcpServers`."""

    server_name: str = ""
    server_command: tuple[str, ...] = ()
    server_url: str = ""

    def matches(self, name: str, server: McpServer) -> bool:
        if self.server_url:
            scheme, host, path, query = _url_parts(server.url or "")
            parts = zip((scheme, host, path or "/", query), _url_parts(self.server_url), strict=True)
            # Part by part, so that a star in the host cannot match into the path.
            return bool(server.url) and all(fnmatchcase(part, glob.replace("[", "[[]") or "*") for part, glob in parts)
        if self.server_command:
            return self.server_command == (server.command, *server.args)
        return self.server_name == name


class ServerLists(msgspec.Struct):
    """Claude Code's lists of servers, each by its file. With no list of allowed ones, any is allowed."""

    allowed: dict[Path, list[ListedServer]] = {}
    denied: dict[Path, list[ListedServer]] = {}
    managed_only: bool = False

    def refusal(self, name: str, server: McpServer, workspace: Path, env: Mapping[str, str]) -> str:
        """Why a server may not be used, if it may not."""
        if not (server.enabled and (self.allowed or self.denied)):
            return ""
        with suppress(ConfigError):  # it then cannot start either
            server = expanded(server, workspace, env)
        for file, entries in self.denied.items():
            if any(entry.matches(name, server) for entry in entries):
                return f"The MCP server `{name}` is not used: it is in `deniedMcpServers` of {file}."
        entries = [entry for listed in self.allowed.values() for entry in listed]
        # Anyone can choose a name, so one counts only where no entry says what a server of this kind must be.
        exact = [entry for entry in entries if (entry.server_url if server.url else entry.server_command)]
        if not self.allowed or any(entry.matches(name, server) for entry in exact or entries):
            return ""
        return f"The MCP server `{name}` is not used: it is not in `allowedMcpServers` of {next(iter(self.allowed))}."


def _url_parts(url: str) -> tuple[str, str, str, str]:
    """The scheme, the host with any unusual port, the path and the query, of a URL or a pattern for one."""
    scheme, host, path, query = re.findall(r"(?:([^:/]*)://)?(?:[^/?#]*@)?([^/?#]*)([^?#]*)\??([^#]*)", url.strip())[0]
    return scheme.lower(), re.sub(r"\.(?=:|$)|:(80|443)$", "", host.lower()), path, query


def read_mcp_json(file: Path) -> tuple[dict[str, McpServer], dict[str, bool]]:
    """The servers in a file as Claude Code, Cursor or VS Code write it, and the `unused` keys of them all."""
    table = parsed_file(file, parse_json, "JSON")
    if isinstance(table, dict):
        table = next((value for key, value in table.items() if letters_of(key) in TABLES), table)
    if not isinstance(table, dict) or not all(isinstance(entry, dict) for entry in table.values()):
        raise ConfigError(f"{file}: it must look like {EXAMPLE}")
    entries = {name: server_entry(name, entry) for name, entry in table.items()}
    layer = checked({"mcp_servers": {name: entry.settings for name, entry in entries.items()}}, str(file))
    unused = {key: matters for entry in entries.values() for key, matters in entry.unused.items()}
    return msgspec.convert(layer["mcp_servers"], dict[str, McpServer], strict=False), unused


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


def server_entry(name: str, table: Layer) -> ServerEntry:
    if isinstance(oauth := table.get("oauth"), dict):
        table = table | {"oauth": None} | {f"oauth.{key}": value for key, value in oauth.items()}
    known, unknown = Layer(), []
    for key, value in table.items():
        own = KEYS.get(letters_of(key))
        if own == "transport" and letters_of(str(value)) in TRANSPORTS:
            known[own] = TRANSPORTS[letters_of(str(value))]
        elif own and own != "transport" and value is not None:
            known[own] = value
        elif value not in (None, "", [], {}):
            unknown.append(key)
    if str(known.pop("disabled", "")).casefold() in ("true", "1", "yes"):
        known["enabled"] = False
    if port := known.pop("port", None):
        known.setdefault("redirect_uri", f"http://localhost:{str(port).removesuffix('.0')}/callback")
    if without := known.pop("without", None):
        known["tools"] = [*_as_list(known.get("tools", "*")), *(f"!{tool}" for tool in _as_list(without))]
    # A port or a flag is often written without quotes.
    if isinstance(arguments := known.get("args"), list):
        known["args"] = list(map(as_text, arguments))
    for key in ("env", "headers"):
        if isinstance(values := known.get(key), dict):
            known[key] = {name: as_text(value) for name, value in values.items()}
    runs = known.get("enabled") is not False
    return ServerEntry(
        known, {f"`{key}` of server {name}": runs and letters_of(key) not in HARMLESS for key in unknown}
    )


def as_text(value: Any) -> Any:
    return msgspec.json.encode(value).decode() if isinstance(value, int | float) else value


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
