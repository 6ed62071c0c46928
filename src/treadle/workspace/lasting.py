"""A thread's own copy of the workspace, which outlasts every process until it is landed or discarded."""

import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Self

import msgspec

from treadle.base.config.folders import Folders, folder_key, private_folder, workspace_of, write_private
from treadle.base.scratch import CLAIM, delete_tree
from treadle.checkpoints.values import listed
from treadle.checkpoints.versions import shown
from treadle.journal import moves
from treadle.journal.copies import RECORD, SUFFIX, SavedCopy
from treadle.journal.file import read_header
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import LandConflict
from treadle.kernel.events import Change
from treadle.kernel.state import State
from treadle.workspace import ignored
from treadle.workspace.baseline import MARKER
from treadle.workspace.finder import is_leaf, is_regular, walk_all
from treadle.workspace.worktree import Origin, Worktree

ORIGIN = "origin.v1.json"


class LastingWorktree(Worktree):
    """Its files are in the data folder's `copies/`, and its baseline is beside the thread's journal."""

    @classmethod
    def make(cls, journal: Path, cwd: Path, folders: Folders, *, sandboxed: bool) -> SavedCopy:
        """Copy the workspace around `cwd`. Until the last step it is a scratch folder, so a kill leaves nothing."""
        copy = cls(cwd, folders, parent=private_folder(folders.data / "copies"))
        copy.add_dependencies(sandboxed=sandboxed)
        with copy.filling(), copy._claim:
            copy._save_origin()
            (saved := SavedCopy(str(copy.root), str(copy.cwd), str(copy.source))).save(copy.private)
            private_folder(journal.parent)
            delete_tree(place := journal.with_suffix(SUFFIX))  # what a kill left of an earlier copy
            (copy.private.rename(place) / CLAIM).unlink()
        return saved

    @classmethod
    def open(cls, journal: Path, saved: SavedCopy, cwd: Path) -> Self:
        """The copy that a thread in `cwd` has."""
        copy = cls.__new__(cls)
        copy.source, copy.root, copy.cwd = workspace_of(cwd), saved.existing_root(journal), Path(saved.cwd)
        copy.private, copy._cancel = journal.with_suffix(SUFFIX).resolve(), CancelToken()
        copy._origin = msgspec.convert(json.loads((copy.private / ORIGIN).read_bytes()), Origin)
        copy._baseline.borrowed = [*filter(None, (copy._origin.tree, copy._origin.commit, copy._origin.merged))]
        if saved.source != str(copy.source) and (header := read_header(journal)) and Path(header.cwd) == cwd:
            copy._follow(saved)
        return copy

    def count_changes(self) -> None:
        SavedCopy(str(self.root), str(self.cwd), str(self.source), len(self.changed_files())).save(self.private)

    def require_no_conflict(self, state: State | None = None, *, branch: bool = False) -> None:
        """Raise if an update's conflicts are unresolved, or, unless for a `branch`, if there are new ones."""
        can_branch = False
        if names := self._marked(self._origin.conflicts):
            why = f"Conflict markers are left in {listed([*map(shown, names)])}, in {self.root}."
        elif names := self._undecided(state):
            why = f"The thread has not finished resolving {listed([*map(shown, names)])}, in {self.root}."
        elif not branch and (names := self._merge().conflicts):
            why, can_branch = self._conflict(names), self._origin.commit is not None
        else:
            return
        raise LandConflict(f"{why} Nothing was changed.", tuple(map(shown, names)), can_branch)

    def replacement_warning(self) -> str:
        names = self._origin.unmarked and sorted(self._origin.unmarked.keys() & self.changed_files())
        whole = ", ".join(map(shown, names))
        return whole and f"The thread's version replaces yours in {whole}, where the two could not be merged."

    def update(self, state: State) -> list[str]:
        """Merge into the copy all that has changed in the original, and return the files that conflict.

        Text gets conflict markers, and any other such file stays as the copy has it.
        """
        origin, merge = self._origin, self._merge(whole=True)
        conflicts = *self._marked(origin.conflicts), *self._undecided(state)
        self._baseline.apply(self.root, merge.copy, merge.result)
        origin.copied, origin.conflicts = self._originals(), sorted({*conflicts, *merge.conflicts})
        others = self._baseline.files(merge.original) - origin.copied
        origin.tree = self._baseline.record(merge.original, others, None)
        origin.extras = {name: stamp for name, stamp in origin.extras.items() if name not in origin.copied}
        unmarked = set(merge.conflicts).difference(self._marked(merge.conflicts))
        replacing = self._baseline.entries(merge.original, merge.result)
        origin.unmarked |= {name: new for name, (_, new) in replacing.items() if name in unmarked}
        if origin.commit is not None:
            head = self._in_original("rev-list", "--ignore-missing", "-1", "HEAD", "--").decode().strip()
            origin.merged = "" if head == origin.commit else head
        origin.turns = state.turns
        self._save_origin()
        return origin.conflicts

    def committable_changes(self) -> tuple[Change, ...]:
        """The changes to files that git does not ignore."""
        returning = self._sort()[1]
        return tuple(change for name, change in self.changed_files().items() if name not in returning)

    def set_aside(self, *, branch: bool) -> str:
        """Keep beside the journal the ignored work that will not land. Returns what to tell the user."""
        _, returning, left = self._sort()
        place, kept = self.private.with_suffix(".ignored") / self.root.parent.name, list[Path]()
        for entry in map(self.root.joinpath, returning.union(left) if branch else left):
            if ignored.may_be_handmade(entry, files := [*filter(is_leaf, walk_all(entry))]):
                kept += files
        for file in kept:
            (twin := private_folder(place / file.parent.relative_to(self.root)) / file.name).unlink(missing_ok=True)
            shutil.copy2(file, twin, follow_symlinks=False)
        return f"Other than packages and large builds, the ignored work is kept in {place}" if kept else ""

    def has_branch(self, name: str) -> bool:
        return self._origin.commit is not None and bool(self._in_original("for-each-ref", f"refs/heads/{name}"))

    def _marked(self, names: list[str]) -> list[str]:
        """Those of the files that hold an update's markers."""
        files = (name for name in names if is_regular(self.root / name))
        return [name for name in files if f"<<<<<<< {MARKER}".encode() in (self.root / name).read_bytes()]

    def _undecided(self, state: State | None) -> list[str]:
        """The conflicts without markers that nobody has touched, unless a turn has finished since the update."""
        origin = self._origin
        if not (origin.unmarked and state) or (state.turns > origin.turns and state.last_stop == "end_turn"):
            return []
        changed = self._baseline.entries(*self._trees())
        return [name for name in origin.conflicts if name in changed and changed[name][1] == origin.unmarked.get(name)]

    def _follow(self, saved: SavedCopy) -> None:
        """Borrow git's objects from where the workspace has moved to."""
        for repository in (self._baseline.folder, self.root / ".git"):
            file = repository / "objects/info/alternates"
            if is_regular(file) and file.resolve() == file:
                write_private(file, file.read_bytes().replace(os.fsencode(saved.source), os.fsencode(self.source)))
        msgspec.structs.replace(saved, source=str(self.source)).save(self.private)

    def _save_origin(self) -> None:
        """Unlike msgspec's, this JSON can hold a file's name that is not UTF-8."""
        write_private(self.private / ORIGIN, json.dumps(msgspec.structs.asdict(self._origin), default=list).encode())


def delete(journal: Path, saved: SavedCopy, folders: Folders) -> None:
    """Remove a thread's copy, with all that is filed under its path."""
    (journal.with_suffix(SUFFIX) / RECORD).unlink()
    key = folder_key(Path(saved.root))
    filed = (*(pattern.format(key) for pattern in moves.FILED_BY_WORKSPACE), f"package-caches/{key}")
    for path in (Path(saved.root).parent, journal.with_suffix(SUFFIX), *map(folders.data.joinpath, filed)):
        delete_tree(path)
        with suppress(OSError):
            path.unlink()
