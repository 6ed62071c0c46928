"""A project's own settings do nothing until the user has trusted them, exactly as they are."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from treadle.config.folders import Folders, folder_key, write_private
from treadle.kernel.errors import ConfigError

SETTINGS = (".treadle/config.toml", ".mcp.json")
SCRIPTS = ".treadle/hooks"
LARGEST_FILE = 10 << 20


class _Trusted(msgspec.Struct, frozen=True):
    workspace: str
    digests: dict[str, str]
    version: int = 1


def needs_trust(workspace: Path) -> list[Path]:
    """The project's settings files, and the project's scripts that they run. Empty if it has no settings."""
    settings = [workspace / name for name in SETTINGS if (workspace / name).is_file()]
    if not settings:
        return []
    scripts = {*(workspace / SCRIPTS).rglob("*"), *(path for file in settings for path in _named_in(file, workspace))}
    return settings + sorted(path for path in scripts if os.path.isfile(path) and "__pycache__" not in path.parts)


def is_trusted(folders: Folders, workspace: Path) -> bool:
    """Whether `trust` was called for this project, and none of its files has changed since."""
    try:
        return msgspec.json.decode(_record(folders, workspace).read_bytes(), type=_Trusted) == _present(workspace)
    except (OSError, ValueError, ConfigError):
        return False


def trust(folders: Folders, workspace: Path) -> None:
    write_private(_record(folders, workspace), msgspec.json.encode(_present(workspace)))


def distrust(folders: Folders, workspace: Path) -> None:
    _record(folders, workspace).unlink(missing_ok=True)


def _record(folders: Folders, workspace: Path) -> Path:
    return folders.data / "trust" / f"{folder_key(workspace)}.json"


def _present(workspace: Path) -> _Trusted:
    from hashlib import sha256

    digests = {ascii(str(file)): sha256(_contents(file)).hexdigest() for file in needs_trust(workspace)}
    return _Trusted(ascii(str(workspace)), digests)


def _contents(file: Path) -> bytes:
    if file.stat().st_size > LARGEST_FILE:
        raise ConfigError(f"{file} cannot be trusted: it is larger than 10 MiB.")
    return file.read_bytes()


def _named_in(file: Path, workspace: Path) -> Iterator[Path]:
    """The files of the project that its hooks and servers name. They run outside the sandbox, which can edit them."""
    import shlex
    import tomllib

    with suppress(OSError, ValueError, RecursionError, ConfigError):  # whoever loads the file reports what is wrong
        text = _contents(file).decode("utf-8-sig")
        for command in _commands(tomllib.loads(text) if file.suffix == ".toml" else msgspec.json.decode(text)):
            with suppress(ValueError):
                for word in (command, *shlex.split(command)):
                    # A leading variable, as in `$PROJECT_DIR/check.sh`, stands for the project.
                    path = Path(os.path.normpath(workspace / (word.partition("/")[2] if word[:1] == "$" else word)))
                    if path.is_relative_to(workspace) and os.path.isfile(path) and path.stat().st_size <= LARGEST_FILE:
                        yield path


def _commands(value: object, key: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _commands(inner, name)
    elif isinstance(value, list):
        for inner in value:
            yield from _commands(inner, key)
    elif isinstance(value, str) and key in ("command", "args"):
        yield value
