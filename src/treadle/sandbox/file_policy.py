"""The one file policy: from a thread's place, mode and grants to the rules that a backend enforces."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

from msgspec import Struct

from treadle.base.access import Access
from treadle.base.config.folders import PACKAGE_FOLDER, Folders
from treadle.base.config.settings import SandboxMode, Settings
from treadle.base.secret_files import SECRET_FILE
from treadle.base.secrets import CREDENTIALS, KnownSecrets
from treadle.sandbox.home import OpenPaths, at_home, closed_folders
from treadle.sandbox.protected_paths import controls_of, controls_outside, metadata_of
from treadle.sandbox.runner.rules import HIDE, LOGIN_FILES, READ, STAND_IN, WRITE, Rules, within
from treadle.sandbox.stand_ins import SecretFile

PROJECT_SETTINGS = (
    ".treadle", ".mcp.json", ".claude/settings.json", ".claude/settings.local.json", ".claude/hooks", ".codex",
)  # fmt: skip
_START_UP = (
    ".bashrc", ".bash_profile", ".profile", ".zshrc", ".zshenv", ".zprofile", ".config/fish", ".gitconfig",
    ".config/git/config", ".npmrc", ".claude/settings.json", ".claude/hooks", ".claude/plugins", ".codex/config.toml",
)  # fmt: skip
"""Files that run outside the sandbox. A writable home folder does not cover them, but a grant that names one does."""
_HOOKS = ("pre-commit", "commit-msg", "prepare-commit-msg", "pre-push")
_FOR_THE_MODEL = ("skills", "AGENTS.md")
"""What the user keeps among Treadle's settings for the model to read and run."""


class SandboxTerms(Protocol):
    """The folders and settings that a sandbox follows. The mode and the settings are read afresh at each use."""

    cwd: Path
    workspace: Path
    originals: tuple[Path, ...]
    folders: Folders
    skill_folders: tuple[str, ...]
    settings: Settings
    secrets: KnownSecrets

    @property
    def sandbox_mode(self) -> SandboxMode: ...


class PolicySpec(Struct, frozen=True):
    """All that decides the rules, except for what is on the disk."""

    workspace: str
    roots: tuple[str, ...]
    """The workspace and the extra roots."""
    read_only: bool
    access: Access
    originals: tuple[str, ...] = ()
    """Those of which the workspace is a copy or worktree. Their secrets stay hidden, and no git grant opens them."""
    login: bool = False
    """Whether a login shell runs under Landlock. It complains of a closed profile, unless the broker hides that."""


class Found(Struct, frozen=True):
    """What is on the disk that decides the rules."""

    roots: Sequence[str]
    """The folders that can be written, and their originals."""
    repositories: Sequence[tuple[str, str]]
    """Each `.git` in them, with the root in which it was found."""
    home: OpenPaths
    secrets: Mapping[str, SecretFile]
    """The files of projects that hold secrets, which the `.env` grant opens."""
    settings: Mapping[str, SecretFile]
    """Those of tools, which only a grant that names one opens."""
    manifests: frozenset[str]
    """The names of the files in projects that show which build tools they use."""


def lay_out(spec: PolicySpec, found: Found, private: Sequence[str], scratch: str) -> Rules:
    """The rules for `spec`, where `private` are Treadle's own folders. Each step overrules those before it."""
    rules = Rules(scratch, {})
    _set_base(rules, spec, private)
    granted = _add_grants(rules, spec.access, private)
    _open_home(rules, found.home)
    protected = [f"{root}/{name}" for root in (*spec.roots, *spec.originals) for name in PROJECT_SETTINGS]
    protected += (path for path in users_programs() if path not in spec.access.write or path == PACKAGE_FOLDER)
    for dot_git, root in found.repositories:
        protected += _add_repository(rules, spec, dot_git, root)
    _protect(rules, protected, spec.roots, granted)
    _hide_secrets(rules, spec.access, found)
    if spec.login:
        rules.modes |= {path: HIDE for path in at_home(LOGIN_FILES) if os.path.exists(path) and _closed(rules, path)}
    if rules.mode(scratch) != READ:
        rules.modes[scratch] = READ
    rules.modes[f"{scratch}/tmp"] = WRITE
    return rules


def self_starting(rules: Rules) -> list[str]:
    """The protected paths in writable folders whose contents would run outside the sandbox with nobody asked."""
    names = {path: os.path.basename(path) for path in rules.having(READ) if rules.mode(os.path.dirname(path)) == WRITE}
    idle = tuple(f"/{name}" for name in (*PROJECT_SETTINGS, ".git"))
    return [path for path, name in names.items() if not path.endswith(idle) and not re.fullmatch(SECRET_FILE, name)]


def _set_base(rules: Rules, spec: PolicySpec, private: Sequence[str]) -> None:
    modes = rules.modes
    if (home := closed_folders()[0]) != "/" and not within(home, *spec.roots):
        modes[home] = HIDE
    modes |= dict.fromkeys([*map(os.path.realpath, at_home(CREDENTIALS)), *private], HIDE)
    modes |= {root: READ if spec.read_only else WRITE for root in spec.roots if root not in private}
    # Whoever reaches a thread's socket can answer its prompts, so not even a root opens one.
    modes |= {root: HIDE for root in spec.roots if any(within(root, f"{folder}/sockets") for folder in private)}
    for path in (f"{folder}/{name}" for folder in private for name in _FOR_THE_MODEL):
        if os.path.exists(path) and not os.path.islink(path):
            modes[path] = READ
    modes |= {original: READ for original in spec.originals if rules.mode(original) == READ or _closed(rules, original)}


def _closed(rules: Rules, path: str) -> bool:
    """Whether `path` is hidden only because nothing has opened it."""
    return rules.mode(path) == HIDE and rules.governing(path) in closed_folders()


def _open_home(rules: Rules, home: OpenPaths) -> None:
    projects = closed_folders()[1]
    if _closed(rules, projects) and os.path.dirname(projects) in home.readable:
        rules.modes[projects] = HIDE
    for path in sorted(home.readable):
        if _closed(rules, path):
            rules.modes[path] = READ


def _hide_secrets(rules: Rules, access: Access, found: Found) -> None:
    """Give each file its stand-in. One that is hidden gets none, since a command can make a link that leads to it."""
    modes = dict.fromkeys(found.settings.keys() - map(os.path.realpath, access.read), STAND_IN)
    for path, file in found.secrets.items():
        modes[path] = READ if access.dotenv else HIDE if access.git and file.filtered else STAND_IN
    rules.modes |= {path: mode for path, mode in modes.items() if rules.mode(path) != HIDE}


def _add_grants(rules: Rules, access: Access, private: Sequence[str]) -> list[str]:
    """Open what `access` grants, and return the paths that were opened for writing."""
    for path in map(os.path.realpath, access.read):
        if rules.mode(path) != WRITE and rules.governing(path) not in private:
            rules.modes[path] = READ
    wanted = map(os.path.realpath, access.write)
    granted = sorted(path for path in wanted if rules.mode(path) != HIDE or _closed(rules, path))
    for path in granted:
        if rules.mode(path) != WRITE or not os.path.isfile(path):  # A rule of its own would fix a file in place.
            rules.modes[path] = WRITE
    return granted


def users_programs() -> list[str]:
    """What runs outside the sandbox, and belongs to no project."""
    return at_home(_START_UP) + ([PACKAGE_FOLDER] if "site-packages" in PACKAGE_FOLDER else [])


def _add_repository(rules: Rules, spec: PolicySpec, dot_git: str, root: str) -> list[str]:
    """Open as much of a repository as `spec` allows, and return the paths of it to protect."""
    modes, folders = rules.modes, metadata_of(dot_git, root)
    used = {path for folder in folders for path in controls_outside(folder, os.path.dirname(dot_git))}
    # Git would skip hooks that it cannot see. A command can write such a config, so the folder must hold one.
    hooks = (path for path in map(os.path.realpath, used) if any(os.path.isfile(f"{path}/{it}") for it in _HOOKS))
    modes |= {path: READ for path in hooks if _closed(rules, path)}
    protected = [*used.difference(at_home(_START_UP)), *({dot_git} - {*folders})]
    if spec.access.git and (root in spec.roots or root not in spec.originals):
        modes |= dict.fromkeys(folders, WRITE)
        return protected + [path for folder in folders for path in controls_of(folder)]
    modes |= {folder: READ for folder in folders if rules.mode(folder) == HIDE}
    # A linked worktree's own git grant has opened the folder that it shares with its original.
    return protected + [folder for folder in folders if not spec.access.git or modes.get(folder) != WRITE]


def _protect(rules: Rules, paths: list[str], roots: Sequence[str], granted: list[str]) -> None:
    """Make `paths` read-only, whatever was granted below them. A link is protected, and so is its target."""
    entries = (os.path.split(path) for path in paths if os.path.islink(path))
    links = {os.path.join(os.path.realpath(folder), name) for folder, name in entries}
    for path in sorted({*map(os.path.realpath, paths), *links}.difference(roots)):
        for below in [rule for rule in granted if within(rule, path) and rules.modes.get(rule) == WRITE]:
            del rules.modes[below]
        if rules.mode(path) == WRITE:
            rules.modes[path] = READ
