"""An isolated copy of a workspace, whose changes come back as one patch.

The copy of a git repository is a repository of its own that borrows the original's objects, so nothing is registered
in the user's `.git`. Changes are measured by a second, private repository, the baseline. Work in the copy can neither
confuse that one by committing nor make it run a program, and a plain folder needs no other treatment.
"""

import os
import re
import shutil
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from treadle.base.config.folders import Folders, private_folder, workspace_of
from treadle.base.git import run_git
from treadle.base.scratch import Scratch
from treadle.base.secrets import is_dotenv
from treadle.checkpoints.versions import shown
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import TreadleError
from treadle.kernel.events import Change
from treadle.workspace.finder import is_regular, names_in, walk, walk_all

FOLDERS = ("node_modules", "bower_components", ".yarn", "vendor", ".bundle", "Pods", "deps", ".treadle")
MAX_COPIED_BYTES = 16 << 20
# The files in which a virtual environment spells out its own place, or the project's.
LOCATED = ("bin/*", "lib/*/site-packages/*.pth", "lib/*/site-packages/*.egg-link", "lib/*/site-packages/*editable*.py")

MAX_FILES = 500_000
MAX_BYTES = 10 << 30
KINDS: dict[str, Any] = {"A": "added", "D": "deleted", "M": "modified", "T": "modified"}
BYTE_FOR_BYTE = "* -text -filter -ident -working-tree-encoding !diff\n"
APPLY = ("apply", "--whitespace=nowarn", "--no-ignore-whitespace")
_APPLYING = threading.Lock()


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
    if is_regular(file) and b"\0" not in (text := file.read_bytes()):
        place = re.escape(os.fsencode(source)) + rb"(?![\w.-])"
        if (moved := re.sub(place, lambda _: os.fsencode(root), text)) != text:
            file.chmod(file.stat().st_mode | 0o200)
            file.write_bytes(moved)


class WorktreeError(TreadleError):
    """A copy could not be made, or its changes no longer fit the workspace."""


class Worktree(Scratch):
    """A copy of the workspace around `cwd`, with its uncommitted work and without what git ignores."""

    def __init__(self, cwd: Path, folders: Folders, cancel: CancelToken | None = None) -> None:
        self.source = workspace_of(cwd)
        super().__init__(folders)
        self.root = self.readable / (self.source.name or "root")
        self.cwd = self.root / cwd.relative_to(self.source)
        """The place in the copy that matches the given `cwd`."""
        self._baseline = self.private / "baseline"
        self._cancel = cancel or CancelToken()
        self._dependencies: set[str] = set()
        with self.filling():
            self._fill()

    def add_dependencies(self, *, sandboxed: bool) -> None:
        """Add what the project needs to run, such as `node_modules`, `.venv` and `.env`. None of it comes back."""
        with self.filling():
            self._dependencies = bring(self.source, self.root, self._copied, self._cancel, sandboxed=sandboxed)

    def changes(self) -> tuple[Change, ...]:
        """The files that differ from when the copy was made."""
        return tuple(self.changed_files().values())

    def changed_files(self) -> dict[str, Change]:
        """Each change, by the file's real name."""
        fields = iter(_names(self._difference("--name-status", "-z")))
        return {name: Change(shown(name), KINDS[letter]) for letter, name in zip(fields, fields, strict=True)}

    def patch(self) -> bytes:
        """The changes, in the form that `git apply` takes. Empty if there are none."""
        return self._difference("--patch", "--binary")

    def apply(self) -> tuple[Change, ...]:
        """Make the same changes in the original, keeping edits made there meanwhile. It does all or nothing."""
        if changed := self.changed_files():
            try:
                with _APPLYING, _keeping_modes([self.source / name for name in changed]):
                    self._in_baseline(*APPLY, tree=self.source, input=self.patch())
            except WorktreeError as error:
                raise WorktreeError(f"The changes conflict with newer ones in {self.source}. {error}") from None
        return tuple(changed.values())

    @contextmanager
    def filling(self) -> Iterator[None]:
        """A block that prepares the copy, which is deleted if that fails."""
        try:
            yield
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise WorktreeError(f"{self.source} cannot be copied: {error}") from None
            raise

    def _fill(self) -> None:
        self._git(self.root.parent, "init", "--bare", "--template=", str(self._baseline))
        (private_folder(self._baseline / "info") / "attributes").write_text(BYTE_FOR_BYTE)
        tracked = self._clone() if (self.source / ".git").exists() else []
        self.cwd.mkdir(parents=True, exist_ok=True)
        self._copied = _files(self.source, tracked)
        for secret in {name for name in self._copied if is_dotenv(os.path.basename(name))}.difference(tracked):
            del self._copied[secret]  # even where nobody has told git to ignore it
        if sum(self._copied.values()) > MAX_BYTES:
            raise WorktreeError(f"{self.source} holds over 10 GiB that git does not ignore: too much to copy.")
        for name in self._copied:
            self._cancel.check()
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):
                shutil.copy2(self.source / name, self.root / name, follow_symlinks=False)
        self._record()
        self._start = self._in_baseline("write-tree").decode().strip()

    def _clone(self) -> list[str]:
        """Give the copy the original's history and branch. Returns the files that git tracks."""
        self._git(self.source, "clone", "--shared", "--no-checkout", "--template=", ".", str(self.root))
        self._git(self.root, "config", "--remove-section", "remote.origin")
        self._git(self.root, "reset", "--quiet", "--no-refresh")
        with suppress(FileNotFoundError):  # so that the baseline stores only what the repository lacks
            shutil.copy(self.root / ".git/objects/info/alternates", self._baseline / "objects/info")
        return _names(self._git(self.source, "ls-files", "-z"))

    def _record(self) -> None:
        present = _files(self.root, self._copied).keys() - self._dependencies
        gone = [name for name in _names(self._in_baseline("ls-files", "-z")) if name not in present]
        for flag, names in (("--force-remove", gone), ("--add", list(present))):
            if names:
                self._in_baseline("update-index", flag, "-z", "--stdin", input=b"\0".join(map(os.fsencode, names)))

    def _difference(self, *form: str) -> bytes:
        self._record()
        return self._in_baseline("diff-index", "--cached", *form, self._start)

    def _in_baseline(self, *words: str, tree: Path | None = None, input: bytes = b"") -> bytes:
        return self._git(tree or self.root, f"--git-dir={self._baseline}", "--work-tree=.", *words, input=input)

    def _git(self, cwd: Path, *words: str, input: bytes = b"") -> bytes:
        try:
            done = run_git(*words, cwd=cwd, writable=(self.source, self.root), input=input)
        except FileNotFoundError:
            raise WorktreeError("An isolated copy needs git. Install it.") from None
        if done.returncode:
            raise WorktreeError(f"git: {done.stderr.decode(errors='replace').strip()}")
        return done.stdout


def _files(root: Path, also: Collection[str]) -> dict[str, int]:
    """The size of each file and link below `root` that git does not ignore, and of those in `also` that exist."""
    rules = {"read_ignore_files": False, "read_parents_ignores": False, "require_git": False}
    sizes = {}
    for path in walk(root, lambda path: path != root and _is_foreign(path), **rules):
        if path.is_symlink() or path.is_file():
            sizes[str(path.relative_to(root))] = path.lstat().st_size
        if len(sizes) > MAX_FILES:
            raise WorktreeError(f"{root} holds over {MAX_FILES:,} files that git does not ignore: too many to copy.")
    for name in set(also) - sizes.keys():
        if ((path := root / name).is_symlink() or path.is_file()) and path.parent.resolve() == path.parent:
            sizes[name] = path.lstat().st_size
    return sizes


def _is_foreign(path: Path) -> bool:
    """Whether it is no part of the work, even if git does not ignore it. Only root reads a container's data."""
    closed = not os.access(path, os.R_OK | os.X_OK) and os.path.isdir(path) and not path.is_symlink()
    return closed or path.name in (".git", "node_modules") or is_environment(path)


@contextmanager
def _keeping_modes(paths: list[Path]) -> Iterator[None]:
    """Restore the files' modes afterwards. Git would make a private file readable to all."""
    modes = {path: path.stat().st_mode for path in paths if is_regular(path)}
    yield
    for path, mode in modes.items():
        if is_regular(path):
            if (executable := path.stat().st_mode & 0o100) != mode & 0o100:
                mode = mode | (mode & 0o444) >> 2 if executable else mode & ~0o111
            path.chmod(mode & 0o777)


def _names(output: bytes) -> list[str]:
    return [os.fsdecode(name) for name in output.split(b"\0") if name]
