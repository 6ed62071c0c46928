"""What work needs of the home folder, which is otherwise closed: toolchains, their caches and their settings."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from treadle.base.config.folders import PACKAGE_FOLDER, stamp_of
from treadle.base.git import read_text, users_git_folder
from treadle.base.secret_files import SECRET_FILE
from treadle.sandbox.protected_paths import config_values, users_configs
from treadle.sandbox.runner.rules import ancestors, within
from treadle.sandbox.scratch import readable_caches

_TOOLCHAINS = (
    ".nvm", ".volta", ".pyenv", ".rbenv", ".rustup", ".sdkman", ".asdf", ".conda", ".virtualenvs", ".jdks", ".gem",
    ".dotnet", ".ghcup", ".stack", ".opam", ".julia", ".mix", ".hex", ".pub-cache", ".ivy2", ".nix-profile", "sdk",
    ".local/lib", ".local/share/uv", ".local/share/mise", ".local/share/fnm", ".local/share/mamba", ".local/share/gem",
    ".local/share/virtualenvs", "Android/Sdk", "Library/Android/sdk", "Library/Java", "Library/Python",
)  # fmt: skip
"""Where version managers keep what they install, to which neither `PATH` nor a variable may lead."""
_SETTINGS = (
    ".npmrc", ".yarnrc", ".yarnrc.yml", ".bunfig.toml", ".config/pnpm", ".nvmrc", ".pip", ".config/pip", ".config/uv",
    ".config/ruff", ".config/pypoetry/config.toml", ".python-version", ".condarc", ".mambarc", ".config/conda",
    ".config/go/env", ".mavenrc", ".gemrc", ".bundle", ".nuget/NuGet", ".tool-versions", ".config/mise",
    ".editorconfig",
)  # fmt: skip
"""What a toolchain would do without in silence, though it may name a private registry or forbid install scripts."""
_SKILLS = (".treadle/skills", ".agents/skills", ".claude/skills", "skills")
_SHARED = (
    "", ".cache", ".config", ".local", ".local/opt", ".local/share", ".local/state", ".claude", ".codex", "Library",
    "Library/Caches", "Library/Application Support", "Desktop", "Documents", "Downloads", ".docker", ".lmstudio",
)  # fmt: skip
"""Folders that hold unrelated things, and so are no one toolchain's."""
_NEEDED_VARIABLES = (
    r"(?i)(PYTHON|NODE_|CLASS|C|GEM_|\w*(LIBRARY|INCLUDE|CONFIG|PREFIX|BROWSERS)_)PATH|PERL5LIB|R_LIBS\w*|BASH_ENV"
    r"|\w*(CA_?(BUNDLE|CERTS|INFO)|CERT_(FILE|DIR))|PIP_(CERT|FIND_LINKS)|(PIP|UV)_CONFIG_FILE|NPM_CONFIG_USERCONFIG"
    r"|UV_PYTHON_INSTALL_DIR|GIT_CONFIG_GLOBAL"
)
_OF_A_TOOLCHAIN = (
    "lib", "libexec", "share", "packages", "versions", "toolchains", "candidates", "installs", "platforms",
)  # fmt: skip
_GIT_PATHS = "(?:excludesfile|attributesfile|hookspath|template|templatedir|allowedsignersfile|sslcainfo)"
_CONFIG_FILE = rf"{SECRET_FILE}|.*(token|credential|auth|secret|config|settings)[^.]*(\.(json|ya?ml|toml|xml|ini))?"
_CONFIG_FILE += r"|.*(rc|\.conf)|\.bunfig\.toml|uv\.toml|env"
_MAX_LINKS = 40
_real = lru_cache(os.path.realpath)


def closed_folders() -> tuple[str, str]:
    """The home folder, and the one in it where Go, whose cache is open, keeps other projects."""
    return (home := _real(os.path.expanduser("~"))), f"{home}/go/src"


def at_home(names: Iterable[str]) -> list[str]:
    return [os.path.expanduser(f"~/{name}") for name in names]


class OpenPaths(NamedTuple):
    readable: frozenset[str]
    """Real files and folders, and the links that lead to them."""
    settings: frozenset[str]
    """The files among them, and at the top of those folders, that may hold a secret."""
    projects: tuple[str, ...]
    """The folders that are someone's checkouts, and so may hold a secret anywhere."""


class HomeFolder:
    """Works out the `OpenPaths`, and does so again when a folder that decides them changes."""

    def __init__(self, workspace: str, more_skills: Iterable[str] = ()) -> None:
        self.path, self._workspace = closed_folders()[0], workspace
        self._skills = [*at_home(_SKILLS), *filter(self._is_users, more_skills)]
        self._shared = {os.path.normpath(f"{self.path}/{name}") for name in _SHARED}
        self._open: OpenPaths | None = None
        self._stamps: dict[str, object] = {}

    def open_paths(self, check: bool) -> OpenPaths:
        if not self._open or (check and any(stamp_of(path) != stamp for path, stamp in self._stamps.items())):
            self._stamps = {}
            named = [*self._needed()]
            real = {path for path in map(os.path.realpath, named) if self._may_open(path)}
            links = {link for path in (*named, *self._entries(self.path, links=True)) for link in _links_on(path)}
            files = (file for path in real for file in (path, *self._entries(path)))
            configs = {file for file in files if re.fullmatch(_CONFIG_FILE, os.path.basename(file))}
            configs |= real.intersection(map(os.path.realpath, (*users_configs(), *at_home(_SETTINGS))))
            settings = frozenset(file for file in configs if os.path.isfile(file) and not _is_program(file))
            projects = (path for path in sorted(real) if _has(path, ".git") and not self._is_hidden(path))
            self._open = OpenPaths(frozenset(real | links), settings, tuple(projects))
        return self._open

    def _may_open(self, path: str) -> bool:
        if inside := within(path, self.path) and path not in self._shared:
            self._stamps.setdefault(os.path.dirname(path), stamp_of(os.path.dirname(path)))
        return inside and os.path.exists(path)

    def _needed(self) -> Iterator[str]:
        yield from at_home((*_TOOLCHAINS, *_SETTINGS))
        yield from (path for folder in self._skills for path in (folder, *self._entries(folder, links=True)))
        yield from readable_caches()
        yield from (sys.executable, sys.prefix, sys.base_prefix, PACKAGE_FOLDER)
        yield from (path for path in sys.path if path.endswith("-packages"))
        yield from (f"{users_git_folder()}/{name}" for name in ("ignore", "attributes"))
        for config in users_configs():
            self._stamps[config] = stamp_of(config)
            yield config
            yield from (os.path.expanduser(path) for path in config_values(config, "", _GIT_PATHS))
        for name in os.environ:
            value = os.environ.get(name, "")  # the program may remove a variable while this runs in the background
            if re.fullmatch(_NEEDED_VARIABLES, name):
                yield from filter(self._is_users, value.split(os.pathsep))
            elif re.fullmatch(r"(?!XDG_).*(HOME|ROOT|_DIR|PREFIX|_ENV|SDK)", name) and self._is_users(value):
                yield from filter(self._is_installation, [value])
        yield from self._programs()

    def _programs(self) -> Iterator[str]:
        """The folders on the `PATH`, those to which the links in them lead, and the toolchain around each."""
        folders = [*filter(self._is_users, os.get_exec_path())]
        # A command can make these links, so they may lead only to an interpreter.
        for name in (".venv", "venv", os.environ.get("VIRTUAL_ENV", "env")):
            link = os.path.join(self._workspace, name, "bin/python")
            self._stamps[link] = stamp_of(link)
            if re.search(r"/bin/(python|pypy)[\d.]*t?$", real := os.path.realpath(link)) and os.access(real, os.X_OK):
                yield from (link, *self._toolchain(os.path.dirname(real)))
        yield from folders
        for folder in folders:
            if within(real := os.path.realpath(folder), self.path):
                yield from self._toolchain(real)
            if within(real, self.path) or real == "/usr/local/bin":
                for link in self._entries(real, links=True):
                    if self._is_users(target := os.path.realpath(link)) and within(target, self.path):
                        yield link
                        folders += {os.path.dirname(target)}.difference(folders)

    def _toolchain(self, folder: str) -> list[str]:
        """The installation of which `folder` holds the programs: the whole of a manager's, such as `~/.nvm`."""
        top = next((path for path in (folder, *ancestors(folder)) if os.path.dirname(path) in self._shared), folder)
        if self._is_hidden(top) and self._is_installation(top):
            return [top]
        prefix = os.path.dirname(folder) if folder.endswith(("bin", "shims")) else folder
        # Such as `~/work` and `~/.dotfiles`, which may have a `bin` and are the user's own.
        personal = os.path.dirname(prefix) == self.path and (_has(prefix, ".git") or not self._is_hidden(prefix))
        if self._is_installation(prefix) or not (personal or self._holds_more(prefix)):
            return [prefix]
        return [folder, f"{prefix}/lib"] if prefix != folder else []

    def _is_installation(self, folder: str) -> bool:
        return _has(folder, *_OF_A_TOOLCHAIN) and not self._holds_more(folder)

    def _holds_more(self, folder: str) -> bool:
        """Whether it holds projects or other unrelated things."""
        checkouts = (entry for entry in self._entries(folder) if _has(entry, ".git"))
        return folder in self._shared or within(self._workspace, folder) or any(checkouts)

    def _is_hidden(self, path: str) -> bool:
        return "/." in path.removeprefix(self.path)

    def _is_users(self, path: str) -> bool:
        """Whether only the user decides where `path` leads."""
        return os.path.isabs(path) and not any(within(each, self._workspace) for each in (path, *_links_on(path)))

    def _entries(self, folder: str, *, links: bool = False) -> list[str]:
        self._stamps.setdefault(folder, stamp_of(folder))
        with suppress(OSError), os.scandir(folder) as entries:
            return [entry.path for entry in entries if entry.is_symlink() or not links]
        return []


def _has(folder: str, *names: str) -> bool:
    return any(os.path.exists(f"{folder}/{name}") for name in names)


def _is_program(file: str) -> bool:
    """Whether it is a script or a binary. Its mode alone does not say: a file that came from Windows is executable."""
    return os.access(file, os.X_OK) and read_text(file).startswith(("#!", "\x7fELF", os.fsdecode(b"\xcf\xfa")))


def _links_on(path: str) -> Iterator[str]:
    """Each link that is followed on the way to `path`."""
    for _ in range(_MAX_LINKS):
        if not (link := next(filter(os.path.islink, reversed([path, *ancestors(path)])), None)):
            return
        yield (entry := os.path.normpath(link))
        path = os.path.join(os.path.dirname(entry), os.readlink(link)) + path.removeprefix(link)
