"""The tree snapshot: the workspace as it was last scanned, and the rules for which folders it covers."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Self

from msgspec import Struct

from treadle.base.config.folders import Folders
from treadle.checkpoints.database import Database
from treadle.checkpoints.nofollow import STAMP_SIZE, folders_above, joined
from treadle.checkpoints.versions import ID_SIZE, IN_GIT, TreeEntry, Version, pieces

CACHES = frozenset((
    "__pycache__", ".mypy_cache", ".pytest_cache", ".ruff_cache", ".tox", ".nox", ".gradle", ".next", ".nuxt", ".turbo",
    ".parcel-cache", ".svelte-kit", ".angular", ".dart_tool", ".stack-work", ".zig-cache", ".pnpm-store", ".pixi",
))  # fmt: skip
DEPENDENCIES = frozenset(("node_modules", "bower_components", "site-packages", "__pypackages__"))
"""Folders that are left out unless git tracks something in them."""
OUTPUTS = frozenset(("build", "dist", "target", "_build", ".build", "DerivedData", "Pods", "htmlcov", ".cache"))
"""Names that people also give to their own work, so a `.gitignore` must name them as well."""
_VIRTUAL_ENVIRONMENT = frozenset(
    ("pyvenv.cfg", "bin", "lib", "lib64", "include", "share", "etc", "man", ".gitignore", ".lock")
)


class StoredListing(Struct, frozen=True):
    """One folder's entries, in columns and in order of name, so that two comparisons show it unchanged."""

    whole: bool = False
    """False in a folder that is left out, where it holds only the paths that calls have named."""
    names: bytes = b""
    stamps: bytes = b""
    contents: bytes = b""

    @classmethod
    def of(cls, entries: dict[str, TreeEntry], *, whole: bool) -> Self:
        names = sorted(entries)
        ordered = [entries[name] for name in names]
        return cls(whole, encoded(names), b"".join([e.stamp for e in ordered]), b"".join([e.content for e in ordered]))

    def is_of(self, stamps: dict[str, bytes]) -> bool:
        return self.whole and self.stamps == b"".join(stamps.values()) and self.names == encoded(stamps)

    def entries(self) -> dict[str, TreeEntry]:
        entries = map(TreeEntry, pieces(self.stamps, STAMP_SIZE), pieces(self.contents, ID_SIZE))
        return dict(zip(os.fsdecode(self.names).split("\0"), entries, strict=False))


def encoded(names: Iterable[str]) -> bytes:
    return os.fsencode("\0".join(names))


class TreeSnapshot:
    """The workspace as it was last scanned: one listing for each folder."""

    def __init__(self, database: Database) -> None:
        self._run = database.run

    def listing(self, folder: str) -> StoredListing | None:
        query = "SELECT whole, names, stamps, contents FROM folders WHERE path = ?"
        row = self._run(query, (os.fsencode(folder),)).fetchone()
        return StoredListing(*row) if row else None

    def covers(self, folder: str) -> bool:
        return bool((listing := self.listing(folder)) and listing.whole)

    def relies_on_git(self) -> bool:
        return any(IN_GIT in contents[::ID_SIZE] for (contents,) in self._run("SELECT contents FROM folders"))

    def entries(self, folder: str) -> dict[str, TreeEntry]:
        return (self.listing(folder) or StoredListing()).entries()

    def lookup(self, paths: Iterable[str]) -> dict[str, TreeEntry]:
        """The entries of those that exist."""
        found: dict[str, TreeEntry] = {}
        for folder, names in by_folder(paths).items():
            entries = self.entries(folder)
            found |= {joined(folder, name): entries[name] for name in names if name in entries}
        return found

    def below(self, top: str) -> Iterator[tuple[str, Version]]:
        """Everything in a folder, at any depth."""
        pending = [top]
        while pending:
            folder = pending.pop()
            for name, entry in self.entries(folder).items():
                yield joined(folder, name), (version := entry.version)
                if version.is_folder:
                    pending.append(joined(folder, name))

    def keep(self, folder: str, listing: StoredListing) -> None:
        row = (os.fsencode(folder), listing.whole, listing.names, listing.stamps, listing.contents)
        self._run("REPLACE INTO folders VALUES (?, ?, ?, ?, ?)", row)

    def forget(self, folder: str) -> None:
        path = os.fsencode(folder)
        self._run("DELETE FROM folders WHERE path = ? OR (path > ? AND path < ?)", (path, path + b"/", path + b"0"))


def by_folder(paths: Iterable[str]) -> dict[str, set[str]]:
    """The names of the paths, grouped by folder. A folder comes before those in it."""
    names: dict[str, set[str]] = {}
    for folder, _, name in (path.rpartition("/") for path in paths):
        names.setdefault(folder, set()).add(name)
    return dict(sorted(names.items()))


class Coverage:
    """The rules for which folders are left out: git's own, Treadle's, and those that can be rebuilt."""

    def __init__(self, workspace: Path, folders: Folders, tracks: Callable[[str], bool]) -> None:
        self._workspace = workspace
        self._tracks = tracks
        own = (folders.data / "checkpoints", folders.data, folders.cache)
        self._own = {str(path.relative_to(workspace)) for path in map(Path.resolve, own) if workspace in path.parents}
        self.on_demand = Path.home().resolve().is_relative_to(workspace)
        """Whether a folder is covered only once a call works there. A home folder is too much to copy."""

    def is_forbidden(self, path: str) -> bool:
        """Whether undo must never write there."""
        above = list(folders_above(path))
        return ".git" in map(os.path.basename, above) or not self._own.isdisjoint((path, *above))

    def leaves_out(self, folder: str) -> bool:
        name = folder.rpartition("/")[2]
        return name == ".git" or folder in self._own or self.is_rebuildable(folder)

    def is_rebuildable(self, folder: str) -> bool:
        name = folder.rpartition("/")[2]
        if name in DEPENDENCIES or (name in OUTPUTS and self._is_ignored(folder, name)):
            return not self._tracks(folder)
        return name in CACHES

    def was_rebuildable(self, folder: str) -> bool:
        """Whether a folder that was left out and is gone could be rebuilt, going by its name alone."""
        return folder.rpartition("/")[2] in (*CACHES, *DEPENDENCIES, *OUTPUTS, ".venv", "venv")

    def _is_ignored(self, folder: str, name: str) -> bool:
        for above in (*folders_above(folder), ""):
            if (file := self._workspace / above / ".gitignore").is_file():
                with suppress(OSError):
                    rules = map(str.strip, file.read_text("utf-8-sig", "replace").splitlines())
                    inner = folder.removeprefix(above).lstrip("/")
                    if not {name, f"**/{name}", inner, f"/{inner}"}.isdisjoint(rule.rstrip("/") for rule in rules):
                        return True
        return False


def declares_itself_rebuildable(names: Collection[str]) -> bool:
    """Whether a folder's names show a cache, or a virtual environment with no project mixed into it."""
    return "CACHEDIR.TAG" in names or ("pyvenv.cfg" in names and _VIRTUAL_ENVIRONMENT.issuperset(names))
