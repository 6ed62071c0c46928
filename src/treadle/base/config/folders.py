"""Where Treadle keeps its settings and data, and which folder is the workspace."""

import os
import stat
import sys
import zlib
from pathlib import Path
from typing import NamedTuple

from treadle.base.descriptors import sync

Stamp = tuple[int, int, int, int] | None

PACKAGE_FOLDER = str(Path(__file__).parents[2])


def stamp_of(path: str | os.PathLike[str]) -> Stamp:
    """A value that differs once the file is written or replaced, even with its times set back. None if it is absent."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Folders(NamedTuple):
    config: Path
    data: Path
    cache: Path

    @property
    def batch_logs(self) -> Path:
        """The folder with a log of each batch's requests, which `usage` counts."""
        return self.data / "batches" / "v1"

    @classmethod
    def find(cls, home: str | os.PathLike[str] | None = None) -> "Folders":
        """The folders: all under `home` or `$TREADLE_HOME` if either is set, and otherwise the platform's."""
        if home := home or os.environ.get("TREADLE_HOME"):
            root = real_path(home)
            return cls(root, root, root / "cache")
        # platformdirs says the same, but importing it takes a tenth of the time to the first request.
        return cls(
            _standard("XDG_CONFIG_HOME", ".config", "Library/Application Support"),
            _standard("XDG_DATA_HOME", ".local/share", "Library/Application Support"),
            _standard("XDG_CACHE_HOME", ".cache", "Library/Caches"),
        )


def real_path(path: str | os.PathLike[str]) -> Path:
    """The absolute path, with `~` and links resolved. Unlike `Path`, it bears an unknown user and a looping link."""
    return Path(os.path.realpath(os.path.expanduser(path)))


def _standard(variable: str, usual: str, on_macos: str) -> Path:
    chosen = Path(os.environ.get(variable, "").strip())
    if not chosen.is_absolute():
        chosen = Path.home() / (on_macos if sys.platform == "darwin" else usual)
    return chosen / "treadle"


def workspace_of(cwd: Path) -> Path:
    """The enclosing git root, unless that is the home folder or above it. Otherwise `cwd` itself."""
    home = Path.home().resolve()
    for folder in (cwd, *cwd.parents):
        if home.is_relative_to(folder):
            break
        if _is_git_root(folder):
            return folder
    return cwd


def _is_git_root(folder: Path) -> bool:
    """Whether it has a `.git`. A shared folder such as /tmp does not count, since anyone can put one there."""
    git = os.path.join(folder, ".git")
    return (os.path.exists(f"{git}/HEAD") or os.path.isfile(git)) and not folder.stat().st_mode & stat.S_ISVTX


def ignores_case(folder: Path) -> bool:
    """Whether the disk takes the nearest name that has letters in the other letter case too."""
    named = next((each for each in (folder, *folder.parents) if each.name != each.name.swapcase()), None)
    return named is not None and stamp_of(named) == (stamp_of(named.with_name(named.name.swapcase())) or False)


def folder_key(folder: Path) -> str:
    """A short, readable name under which to file what belongs to `folder`."""
    return f"{folder.name[:40]}-{zlib.crc32(os.fsencode(folder)):08x}"


def private_folder(folder: Path) -> Path:
    """Make sure that `folder` exists. Only the user can enter what this creates."""
    if not folder.is_dir():
        private_folder(folder.parent)
        folder.mkdir(0o700, exist_ok=True)
    return folder


def write_private(file: Path, data: bytes) -> None:
    """Replace one of Treadle's own files whole, so that a crash leaves the old contents or the new."""
    draft = private_folder(file.parent) / f".{file.name}.{os.urandom(4).hex()}"
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as stream:
            stream.write(data)
            stream.flush()
            sync(stream.fileno())
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


def windows_drive_warning(workspace: Path) -> str:
    on_drive = workspace.parts[1:2] == ("mnt",) and len(workspace.parts) > 2 and len(workspace.parts[2]) == 1
    if on_drive and "microsoft" in os.uname().release.lower():
        return (
            f"{workspace} is on a Windows drive, where commands are slow and file names ignore case, which weakens "
            "the protection of .git and .env. Move the project to the Linux file system."
        )
    return ""
