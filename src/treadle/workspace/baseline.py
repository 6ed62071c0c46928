"""The private repository that measures and merges the changes of a copy of the workspace.

Work in the copy can neither confuse it by committing nor make it run a program, and it serves a plain folder too.
"""

import os
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from treadle.base.config.folders import private_folder
from treadle.base.git import run_git
from treadle.kernel.errors import TreadleError
from treadle.workspace.finder import is_leaf, is_regular

BYTE_FOR_BYTE = "* -text -filter -ident -working-tree-encoding !diff\n"
MARKER = "the thread's copy"
REGULAR, ABSENT = ("100644", "100755"), "000000"

Entry = tuple[str, str]
"""A file's mode and blob in a tree."""


class WorktreeError(TreadleError):
    """A copy could not be made, or its changes no longer fit the workspace."""


class Merge(NamedTuple):
    """The trees of the two sides and of their merge, which has markers in the text files among its `conflicts`."""

    original: str
    copy: str
    result: str
    conflicts: list[str]


class Baseline:
    """Records the files of the original and of its copy as git's trees, in the `private` folder."""

    def __init__(self, private: Path, source: Path, root: Path) -> None:
        self.folder, self._private, self._root, self._writable = private / "baseline", private, root, (source, root)
        self.borrowed: Collection[str] = ()
        """The commits and trees that need the original's objects, which git may prune while a copy lasts."""

    def create(self) -> None:
        self.git(self._root.parent, "init", "--bare", "--template=", str(self.folder))
        (private_folder(self.folder / "info") / "attributes").write_text(BYTE_FOR_BYTE)

    def add(self, names: Collection[str], folder: Path) -> str:
        """Add files of the copy or the original to the index, and return the tree that it then holds."""
        self.run("update-index", "--add", "--replace", "-z", "--stdin", tree=folder, input=_joined(names))
        return self.run("write-tree").decode().strip()

    def record(self, tree: str, names: Collection[str], folder: Path | None) -> str:
        """A tree like `tree`, with these files as they are in `folder`, or without them."""
        present = {name for name in names if folder and is_file(folder / name)}
        self.run("read-tree", "--reset", tree)
        self.run("update-index", "--force-remove", "-z", "--stdin", input=_joined(set(names) - present))
        return self.add(present, folder or self._root)

    def replaced(self, tree: str, entries: Mapping[str, Entry]) -> str:
        """A tree like `tree`, with these entries."""
        self.run("read-tree", "--reset", tree)
        index = [f"{mode} {blob}\t{name}" for name, (mode, blob) in entries.items()]
        self.run("update-index", "-z", "--index-info", input=_joined(index))
        return self.add((), self._root)

    def files(self, tree: str) -> set[str]:
        return set(names_of(self.run("ls-tree", "-r", "-z", "--name-only", tree)))

    def entries(self, before: str, after: str) -> dict[str, tuple[Entry, Entry]]:
        """Each file that differs between two trees, as it is in both."""
        fields = iter(names_of(self.run("diff-tree", "-r", "-z", before, after)))
        rows = ((line[1:].split(), name) for line, name in zip(fields, fields, strict=True))
        return {name: ((row[0], row[2]), (row[1], row[3])) for row, name in rows}

    def distances(self, before: str, after: str) -> Counter[str]:
        """How many lines of each text file are added or removed between two trees."""
        rows = (row.split("\t", 2) for row in names_of(self.run("diff-tree", "-r", "-z", "--numstat", before, after)))
        return Counter({name: int(added) + int(removed) for added, removed, name in rows if added != "-"})

    def patch(self, before: str, after: str) -> bytes:
        return self.run("diff-tree", "-r", "--patch", "--binary", before, after)

    def apply(self, folder: Path, before: str, after: str) -> None:
        """Take the files in `folder` from one tree to another, or change none."""
        if patch := self.patch(before, after):
            with _keeping_modes([folder / name for name in self.entries(before, after)]):
                self.run("apply", "--whitespace=nowarn", "--no-ignore-whitespace", tree=folder, input=patch)

    def merge(self, start: str, original: str, copy: str, in_the_way: Collection[str]) -> Merge:
        """The merge of two trees. The original's files that are `in_the_way` of the copy's are conflicts."""
        theirs, conflicts, merged = self.entries(start, copy), [], {}
        for name, (base, ours) in self.entries(start, original).items():
            if name in in_the_way:
                conflicts.append(name)
                continue
            merged[name], clean = self._merge_file(theirs[name][1], base, ours) if name in theirs else (ours, True)
            if not clean:
                conflicts.append(name)
        return Merge(original, copy, self.replaced(copy, merged), conflicts)

    def run(self, *words: str, tree: Path | None = None, input: bytes = b"") -> bytes:
        return self.git(tree or self._root, f"--git-dir={self.folder}", "--work-tree=.", *words, input=input)

    def git(self, cwd: Path, *words: str, input: bytes = b"") -> bytes:
        """What git prints in any of the repositories."""
        try:
            done = run_git(*words, cwd=cwd, writable=self._writable, input=input)
        except FileNotFoundError:
            raise WorktreeError("An isolated copy needs git. Install it.") from None
        if done.returncode:
            raise WorktreeError(f"{self._pruning_note()}git: {done.stderr.decode(errors='replace').strip()}")
        return done.stdout

    def _pruning_note(self) -> str:
        words = f"--git-dir={self.folder}", "rev-list", "--objects", "--no-walk", "--quiet", *self.borrowed, "--"
        if not (self.borrowed and run_git(*words, cwd=self._private, writable=self._writable).returncode):
            return ""
        return (
            "Git has pruned from your repository what the copy began with, as it may after an amend or a rebase. "
            f"The thread's files are still in {self._root}: take what you need, then discard the copy.\n"
        )

    def _merge_file(self, theirs: Entry, base: Entry, ours: Entry) -> tuple[Entry, bool]:
        """What the copy's and the original's changes to one file come to, and whether they agree."""
        mode = ours[0] if theirs[0] == base[0] else theirs[0]
        if theirs == ours or not (theirs[0] in REGULAR and ours[0] in REGULAR):
            return theirs, theirs == ours
        if len({theirs[1], base[1], ours[1]}) < 3:
            return (mode, ours[1] if theirs[1] == base[1] else theirs[1]), True
        for side, (kind, blob) in {"copy": theirs, "base": base, "original": ours}.items():
            (self._private / side).write_bytes(b"" if kind == ABSENT else self.run("cat-file", "blob", blob))
        labels = "-L", MARKER, "-L", "before", "-L", "the workspace"
        done = run_git("merge-file", *labels, "copy", "base", "original", cwd=self._private, writable=self._writable)
        stored = self.run("hash-object", "-w", "--stdin", input=(self._private / "copy").read_bytes())
        return (mode, stored.decode().strip()), not done.returncode


def is_file(path: Path) -> bool:
    """Whether it is a file or a link, and lies behind no link."""
    return is_leaf(path) and path.parent.resolve() == path.parent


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


def _joined(names: Collection[str]) -> bytes:
    return b"".join(os.fsencode(name) + b"\0" for name in names)


def names_of(output: bytes) -> list[str]:
    return [os.fsdecode(name) for name in output.split(b"\0") if name]
