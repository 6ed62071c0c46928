"""Gives a copy of a workspace the ignored files without which the project cannot run.

They are copied, not linked: through a link, a package of the same repository or an editable install would lead back
to the original, and a check would pass or fail on the wrong code.
"""

import os
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from treadle.base.secrets import is_dotenv
from treadle.kernel.cancel import CancelToken
from treadle.workspace.finder import names_in, walk_all

FOLDERS = ("node_modules", "bower_components", ".yarn", "vendor", ".bundle", "Pods", "deps", ".treadle")
MAX_COPIED_BYTES = 16 << 20
# The files in which a virtual environment spells out its own place, or the project's.
LOCATED = ("bin/*", "lib/*/site-packages/*.pth", "lib/*/site-packages/*.egg-link", "lib/*/site-packages/*editable*.py")


def is_environment(folder: Path) -> bool:
    return os.path.isfile(folder / "pyvenv.cfg")


def bring(source: Path, root: Path, copied: Collection[str], cancel: CancelToken, *, sandboxed: bool) -> set[str]:
    """Add to `root` the packages and loose files that lie beside those `copied`. Returns the files that it added."""
    parents = {Path(name).parent for name in copied}
    folders = {Path(), *parents}.union(*(parent.parents for parent in parents))
    brought = set()
    for entry in (source / folder / name for folder in folders for name in names_in(source / folder) if name != ".git"):
        for file in _wanted(entry):
            cancel.check()
            if (name := str(file.relative_to(source))) not in copied:
                # Behind a link, the sandbox hides a secret from every copy at once.
                link = sandboxed and file == entry and is_dotenv(file.name)
                _copy(file, root / name, source, root, link=link)
                brought.add(name)
        if is_environment(twin := root / entry.relative_to(source)) and not entry.is_symlink():
            for file in (file for pattern in LOCATED for file in twin.glob(pattern)):
                if str(file.relative_to(root)) in brought:
                    _repoint(file, source, root)
    return brought


def _wanted(entry: Path) -> Iterator[Path]:
    """The files to bring for an entry. Other folders hold data, or a build that is tied to the original's path."""
    if entry.is_symlink() or (entry.is_file() and entry.stat().st_size <= MAX_COPIED_BYTES):
        yield entry
    elif entry.name in FOLDERS or entry.suffix == ".egg-info" or is_environment(entry):
        yield from (path for path in walk_all(entry) if os.path.islink(path) or os.path.isfile(path))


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
    if file.is_file() and not file.is_symlink() and b"\0" not in (text := file.read_bytes()):
        place = re.escape(os.fsencode(source)) + rb"(?![\w.-])"
        if (moved := re.sub(place, lambda _: os.fsencode(root), text)) != text:
            file.chmod(file.stat().st_mode | 0o200)
            file.write_bytes(moved)
