"""Recognises the commands that install packages. Which hosts they use is up to the user's own configuration."""

from treadle.base.shell.parser import Command
from treadle.policy.rules import HARMLESS, subcommand

_INSTALLS = {
    "pip": "install download wheel",
    "pipx": "install",
    "uv": "add sync lock pip",
    "poetry": "add install lock update",
    "pdm": "add install lock update",
    "pipenv": "install sync lock",
    "conda": "install create",
    "npm": "install i ci add update",
    "pnpm": "install i add update",
    "yarn": "install add upgrade",
    "bun": "install i add update",
    "cargo": "add fetch install update build",
    "go": "get install mod",
    "gem": "install",
    "bundle": "install update",
    "composer": "install require update",
    "dotnet": "restore add",
}


def is_install(command: Command) -> bool:
    program, words = subcommand(command)
    return bool(words) and words[-1] in _INSTALLS.get(program, "").split()


def prepares_install(command: Command) -> bool:
    """The usual company of an install, which has no use for the network."""
    words = command.words
    activates = words[0] in (".", "source") and words[-1].endswith("bin/activate")
    return (
        command.program in HARMLESS
        or activates
        or (command.program.startswith("python") and words[1:3] == ("-m", "venv"))
    )
