"""Adds a server to a `config.toml` or removes one, and leaves the rest of the file as the user wrote it."""

from difflib import SequenceMatcher
from pathlib import Path

import msgspec
import tomli
import tomlkit
from tomlkit.items import InlineTable

from treadle.base.config.folders import write_private
from treadle.base.config.layers import file_layer
from treadle.base.config.settings import McpServer
from treadle.kernel.errors import ConfigError

TABLE = "mcp_servers"


def add_mcp_server(file: Path, name: str, server: McpServer) -> None:
    document = tomlkit.parse(text := _read(file))
    if name in (servers := document.get(TABLE, {})):
        raise ConfigError(f"{file} already has a server `{name}`. Remove it first, or choose another name.")
    entry = {key: value for key, value in msgspec.to_builtins(server).items() if value not in ({}, ())}
    if isinstance(servers, InlineTable):
        servers[name] = entry
        _write(file, document.as_string())
    else:  # only at the very end can a new table capture none of the user's keys
        _write(file, f"{text.rstrip()}\n\n{tomlkit.dumps({TABLE: {name: entry}})}".lstrip())


def remove_mcp_server(file: Path, name: str) -> None:
    document = tomlkit.parse(text := _read(file))
    if name not in (servers := document.get(TABLE, {})):
        raise ConfigError(f"{file} has no server `{name}`.")
    del servers[name]
    _write(file, _with_comments(text, document.as_string()))


def _read(file: Path) -> str:
    file_layer(file)  # a file that is already wrong gets the usual message, and is left alone
    return file.read_bytes().decode("utf-8-sig") if file.exists() else ""


def _write(file: Path, text: str) -> None:
    try:
        tomli.loads(text)
    except tomli.TOMLDecodeError:
        raise ConfigError(f"{file} is laid out in a way that this command cannot edit. Edit it by hand.") from None
    write_private(file.resolve(), text.encode())


def _with_comments(before: str, after: str) -> str:
    """`after` with the comments that a removed table took along, since they are usually about what comes next."""
    old, new, lines = before.splitlines(keepends=True), after.splitlines(keepends=True), []
    for action, start, end, new_start, new_end in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        if action == "delete":
            lines += [line for line in old[start:end] if line.lstrip().startswith("#")]
        lines += new[new_start:new_end]
    return "".join(lines)
