"""Hard links to git's objects. Files that only git holds can then come back even if `.git` is deleted with them."""

import os
from pathlib import Path

from treadle.base.config.folders import private_folder
from treadle.checkpoints.git.repository import Git


class SpareObjects:
    """A bare repository in the store. It takes no room while the user's has the same objects."""

    def __init__(self, folder: Path, original: Git) -> None:
        self._folder = folder
        self._original = original.folder
        self.git = Git(original.workspace, folder)

    def update(self) -> None:
        """Make it hold what the repository holds now. Raises `OSError` where links cannot be made."""
        private_folder(self._folder / "refs")
        (self._folder / "HEAD").write_text("ref: refs/heads/none\n")
        spare, original = self._folder / "objects", self._original / "objects"
        (private_folder(spare / "info") / "alternates").write_bytes(b"\n".join(map(os.fsencode, self._borrowed())))
        for name in os.listdir(original) if original.is_dir() else ():
            if name == "pack" or len(name) == 2:
                _mirror(original / name, private_folder(spare / name))

    def release_old_packs(self) -> None:
        """Those that git has replaced, and that would now take room."""
        for file in self._folder.glob("objects/pack/*"):
            if file.stat().st_nlink == 1:
                file.unlink()

    def _borrowed(self) -> list[Path]:
        """Where a linked worktree or a shared clone keeps its objects. Deleting `.git` loses only the way there."""
        objects = self._original / "objects"
        shared = [self._original / line / "objects" for line in _lines(self._original / "commondir")]
        return [path.resolve() for path in (*shared, *(objects / line for line in _lines(objects / "info/alternates")))]


def _lines(file: Path) -> list[str]:
    lines = file.read_bytes().splitlines() if file.is_file() else ()
    return [os.fsdecode(line) for line in lines if line and not line.startswith(b"#")]


def _mirror(original: Path, spare: Path) -> None:
    """An object's file never changes, so its name tells all."""
    wanted, held = set(os.listdir(original)), set(os.listdir(spare))
    for name in wanted - held:
        os.link(f"{original}/{name}", f"{spare}/{name}", follow_symlinks=False)
    for name in held - wanted:
        os.unlink(f"{spare}/{name}")
