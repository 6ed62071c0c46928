"""Works out how to take edits back from the workspace as it is now, keeping whatever was done since."""

import stat
from collections.abc import Callable, Mapping, Sequence

from treadle.checkpoints.nofollow import folders_above, joined
from treadle.checkpoints.storage.contents import EMPTY
from treadle.checkpoints.storage.versions import (
    FOLDER,
    LINKED,
    Edit,
    Version,
    folder_moves,
    is_folder,
    runs_by_path,
    shown,
)
from treadle.checkpoints.store import Store
from treadle.checkpoints.undoing.merging import merged
from treadle.checkpoints.values import Caveat

Chooses = Callable[[str], bool]


class Plan:
    """A path is reverted whole or not at all, and nothing is overwritten that the store does not hold."""

    def __init__(
        self, store: Store, edits: Sequence[Edit], keeps: Chooses, accepts_doubt: Chooses, *, redo: bool = False
    ) -> None:
        self._store = store
        self.moves: dict[str, Edit] = {}
        self.merged: set[str] = set()
        self.kept: list[str] = []
        self.uncertain: list[Caveat] = []
        self.conflicts: list[Caveat] = []
        self.lost: list[Caveat] = []
        self.rebuildable: list[str] = []
        self._left: set[str] = set()
        self._keeps = keeps
        self._doubts = {edit.path: edit.doubt for edit in edits if edit.doubt and not accepts_doubt(edit.path)}
        runs = runs_by_path(edits)
        wanted = {above for path in runs for above in (path, *folders_above(path))}
        self._now = {path: entry.version for path, entry in store.picture.lookup(wanted).items()}

        self._move_folders_back(runs)
        for path, run in runs.items():
            if path not in self.moves and any(edit.before != self._now.get(path) for edit in run):
                self._decide(path, run)
        self._spare_large_files(redo=redo)
        self._fit_together()
        while self._spare_renamed(edits):
            self._fit_together()
        self._make_missing_folders()

    def settles(self, path: str) -> bool:
        """Whether the path's edits will have been taken back."""
        return path not in self._left

    def _move_folders_back(self, runs: Mapping[str, Sequence[Edit]]) -> None:
        """Those that are left out, such as a nested `.git`, and so can only be moved."""
        whole = [Edit(path, run[0].before, run[-1].after) for path, run in runs.items() if run]
        for went, came in folder_moves(whole):
            is_there = is_folder(self._now.get(came.path)) and went.path not in self._now
            is_wanted = not any(self._keeps(path) or path in self._doubts for path in (went.path, came.path))
            if is_there and is_wanted and not (went.after or came.before):
                self.moves |= {edit.path: Edit(edit.path, edit.after, edit.before) for edit in (went, came)}

    def _decide(self, path: str, run: Sequence[Edit]) -> None:
        first = run[0].before
        if first and first.is_folder and not first.copied and self._store.coverage.was_rebuildable(path):
            if path not in self._now:
                self.rebuildable.append(path)
        elif self._keeps(path):
            self._left.add(path)
            self.kept.append(shown(path))
        elif path in self._doubts:
            self._leave(path, self.uncertain, self._doubts[path])
        else:
            self._revert(path, run)

    def _revert(self, path: str, run: Sequence[Edit]) -> None:
        target = now = self._now.get(path)
        for edit in reversed(run):
            if edit.before and not self._store.contents.can_restore(edit.before):
                return self._leave(path, self.lost, _why_lost(edit.before))
            if target in (edit.before, edit.after) or (is_folder(target) and not edit.before and is_folder(edit.after)):
                target = edit.before
            elif target and (combined := merged(self._store.contents, edit.after, target, edit.before)):
                target = combined
                self.merged.add(path)
            elif not (target or edit.before):
                continue
            else:
                return self._leave(path, self.conflicts, f"it was {'changed' if target else 'deleted'} afterwards")
        if target != now:
            self.moves[path] = Edit(path, now, target)
        return None

    def _spare_large_files(self, *, redo: bool) -> None:
        """A file with no copy is removed only where that is a rename, or where the agent had deleted it before."""
        contents = self._store.contents
        restored = {move.after.content for move in self.moves.values() if move.after}
        for path, move in tuple(self.moves.items()):
            if not (now := move.before) or now.copied or now.moved:
                continue
            if not (contents.can_restore(now) and (redo or now.content in restored)):
                self._leave(path, self.lost, "it is too large to copy, so undo does not remove it")

    def _spare_renamed(self, edits: Sequence[Edit]) -> bool:
        """A file that cannot go back to its old name stays under its new one. Says whether any does."""
        held: dict[str, list[bytes]] = {}
        went_to: dict[bytes, list[str]] = {}
        for edit in edits if self._left else ():
            if edit.before and edit.before.content not in (FOLDER, EMPTY):
                held.setdefault(edit.path, []).append(edit.before.content)
            if edit.after:
                went_to.setdefault(edit.after.content, []).append(edit.path)
        pending, count = sorted(self._left), len(self.moves)
        while pending:
            source = pending.pop()
            for path in (path for content in held.pop(source, ()) for path in went_to.pop(content, ())):
                pending.append(path)
                if path in self.moves:
                    self._leave(path, self.conflicts, f"it holds what was in {shown(source)}, which stays as it is")
        return len(self.moves) < count

    def _fit_together(self) -> None:
        """A folder goes only once it is empty, and a file comes back only into a real folder."""
        for path in sorted(self.moves, reverse=True):
            move = self.moves[path]
            if is_folder(move.before) and not is_folder(move.after):
                inner = (self.moves.get(joined(path, name)) for name in self._store.picture.entries(path))
                if not all(other and not other.after for other in inner):
                    self._leave(path, self.conflicts if move.after else [], "it is now a folder that holds other files")
        for path in sorted(self.moves):
            if self._store.coverage.is_forbidden(path):
                self._leave(path, self.lost, "undo never writes to git's folder or to Treadle's")
            for above in folders_above(path) if self._will_be(path) else ():
                if (version := self._will_be(above)) and not version.is_folder:
                    self._leave(path, self.conflicts, f"{shown(above)} is no longer a folder")
                    break

    def _make_missing_folders(self) -> None:
        """Those that were deleted afterwards, and that a file comes back into."""
        for folder in {above for move in self.moves.values() if move.after for above in folders_above(move.path)}:
            if not self._will_be(folder):
                self.moves[folder] = Edit(folder, None, Version(stat.S_IFDIR | 0o755, FOLDER))

    def _will_be(self, path: str) -> Version | None:
        if path in self.moves:
            return self.moves[path].after
        return self._now.get(path)

    def _leave(self, path: str, caveats: list[Caveat], reason: str) -> None:
        self.moves.pop(path, None)
        self.merged.discard(path)
        self._left.add(path)
        caveats.append(Caveat(shown(path), reason))


def _why_lost(version: Version) -> str:
    if version.content.startswith(LINKED):
        return "it was too large to copy, and was changed in place or is no longer held"
    return "checkpoints leave this folder out" if version.is_folder else "it could not be copied"
