"""Reads settings as people type them, and explains what is still wrong."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec

from treadle.base.config.settings import Settings
from treadle.kernel.errors import ConfigError

EXPECTED = {str: "text in quotes", int: "a whole number", float: "a number", bool: "true or false"}


def proofread(layer: dict[str, Any], source: str) -> dict[str, Any]:
    try:
        return dict(_read(layer, Settings, ()))
    except ConfigError as error:
        raise ConfigError(f"{source}: {error}") from None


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
