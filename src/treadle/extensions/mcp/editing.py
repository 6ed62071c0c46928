"""Adds a server to a `config.toml` or removes one, and leaves the rest of the file as the user wrote it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from difflib import SequenceMatcher
from pathlib import Path

import msgspec
import tomlkit
from tomlkit.items import InlineTable

from treadle.config.folders import write_private
from treadle.config.layers import file_layer
from treadle.config.settings import McpServer
from treadle.kernel.errors import ConfigError

TABLE = "mcp_servers"


def add_mcp_server(file: Path, name: str, server: McpServer) -> None:
    with _editing(file) as document:
        servers = document.setdefault(TABLE, tomlkit.table(is_super_table=True))
        if name in servers:
            raise ConfigError(f"{file} already has a server `{name}`. Remove it first, or choose another name.")
        entry = tomlkit.inline_table() if isinstance(servers, InlineTable) else tomlkit.table()
        for key, value in msgspec.to_builtins(server).items():
            if isinstance(value, dict):
                entry[key] = tomlkit.inline_table()
                entry[key].update(value)
            elif value:
                entry[key] = value
        servers[name] = entry


def remove_mcp_server(file: Path, name: str) -> None:
    with _editing(file) as document:
        if name not in (servers := document.get(TABLE, {})):
            raise ConfigError(f"{file} has no server `{name}`.")
        del servers[name]


@contextmanager
def _editing(file: Path) -> Iterator[tomlkit.TOMLDocument]:
    file_layer(file)  # a file that is already wrong gets the usual message, and is left alone
    file, text = file.resolve(), ""
    with suppress(FileNotFoundError):
        text = file.read_bytes().decode("utf-8-sig")
    document = tomlkit.parse(text)
    yield document
    write_private(file, _with_comments(text, document.as_string()).encode())


def _with_comments(before: str, after: str) -> str:
    """A removed table takes the comments below it along, though they are usually about what comes next."""
    old, new, lines = before.splitlines(keepends=True), after.splitlines(keepends=True), []
    for action, start, end, new_start, new_end in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        if action == "delete":
            lines += [line for line in old[start:end] if line.lstrip().startswith("#")]
        lines += new[new_start:new_end]
    return "".join(lines)
