"""What is protected below a writable folder: the metadata of repositories, and `.env` files, which get stand-ins."""

import hashlib
import os
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import filterfalse
from pathlib import Path
from subprocess import TimeoutExpired
from typing import NamedTuple

from treadle.base.config.folders import folder_key, private_folder
from treadle.base.git import git_folder, read_text, run_git, users_git_folder
from treadle.base.secrets import dotenv_bindings, is_dotenv
from treadle.sandbox.runner.rules import ancestors, within

_CONTROLS = ("hooks", "config", "config.worktree", "commondir")
_MAX_CONFIGS = 64

PLACEHOLDER = "hidden-by-treadle"
_HEADING = "# A stand-in: Treadle hides this file's values."
# Git takes a stand-in for what its index has there, and fails if that is nothing. Other files pass unchanged.
_CLEAN = f"""if test "$(head -n 1 2>/dev/null < %f)" = "{_HEADING}"; then git cat-file blob :0:%f; else cat; fi"""
_FILTER = {"clean": _CLEAN, "smudge": "cat", "required": "true"}

MAX_FOLDERS = 20_000
"""How many folders are searched. The search goes breadth first, so it is the deepest that are left out."""
_INSTALLED = frozenset(("node_modules", ".venv", "site-packages", "__pycache__", ".tox", ".cache"))
"""Folders that tools fill and delete whole, which a protected path inside would prevent."""
_CLOCK_TICK_NS = 20_000_000


def metadata_of(dot_git: str, root: str) -> list[str]:
    """The folders that git writes for this `.git`, the common one last.

    A command can write a `.git` file that names any folder, so one outside `root` counts only if it points back.
    """
    top = os.path.dirname(dot_git)
    if not (named := git_folder(top)):
        return []
    folder = os.path.realpath(named)
    parent = os.path.dirname(folder)
    folders = [folder, os.path.dirname(parent)] if os.path.basename(parent) == "worktrees" else [folder]
    back = config_values(f"{folder}/config", "core", "worktree")
    back.append(os.path.dirname(read_text(f"{folder}/gitdir").strip()))
    points_back = any(path and os.path.realpath(os.path.join(folder, path)) == top for path in back)
    inside = all(within(path, root) for path in folders)
    if folder == dot_git or ((points_back or inside) and os.path.isfile(f"{folder}/HEAD")):
        return [path for path in folders if not within(top, path)]
    return []


def controls_of(folder: str) -> Iterator[str]:
    """The hooks and config of a metadata folder and of its submodules and worktrees, whether they exist or not."""
    yield from (f"{folder}/{name}" for name in _CONTROLS)
    yield from _with_includes(f"{folder}/config")
    for group in ("worktrees", "modules"):
        for inner, names, files in os.walk(f"{folder}/{group}"):
            if "HEAD" in files:
                names.clear()
                yield from controls_of(inner)


def controls_outside(folder: str, top: str) -> Iterator[str]:
    """The config files and hook folders that git uses for the working tree `top`, which may lie in that tree."""
    for config in (*users_configs(), *_with_includes(f"{folder}/config", f"{folder}/config.worktree")):
        yield config
        yield from _paths(config_values(config, "core", "hookspath"), top)


def users_configs() -> list[str]:
    return _with_includes(f"{users_git_folder()}/config", os.path.expanduser("~/.gitconfig"))


def staged_blobs(top: str, files: list[str], writable: str) -> dict[str, str]:
    """The blob that the index of the repository at `top` has for each of `files`."""
    words = ("--literal-pathspecs", "ls-files", "--stage", "-z", "--", *files)
    try:
        said = run_git(*words, cwd=Path(top), writable=[Path(writable)], timeout=10).stdout
    except (OSError, TimeoutExpired):
        return {}
    rows = (row.partition("\t") for row in os.fsdecode(said).split("\0") if row)
    return {os.path.join(top, name): facts.split()[1] for facts, _, name in rows}


def matches_blob(file: str, blob: str) -> bool:
    """Whether the contents of `file` are those of the git object `blob`."""
    data = os.fsencode(read_text(file))
    return hashlib.new("sha1" if len(blob) == 40 else "sha256", b"blob %d\0%b" % (len(data), data)).hexdigest() == blob


def config_values(config: str, section: str, key: str) -> list[str]:
    """What the git config file `config` gives for `key`, in the sections whose names start with `section`."""
    sections = re.split(r"(?m)^[ \t\ufeff]*\[", read_text(config))
    body = "\n".join(text.partition("]")[2] for text in sections if text.lower().startswith(section))
    found = re.findall(rf'(?im)^[ \t]*{key}[ \t]*=[ \t]*(?:"([^"\n]+)"|([^"#;\n]*[^"#;\s]))', body)
    return [quoted or bare for quoted, bare in found]


def _paths(names: list[str], base: str) -> list[str]:
    return [os.path.join(base, os.path.expanduser(name)) for name in names]


def _with_includes(*configs: str) -> list[str]:
    found = list(configs)
    for config in found:
        included = _paths(config_values(config, "include", "path"), os.path.dirname(config))
        found += [path for path in included if path not in found][: _MAX_CONFIGS - len(found)]
    return found


def write_stand_in(file: str, stand_in: str) -> None:
    """Write the names that the `.env` file sets, each with a placeholder."""
    bindings = []
    with suppress(OSError):
        bindings = dotenv_bindings(file)
    # The last line of an unquoted certificate parses as a name in mixed case, with nothing but `=` after it.
    keys = [key for key, value in bindings if value.strip("=") or key.isupper()]
    lines = [_HEADING, *(f"{key}={PLACEHOLDER}" for key in keys), ""]
    private_folder(Path(stand_in).parent)
    # To replace it would unmount it in the runners that are using it, and uncover the real file.
    Path(stand_in).write_bytes("\n".join(lines).encode())


def keep_out_of_git(files: list[str], folder: str) -> dict[str, str]:
    """The settings under which git ignores `files`, and cannot be forced to stage their stand-ins.

    The files that the settings name are written in `folder`, and begin with the user's own.
    """
    names = sorted({os.path.relpath(file, top) for file in files for top in ancestors(file)})
    ignored = ["/" + re.sub(r"[\\*?[ ]", r"\\\g<0>", name) for name in names]
    config = {f"filter.{PLACEHOLDER}.{key}": value for key, value in _FILTER.items()}
    attributes = [f".[eE][nN][vV]* filter={PLACEHOLDER}"]
    for key, name, lines in (("excludesFile", "ignore", ignored), ("attributesFile", "attributes", attributes)):
        data = os.fsencode("\n".join([_users_own(key, name), *lines, ""]))
        (private_folder(Path(folder)) / name).write_bytes(data)
        config[f"core.{key}"] = f"{folder}/{name}"
    return config


def _users_own(key: str, default: str) -> str:
    """The file that the user's git settings name as `key`, or else the one called `default` in git's folder."""
    named = [f"{users_git_folder()}/{default}"]
    named += (value for config in users_configs() for value in config_values(config, "core", key))
    return read_text(os.path.expanduser(named[-1]))


class HiddenDotenvs:
    """The `.env` files that any thread has hidden. Each is an empty file in `folder`, named after its path."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def add(self, files: Iterable[str]) -> None:
        for file in filterfalse(self.has, files):
            private_folder(self._folder)
            self._mark(file).touch(0o600)

    def discard(self, files: Iterable[str]) -> None:
        for file in filter(self.has, files):
            self._mark(file).unlink(missing_ok=True)

    def has(self, file: str) -> bool:
        return self._mark(file).exists()

    def _mark(self, file: str) -> Path:
        return self._folder / folder_key(Path(file))


class _Listing(NamedTuple):
    changed: int
    folders: tuple[str, ...]
    protected: tuple[str, ...]


class ProtectedPathScan:
    """The repositories and untracked `.env` files below `root`, as of the last `refresh`."""

    def __init__(self, root: str, skip: Iterable[str], hidden: HiddenDotenvs) -> None:
        self.root = root
        self.repositories: tuple[str, ...] = ()
        """Each `.git`, whether folder or file."""
        self.dotenvs: tuple[str, ...] = ()
        """The `.env` files that git did not track when they were found."""
        self.stale = True
        self._skip = frozenset(skip)
        self._hidden = hidden
        self._listings: dict[str, _Listing] = {}
        self._found: dict[str, int] = {}

    def refresh(self, near: str) -> None:
        """Scan everything if `stale`. Otherwise scan the top folder and `near`, and check what was found before."""
        if any(not os.path.lexists(path) for path in self._found):
            # It may have been moved to where the search does not usually go.
            self._listings.clear()
            found = self._walk(moved=frozenset(self._found.values()))
        elif self.stale:
            found = self._walk()
        else:
            folders = {self.root, near} if near != self.root and within(near, self.root) else {self.root}
            found = {path for folder in folders for path in self._list(folder).protected}
        self.stale = False
        if (present := {path for path in found | self._found.keys() if os.path.lexists(path)}) != self._found.keys():
            self._found = {path: _inode(path) for path in present}
            self.repositories = tuple(sorted(path for path in present if path.endswith("/.git")))
            candidates = present.difference(self.repositories)
            tracked = self._tracked(candidates.difference(self.dotenvs))
            self._hidden.discard(tracked)
            self.dotenvs = tuple(sorted(candidates - tracked))

    def index_file(self) -> str:
        """The git index of `root`, or nothing if that is no working tree."""
        return next((f"{folder}/index" for folder in metadata_of(f"{self.root}/.git", self.root)), "")

    def _walk(self, moved: frozenset[int] = frozenset()) -> set[str]:
        found, queue, installed = set[str](), [self.root], list[str]()
        for folder in queue:
            listing = self._list(folder)
            found.update(listing.protected)
            for path in listing.folders[: max(0, MAX_FOLDERS - len(queue))]:
                group = installed if path.rpartition("/")[2] in _INSTALLED else queue
                group.append(path)
        if missing := moved - {_inode(path) for path in found}:
            for folder in installed:
                listing = self._list(folder)
                found.update(path for path in listing.protected if _inode(path) in missing)
                installed += listing.folders[: max(0, MAX_FOLDERS - len(installed))]
        return found

    def _list(self, folder: str) -> _Listing:
        """The subfolders and protected paths in `folder`, which is read again only if its entries have changed."""
        folders, protected = [], []
        try:
            changed = os.stat(folder).st_ctime_ns
            if (known := self._listings.get(folder)) and known.changed == changed:
                return known
            with os.scandir(folder) as entries:
                for entry in entries:
                    name = entry.name
                    if name[0] == "." and (name == ".git" or (is_dotenv(name) and entry.is_file())):
                        protected.append(entry.path)
                    elif entry.is_dir(follow_symlinks=False) and entry.path not in self._skip:
                        folders.append(entry.path)
        except OSError:
            changed = 0
        settled = time.time_ns() - changed > _CLOCK_TICK_NS
        self._listings[folder] = _Listing(changed if settled else 0, tuple(folders), tuple(protected))
        return self._listings[folder]

    def _tracked(self, files: set[str]) -> set[str]:
        """Those of `files` that git tracks. They are no secret, and a stand-in for one would look like an edit.

        A command can make a nested repository, or an earlier thread's command an index, claim to track a hidden file.
        Those must hold its very contents, which the command could not read.
        """
        tops = {os.path.dirname(repository) for repository in self.repositories}
        by_repository: dict[str, list[str]] = {}
        for file in files:
            if top := next((folder for folder in ancestors(file) if folder in tops), None):
                by_repository.setdefault(top, []).append(file)
        return {
            file
            for top, inside in by_repository.items()
            for file, blob in staged_blobs(top, inside, self.root).items()
            if (top == self.root and not self._hidden.has(file)) or matches_blob(file, blob)
        }


def _inode(path: str) -> int:
    try:
        return os.lstat(path).st_ino
    except OSError:
        return 0
