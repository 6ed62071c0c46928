"""Reads settings in layers. Later ones win, except that tables merge and lists of rules add up."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import tomli

from treadle.base.config.proofread import proofread
from treadle.base.config.settings import Settings
from treadle.kernel.errors import ConfigError

Layer = dict[str, Any]
MAX_FILE_BYTES = 1 << 20
ADDING_UP = {"allow", "ask", "deny", "allow_hosts", "deny_hosts", "writable_roots", "pass_env", "hooks"}
FIXED_AT_OPENING = ("mcp_servers", "sandbox_backend", "telemetry")
FROM_ENVIRONMENT = (
    "model", "effort", "profile", "sandbox", "sandbox_backend", "approval", "max_cost", "max_tokens", "max_steps",
)  # fmt: skip


def file_layer(file: Path) -> Layer:
    try:
        with file.open(encoding="utf-8-sig") as stream:
            text = stream.read(MAX_FILE_BYTES + 1)
        if len(text) > MAX_FILE_BYTES:
            raise ConfigError(f"{file}: a settings file may hold at most 1 MiB.")
        return checked(tomli.loads(text), str(file))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except UnicodeDecodeError:
        raise ConfigError(f"{file}: this is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:  # also a number too long to convert
        raise ConfigError(f'{file}: this is not valid TOML: {error}. A setting looks like: key = "text"') from None
    except OSError as error:
        raise ConfigError(f"{file}: {error.strerror}.") from None


def environment_layer() -> Layer:
    layer: Layer = {}
    for key in FROM_ENVIRONMENT:
        if value := os.environ.get(name := f"TREADLE_{key.upper()}"):
            layer |= checked({key: value}, f"${name}")
    return layer


def thread_layer(changes: Mapping[str, Any], *, opened: bool = False) -> Layer:
    """Settings for one thread. One that could not take effect there is refused."""
    layer = checked(changes, "Options")
    if "providers" in layer:
        raise ConfigError("`providers` belongs to the whole agent. Give it to `Agent`.")
    if opened and (key := next((key for key in FIXED_AT_OPENING if key in layer), None)):
        raise ConfigError(f"`{key}` is fixed when a thread opens. Give it to `agent.thread` or `agent.resume`.")
    return layer


def checked(layer: Mapping[str, Any], source: str) -> Layer:
    """The layer as it is meant, or a `ConfigError` that names the source, the key and the likely fix."""
    plain: Layer = msgspec.to_builtins(dict(layer), enc_hook=str)
    try:
        msgspec.convert(plain, Settings, strict=False)
    except msgspec.ValidationError:
        return proofread(plain, source)
    return plain


def layered(base: Settings, *layers: Layer) -> Settings:
    """The settings with each layer on top, in order."""
    return msgspec.convert(merged(msgspec.to_builtins(base), *layers), Settings, strict=False)


def merged(*layers: Layer) -> Layer:
    total: Layer = {}
    for layer in layers:
        total |= {key: _merge(total.get(key), value, add=key in ADDING_UP) for key, value in layer.items()}
    return total


def _merge(old: Any, new: Any, *, add: bool) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _merge(old.get(key), value, add=add) for key, value in new.items()}
    if add and old:
        return [*old, *(entry for entry in new if entry not in old)]
    return new
