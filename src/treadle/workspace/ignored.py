"""The files that git ignores: which go into a copy of the workspace, and which of the agent's can come back."""

import os
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from treadle.base.secrets import is_secret_path
from treadle.workspace.finder import is_leaf, is_regular, names_in, walk_all

FOLDERS = ("node_modules", "bower_components", ".yarn", "vendor", ".bundle", "Pods", "deps", ".treadle", ".husky/_")
MAX_COPIED_BYTES = 16 << 20
# The files in which a virtual environment spells out its own place, or the project's.
LOCATED = ("bin/*", "lib/*/site-packages/*.pth", "lib/*/site-packages/*.egg-link", "lib/*/site-packages/*editable*.py")
LITTER = ("__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache")
MAX_RETURNED_FILES, MAX_RETURNED_BYTES = 5000, 100 << 20

Stamps = dict[str, tuple[int, int, int]]


def is_environment(folder: Path) -> bool:
    return os.path.isfile(folder / "pyvenv.cfg")


def entries_beside(source: Path, copied: Collection[str]) -> list[Path]:
    """What lies in the folders that hold the files `copied`."""
    parents = {Path(name).parent for name in copied}
    folders = {Path(), *parents}.union(*(parent.parents for parent in parents))
    return [source / folder / name for folder in folders for name in names_in(source / folder) if name != ".git"]


def bring(entry: Path, source: Path, root: Path, copied: Collection[str], *, sandboxed: bool) -> Iterator[str]:
    """Add a loose file or a folder of packages to `root`, and yield each file that it adds.

    Other folders hold data, or a build that is tied to the original's path.
    """
    is_loose = entry.is_symlink() or (entry.is_file() and entry.stat().st_size <= MAX_COPIED_BYTES)
    if not (is_loose or _holds_packages(entry)):
        return
    located = {file for pattern in LOCATED for file in entry.glob(pattern)} if is_environment(entry) else set()
    for file in filter(is_leaf, walk_all(entry)):
        if (name := str(file.relative_to(source))) not in copied:
            # Behind a link, the sandbox hides a secret from every copy at once.
            _copy(file, root / name, source, root, link=sandboxed and is_loose and is_secret_path(file.name))
            if file in located:
                _repoint(root / name, source, root)
            yield name


def _holds_packages(folder: Path) -> bool:
    return any(map(folder.match, FOLDERS)) or folder.suffix == ".egg-info" or is_environment(folder)


def _copy(file: Path, twin: Path, source: Path, root: Path, *, link: bool) -> None:
    twin.parent.mkdir(parents=True, exist_ok=True)
    with suppress(PermissionError, FileNotFoundError, FileExistsError):
        if file.is_symlink():
            target = Path(os.path.normpath(file.parent / file.readlink()))
            twin.symlink_to(root / target.relative_to(source) if target.is_relative_to(source) else target)
        elif link or file.stat().st_size > MAX_COPIED_BYTES:  # installers replace a large file, and never write into it
            twin.symlink_to(file)
        else:
            shutil.copy2(file, twin)


def _repoint(file: Path, source: Path, root: Path) -> None:
    if is_regular(file) and b"\0" not in (text := file.read_bytes()):
        place = re.escape(os.fsencode(source)) + rb"(?![\w.-])"
        if (moved := re.sub(place, lambda _: os.fsencode(root), text)) != text:
            file.chmod(file.stat().st_mode | 0o200)
            file.write_bytes(moved)


def stamps_below(root: Path) -> Stamps:
    """A stamp for each file, link and `.git` below `root`, which differs once that has changed."""
    stamps = {}
    for folder, folders, files in os.walk(root):
        closed = [name for name in folders if name == ".git" or os.path.islink(f"{folder}/{name}")]
        folders[:] = [name for name in folders if name not in (*LITTER, *closed)]
        for path in (f"{folder}/{name}" for name in (*files, *closed)):
            with suppress(OSError):
                status = os.lstat(path)
                stamps[path.removeprefix(f"{root}/")] = status.st_ino, status.st_size, status.st_ctime_ns
    return stamps


def may_be_handmade(entry: Path, files: Collection[Path]) -> bool:
    """Whether these files of an ignored file or folder are neither packages nor a large build."""
    if _holds_packages(entry) or len(files) > MAX_RETURNED_FILES or not all(map(is_leaf, files)):
        return False
    return sum(file.lstat().st_size for file in files) <= MAX_RETURNED_BYTES


def can_return(entry: str, changed: Collection[str], source: Path, root: Path, since_ns: int) -> bool:
    """Whether the files that `changed` in an ignored file or folder can take their places in the original."""
    files = [root / name for name in changed if os.path.lexists(root / name)]
    if not may_be_handmade(root / entry, files):
        return False
    # A patch holds the old contents too, and must not undo what the user has done meanwhile.
    for name in (name for name in changed if os.path.lexists(source / name)):
        if is_secret_path(name) or not is_leaf(source / name) or (source / name).lstat().st_ctime_ns > since_ns:
            return False
    contents = (os.fsencode(file.readlink()) if file.is_symlink() else file.read_bytes() for file in files)
    return not any(os.fsencode(root) in data for data in contents)  # a build that is tied to the copy's path
