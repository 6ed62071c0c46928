"""Which folders checkpoints leave out: git's own, Treadle's, and those that can be rebuilt."""

import os
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from treadle.base.config.folders import Folders
from treadle.checkpoints.nofollow import folders_above

CACHES = frozenset((
    "__pycache__", ".mypy_cache", ".pytest_cache", ".ruff_cache", ".tox", ".nox", ".gradle", ".next", ".nuxt", ".turbo",
    ".parcel-cache", ".svelte-kit", ".angular", ".dart_tool", ".stack-work", ".zig-cache", ".pnpm-store", ".pixi",
))  # fmt: skip
DEPENDENCIES = frozenset(("node_modules", "bower_components", "site-packages", "__pypackages__"))
"""Left out unless git tracks something in them."""
OUTPUTS = frozenset(("build", "dist", "target", "_build", ".build", "DerivedData", "Pods", "htmlcov", ".cache"))
"""Names that people also give to their own work, so a `.gitignore` must name them as well."""
OFTEN_LEFT_OUT = CACHES | DEPENDENCIES | OUTPUTS | {".git"}
MOST_FILES = 300_000
_VIRTUAL_ENVIRONMENT = frozenset(
    ("pyvenv.cfg", "bin", "lib", "lib64", "include", "share", "etc", "man", ".gitignore", ".lock")
)


class Coverage:
    def __init__(self, workspace: Path, folders: Folders, tracks: Callable[[str], bool]) -> None:
        self._workspace = workspace
        self._tracks = tracks
        own = (folders.data / "checkpoints", folders.data, folders.cache)
        self._own = {str(path.relative_to(workspace)) for path in map(Path.resolve, own) if workspace in path.parents}
        self.on_demand = Path.home().resolve().is_relative_to(workspace)
        """A home folder is too much to copy, so a folder in it is covered once a call sets to work there."""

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
        """Of a folder that was left out and is gone, so that only its name is there to go by."""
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
    """Judges a folder by the names in it. A project may have a virtual environment mixed into it."""
    return "CACHEDIR.TAG" in names or ("pyvenv.cfg" in names and _VIRTUAL_ENVIRONMENT.issuperset(names))
