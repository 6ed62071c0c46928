"""Reads settings in layers. Later ones win, except that tables merge and lists of rules add up."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec
import tomli

from treadle.base.config.settings import Settings
from treadle.kernel.errors import ConfigError

EXPECTED = {str: "text in quotes", int: "a whole number", float: "a number", bool: "true or false"}

Layer = dict[str, Any]
MAX_FILE_BYTES = 1 << 20
ADDING_UP = {"allow", "ask", "deny", "allow_hosts", "deny_hosts", "writable_roots", "pass_env", "hooks"}
FIXED_AT_OPENING = ("mcp_servers", "sandbox_backend", "telemetry")
FROM_ENVIRONMENT = (
    "model", "effort", "profile", "sandbox", "sandbox_backend", "approval", "max_cost", "max_tokens", "max_steps",
)  # fmt: skip


def _read(value: Any, kind: Any, path: tuple[str, ...]) -> Any:
    import json  # noqa: PLC0415

    key, origin, parts = ".".join(path), get_origin(kind), get_args(kind)
    if origin in (Union, type(str | None)):
        return None if value is None else _read(value, parts[0], path)
    if origin is Literal:
        return _one_of(value, parts, f"`{key}` cannot be {json.dumps(value)}.")
    if origin is tuple:
        return [_read(entry, parts[0], path) for entry in (value if isinstance(value, list | tuple) else [value])]
    if origin is dict or (origin is None and issubclass(kind, msgspec.Struct)):
        if not isinstance(value, dict):
            raise ConfigError(f"`{key}` must be a table. Start one with the line [{key}]")
        if origin is None:
            return _section(value, kind, path)
        return {_read(name, parts[0], path): _read(entry, parts[1], (*path, name)) for name, entry in value.items()}
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError:
        raise ConfigError(f"`{key}` must be {_expected(kind)}, not {json.dumps(value)}.") from None


def _section(table: dict[str, Any], section: Any, path: tuple[str, ...]) -> dict[str, Any]:
    fields = {field.name: field for field in msgspec.structs.fields(section)}
    read = {}
    for written, value in table.items():
        problem = f"there is no setting `{'.'.join((*path, written))}`."
        if path and written not in fields and written in Settings.__struct_fields__:
            raise ConfigError(f"{problem} Move `{written}` above the first [table] line.")
        if (name := _one_of(written, fields, problem)) in read:
            raise ConfigError(f"`{'.'.join((*path, name))}` is set twice. Remove one.")
        read[name] = _read(value, fields[name].type, (*path, name))
    if missing := [name for name, field in fields.items() if field.required and name not in read]:
        raise ConfigError(f"`{'.'.join(path)}` needs `{missing[0]}`.")
    return read


def _one_of(written: Any, names: Iterable[str], problem: str) -> str:
    by_letters = {letters_of(name): name for name in names}
    if (letters := letters_of(str(written))) in by_letters:
        return by_letters[letters]
    from difflib import get_close_matches  # noqa: PLC0415

    if close := get_close_matches(letters, by_letters, 1):
        raise ConfigError(f"{problem} Did you mean `{by_letters[close[0]]}`?")
    raise ConfigError(f"{problem} Choose from: {', '.join(by_letters.values())}.")


def letters_of(name: str) -> str:
    """A name without its case and punctuation, so that `maxSteps` and `max-steps` are the same."""
    return "".join(filter(str.isalnum, name.casefold()))


def _expected(kind: Any) -> str:
    if get_origin(kind) is not Annotated:
        return EXPECTED[kind]
    plain, limits = get_args(kind)
    if plain is str:
        return "text that is not blank"
    bounds = (("above", limits.gt), ("at least", limits.ge), ("at most", limits.le))
    return f"{EXPECTED[plain]}, " + " and ".join(f"{word} {bound:,}" for word, bound in bounds if bound is not None)


def parsed_file(file: Path, parse: Callable[[str], Any], language: str, advice: str = "") -> Any:
    """What `parse` makes of a settings file. A missing file reads as an empty one."""
    try:
        with file.open(encoding="utf-8-sig") as stream:
            text = stream.read(MAX_FILE_BYTES + 1)
        if len(text) > MAX_FILE_BYTES:
            raise ConfigError(f"{file}: a settings file may hold at most 1 MiB.")
        return parse(text)
    except (FileNotFoundError, NotADirectoryError):
        return parse("")
    except UnicodeDecodeError:
        raise ConfigError(f"{file}: this is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:  # also a number too long to convert
        raise ConfigError(f"{file}: this is not valid {language}: {error}.{advice}") from None
    except OSError as error:
        raise ConfigError(f"{file}: {error.strerror}.") from None


def file_layer(file: Path) -> Layer:
    advice = ' A setting looks like: key = "text"'
    return dict(parsed_file(file, lambda text: checked(tomli.loads(text), str(file)), "TOML", advice))


def environment_layer() -> Layer:
    names = {key: f"TREADLE_{key.upper()}" for key in FROM_ENVIRONMENT}
    return merged(*(checked({key: os.environ[name]}, f"${name}") for key, name in names.items() if os.getenv(name)))


def thread_layer(changes: Mapping[str, Any]) -> Layer:
    """Settings for one thread. One that could not take effect there is refused."""
    layer = checked(changes, "Options")
    if whole := sorted(layer.keys() & {"providers", "other_agents"}):
        raise ConfigError(f"`{whole[0]}` belongs to the whole agent. Give it to `Agent`.")
    return layer


def checked(layer: Mapping[str, Any], source: str) -> Layer:
    """The layer as it is meant, or a `ConfigError` that names the source, the key and the likely fix."""
    plain: Layer = msgspec.to_builtins(dict(layer), enc_hook=str)
    with suppress(msgspec.ValidationError):
        msgspec.convert(plain, Settings, strict=False)
        return plain
    try:
        return _section(plain, Settings, ())
    except ConfigError as error:
        raise ConfigError(f"{source}: {error}") from None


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
