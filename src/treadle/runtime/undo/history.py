"""What a thread did to the files: its points, their diffs, and the files that it started with."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from treadle.base.diff import unified
from treadle.base.secrets import is_secret_path
from treadle.checkpoints.nofollow import folders_above
from treadle.checkpoints.recorder import Recorder
from treadle.checkpoints.revert import Restorer
from treadle.checkpoints.values import ORIGIN, Caveat, Point, Where
from treadle.checkpoints.versions import Edit, Version, net_changes, runs_by_path, shown
from treadle.kernel.errors import ConfigError, TreadleError
from treadle.kernel.messages import Diff
from treadle.kernel.state import Record, State
from treadle.runtime.undo.timeline import Mark, Timeline


class FileHistory:
    """One thread's part of the store, by turn and step."""

    def __init__(self, records: Callable[[], Iterator[Record]], state: State, recorder: Recorder) -> None:
        self._recorder, self._store = recorder, recorder.store
        self._origin = ORIGIN.get(state)
        self.timeline = Timeline(records, state)
        if any(not open.alive for open in self._store.changelog.open_windows()):
            recorder.scan()  # to find what a call did before Treadle was killed
        self._windows: dict[tuple[str, str | None], list[int]] = {}
        for turn in {mark.turn_id for mark in self.timeline.marks}:
            for window, step in self._store.changelog.windows_of(turn):
                for key in ((turn, None), (turn, step)):
                    self._windows.setdefault(key, []).append(window)

    def windows(self, marks: Iterable[Mark]) -> list[int]:
        return sorted({window for mark in marks for window in self._windows.get((mark.turn_id, mark.step_id), ())})

    def windows_from(self, start: Mark, *, live_only: bool) -> list[int]:
        """Of that point and every later one."""
        later = [mark for mark in self.timeline.marks if mark.position >= start.position]
        left = self.windows(mark for mark in later if live_only and not mark.live and mark.step_id)
        return sorted(set(self.windows(mark for mark in later if mark.live or not live_only)) - set(left))

    def check_held(self, turn: int, windows: Sequence[int]) -> None:
        """A record with a gap must not pass for a whole one."""
        origin = self._origin
        is_gone = origin and (origin.store != self._store.database.id or turn < origin.first_turn)
        if is_gone or self._store.changelog.any_pruned(windows):
            raise TreadleError(
                f"The checkpoints from turn {turn} on are not all there: they were pruned, removed or switched off, "
                "or the thread ran in a copy. `treadle undo --conversation` can still go back without the files."
            )

    def points(self) -> list[Point]:
        marks = [mark for mark in self.timeline.marks if mark.live]
        return [
            replace(mark.point, changes=net_changes(self._store.changelog.edits(self.windows([mark]))))
            for mark in marks
        ]

    def diffs(self, of: Where | None) -> list[Diff]:
        marks = self.timeline.marks if of is None else [self.timeline.find(of)]
        if not marks:
            return []
        self.check_held(marks[0].point.turn, windows := self.windows(marks))
        runs = runs_by_path(self._store.changelog.edits(windows, undone_too=of is not None))
        return [self._diff(edit) for run in runs.values() for edit in run if not edit.only_folders]

    def restore_start(self, folder: Path) -> list[Caveat]:
        store, origin = self._store, self._origin
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise ConfigError(f"{folder} is not empty.")
        pruned = store.database.note("pruned through") or 0
        if origin and (origin.store != store.database.id or origin.first_turn or pruned > origin.edit):
            raise TreadleError("The files that this thread started with are no longer in the checkpoint store.")
        self._recorder.scan(thorough=True)
        tree: dict[str, Version | None] = dict(store.snapshot.below(""))
        for edit in reversed(store.changelog.edits_after(origin.edit) if origin else []):
            tree[edit.path] = edit.before
        copies = self._recorder.fetched(tree.values())
        wanted = {
            path: copies.get(version, version)
            for path, version in tree.items()
            if version and ".git" not in path.split("/") and all(map(tree.get, folders_above(path)))
        }
        moves = [Edit(path, None, version) for path, version in wanted.items() if version.copied]
        failed = Restorer(folder.resolve(), store.contents, {}).apply(moves)
        failed |= {path: "the store has no copy of it" for path, version in wanted.items() if not version.copied}
        return [Caveat(shown(path), reason) for path, reason in sorted(failed.items())]

    def _diff(self, edit: Edit) -> Diff:
        path, (old, new) = shown(edit.path), (None if v and v.is_folder else v for v in (edit.before, edit.after))
        names = f"a/{path}" if old else "/dev/null", f"b/{path}" if new else "/dev/null"
        head = f"diff --git a/{path} b/{path}\n{_modes(old, new)}"
        if old and new and old.content == new.content:
            return Diff(path, head)
        if is_secret_path(path):
            return Diff(path, f"{head}Secret files {names[0]} and {names[1]} differ\n")
        before, after = (self._store.contents.text(version) if version else b"" for version in (old, new))
        if before is None or after is None:
            return Diff(path, f"{head}Binary files {names[0]} and {names[1]} differ\n")
        return Diff(path, head + unified(*names, before.decode(errors="replace"), after.decode(errors="replace")))


def _modes(old: Version | None, new: Version | None) -> str:
    if old and new:
        return f"old mode {_mode(old)}\nnew mode {_mode(new)}\n" if old.mode != new.mode else ""
    return f"new file mode {_mode(new)}\n" if new else f"deleted file mode {_mode(old)}\n" if old else ""


def _mode(version: Version) -> str:
    return f"{version.mode:o}" if version.is_file else "120000"
