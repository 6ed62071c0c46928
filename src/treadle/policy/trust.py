"""A project's own settings do nothing until the user has trusted them, exactly as they are."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from treadle.base.config.folders import Folders, folder_key, write_private
from treadle.base.config.foreign import read_settings
from treadle.base.config.foreign.setup import Setup
from treadle.base.config.layers import file_layer, layered
from treadle.base.config.mcp import read_mcp_json
from treadle.base.config.settings import Settings
from treadle.base.shell.parser import parse
from treadle.kernel.errors import ConfigError

PROJECT_SETTINGS = (".treadle/config.toml", ".mcp.json")
"""A project's files that take effect only once it is trusted."""
SCRIPTS = ".treadle/hooks"
CODE = (".py", ".sh", ".js", ".cjs", ".mjs", ".ts", ".rb")
MAX_FILE_BYTES = 10 << 20


def needs_trust(workspace: Path) -> list[Path]:
    """The project's settings files, and the project's scripts that they run. Empty if it has no settings."""
    settings = [workspace / name for name in PROJECT_SETTINGS if (workspace / name).is_file()]
    read_settings(setup := Setup(workspace, workspace, trusted=True))
    scripts, running = {*(workspace / SCRIPTS).rglob("*")} if settings else set(), [*setup.granted.values()]
    for file in settings:
        with suppress(ConfigError):  # nothing runs from it, and whoever loads it reports what is wrong
            running.append(file_layer(file) if file.suffix == ".toml" else {"mcp_servers": read_mcp_json(file)[0]})
    for word in (word for layer in running for word in _command_words(layered(Settings(), layer))):
        # A leading variable, as in `$PROJECT_DIR/check.sh`, stands for the project.
        path = Path(os.path.normpath(workspace / (word.partition("/")[2] if word[:1] == "$" else word)))
        if path.is_relative_to(workspace) and os.path.isfile(path) and path.stat().st_size <= MAX_FILE_BYTES:
            scripts.add(path)
    # Beside Claude Code's hooks lie their logs and state, so there only code counts.
    scripts.update(path for path in (workspace / ".claude/hooks").rglob("*") if setup.granted and path.suffix in CODE)
    settings += sorted(setup.granted)
    return settings + sorted(path for path in scripts if os.path.isfile(path) and "__pycache__" not in path.parts)


def is_trusted(folders: Folders, workspace: Path) -> bool:
    """Whether `trust` was called for this project, and none of its files has changed since."""
    return _is_current(_record(folders, workspace), workspace)


def is_declined(folders: Folders, workspace: Path) -> bool:
    """Whether the user has said no to this project's files, as they are now."""
    return _is_current(_record(folders, workspace).with_suffix(".declined"), workspace)


def _is_current(record: Path, workspace: Path) -> bool:
    try:
        return record.read_bytes() == _present(workspace)
    except (OSError, ValueError, ConfigError):
        return False


def trust_warning(folders: Folders, workspace: Path) -> str:
    """What to tell the user if the project has settings that are ignored. Otherwise empty."""
    ignored = [name for name in PROJECT_SETTINGS if (workspace / name).is_file()]
    if not ignored or is_trusted(folders, workspace):
        return ""
    return (
        f"Ignoring this project's {' and '.join(ignored)}, which you have not trusted as it is now. "
        "Look it over, then run: treadle trust"
    )


def trust(folders: Folders, workspace: Path) -> None:
    write_private(_record(folders, workspace), _present(workspace))


def decline(folders: Folders, workspace: Path) -> None:
    write_private(_record(folders, workspace).with_suffix(".declined"), _present(workspace))


def distrust(folders: Folders, workspace: Path) -> None:
    _record(folders, workspace).unlink(missing_ok=True)


def trusted_folder(folders: Folders, original: Path, here: Path) -> Path:
    """Where one of the project's commands may start now: in a copy only while its scripts are the trusted ones."""
    if not is_trusted(folders, original):
        raise ConfigError("The project's settings or scripts have changed. Look them over, and run: treadle trust")
    return here if here == original or _digests(here) == _digests(original) else original


def _record(folders: Folders, workspace: Path) -> Path:
    return folders.data / "trust" / f"{folder_key(workspace)}.json"


def _present(workspace: Path) -> bytes:
    digests = {ascii(str(workspace / name)): digest for name, digest in _digests(workspace).items()}
    return msgspec.json.encode({"workspace": ascii(str(workspace)), "digests": digests, "version": 1})


def _digests(workspace: Path) -> dict[Path, str]:
    from hashlib import sha256  # noqa: PLC0415

    files = needs_trust(workspace)
    if large := next((file for file in files if file.stat().st_size > MAX_FILE_BYTES), None):
        raise ConfigError(f"{large} cannot be trusted: it is larger than 10 MiB.")
    return {file.relative_to(workspace): sha256(file.read_bytes()).hexdigest() for file in files}


def _command_words(settings: Settings) -> Iterator[str]:
    """The words that may name a project's scripts. Those run outside the sandbox, which can edit them."""
    for server in settings.mcp_servers.values():
        for word in (server.command or "", *server.args):
            yield from (word, os.path.join(server.cwd or "", word))
    for language in settings.language_servers.values():
        yield from (language.command, *language.args)
    for hook in (hook for hooks in settings.hooks.values() for hook in hooks):
        # The notes and logs that a hook names change all the time, and are not run.
        script = parse(hook.command)
        words = (word.replace('"', "") for command in (*script.commands, *script.reads) for word in command.words)
        yield from (word for word in words if not word.endswith((".md", ".log", ".jsonl")))
