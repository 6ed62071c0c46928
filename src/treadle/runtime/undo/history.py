"""What a thread did to the files: its points, their diffs, and the files that it started with."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial, reduce
from itertools import islice
from pathlib import Path
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from treadle.base.config.folders import Folders
from treadle.base.config.settings import Settings
from treadle.base.diff import CUT, unified
from treadle.base.secrets import is_secret_path
from treadle.checkpoints.database import FILE
from treadle.checkpoints.recorder import Recorder, Worker
from treadle.checkpoints.revert import Restorer
from treadle.checkpoints.store import CheckpointStore, collect, folder_of, replace_links
from treadle.checkpoints.values import ORIGIN, Caveat, Point, Where, name_of
from treadle.checkpoints.versions import Edit, Version, folders_above, net_changes, runs_by_path, shown
from treadle.journal.conversation import locate, title_of
from treadle.journal.file import read_records, read_state
from treadle.kernel.errors import ConfigError, TreadleError
from treadle.kernel.events import Change
from treadle.kernel.messages import Diff, Message
from treadle.kernel.state import Added, Record, Slot, Snapshot, State, TurnBegan, apply

T = TypeVar("T")

REWOUND = Slot[list[tuple[int, int, int]]]("rewound", list[tuple[int, int, int]], [])
"""Each stretch that was undone, as its first turn, the step in that, and its last turn."""
MAX_LABEL_CHARS = 200
SHOWN_FILES, SHOWN_CHARS = 10, 20_000


class Mark(Struct):
    """Where a point is in the journal, and what its write windows are filed under."""

    point: Point
    record: int
    turn_id: str
    step_id: str | None
    """None for a whole turn."""
    live: bool = True
    """Whether it is still part of the conversation."""

    @property
    def position(self) -> tuple[int, int]:
        return self.point.turn, self.point.step


class Timeline:
    """A thread's turns and steps, each marked with whether an undo took it back."""

    def __init__(self, records: Callable[[], Iterator[Record]], now: State) -> None:
        self._records, self._now = records, now
        self.marks = _marks(records())
        stretches = REWOUND.get(now)
        for mark in self.marks:
            mark.live = not any((turn, step) <= mark.position < (last + 1, 0) for turn, step, last in stretches)

    def find(self, where: Where) -> Mark:
        if found := next((mark for mark in self.marks if mark.point.name == name_of(where)), None):
            return found
        raise ConfigError(f"This thread has no turn or step `{name_of(where)}`. `treadle undo --list` shows them.")

    def rewound_to(self, where: Where) -> State:
        mark = self.find(where)
        state = reduce(apply, islice(self._records(), mark.record), State())
        stretches = [*REWOUND.get(state), (*mark.position, self._now.turns)]
        if state.turn_id:
            state = state.without_turn("cancelled")
        return self._keeping_the_lasting(replace(state, slots=state.slots | {REWOUND.key: [*map(list, stretches)]}))

    def before_snapshot(self, undo_id: str) -> State:
        return self._keeping_the_lasting(reduce(apply, islice(self._records(), self.snapshot_of(undo_id)), State()))

    def snapshot_of(self, undo_id: str) -> int | None:
        """Where in the journal an undo moved the conversation, if it has."""
        return next((n for n, r in enumerate(self._records()) if isinstance(r, Snapshot) and r.undo == undo_id), None)

    def _keeping_the_lasting(self, state: State) -> State:
        """The state with what a rewind leaves alone: what was spent stays spent, and no turn's number recurs."""
        kept = {name: getattr(self._now, name) for name in ("queued", "turns", "steps", "requests", "usage", "lasting")}
        return replace(state, slots=state.slots | {key: self._now.slots[key] for key in self._now.lasting}, **kept)


def _marks(records: Iterable[Record]) -> list[Mark]:
    marks: list[Mark] = []
    turn = None
    for index, (record, number, step, _) in enumerate(locate(records)):
        match record:
            case TurnBegan(kind="compaction"):
                turn = None
            case TurnBegan():
                marks.append(turn := Mark(Point(number, 0, "", record.at), index, record.turn_id, None))
            case Added(message=message) if turn and message.role == "assistant":
                if marks[-1].point.step != step:
                    marks.append(Mark(Point(number, step, "", record.at), index, turn.turn_id, message.id))
                _add_label(marks[-1], message)
            case Added(message=message) if turn and marks[-1] is turn and message.role == "user":
                if message.kind == "said":  # the user's words, rather than a note that came before them
                    turn.point = replace(turn.point, label=message.text)
                elif not turn.point.label:
                    _add_label(turn, message)
    return marks


def _add_label(mark: Mark, message: Message) -> None:
    parts = (mark.point.label, *([*map(title_of, message.calls)] or [message.text.partition("\n\n")[0]]))
    mark.point = replace(mark.point, label="; ".join(filter(None, parts))[:MAX_LABEL_CHARS])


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
        return [replace(mark.point, changes=self.changes(mark)) for mark in self.timeline.marks if mark.live]

    def can_redo(self, thread: str) -> bool:
        return bool(self._store.changelog.latest(thread, "done"))

    def changes(self, mark: Mark) -> tuple[Change, ...]:
        return net_changes(self._store.changelog.edits(self.windows([mark])))

    def diffs(self, of: Where | None, part: slice = slice(None)) -> list[Diff]:
        return [_diff(self._store, edit) for edit in self._edits(of)[part]]

    def paths(self, of: Where | None) -> list[str]:
        """The path of each of the diffs, which takes no file to be read."""
        return [shown(edit.path) for edit in self._edits(of)]

    def _edits(self, of: Where | None) -> list[Edit]:
        marks = self.timeline.marks if of is None else [self.timeline.find(of)]
        if not marks:
            return []
        self.check_held(marks[0].point.turn, windows := self.windows(marks))
        runs = runs_by_path(self._store.changelog.edits(windows, undone_too=of is not None))
        return [edit for run in runs.values() for edit in run if not edit.only_folders]

    def restore_start(self, folder: Path) -> list[Caveat]:
        store, origin = self._store, self._origin
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise ConfigError(f"{folder} is not empty.")
        pruned = store.database.note("pruned through") or 0
        if origin and (origin.store != store.database.id or origin.first_turn or pruned > origin.edit):
            raise TreadleError("The files that this thread started with are no longer in the checkpoint store.")
        self._recorder.scan(thorough=True)
        tree: dict[str, Version | None] = {path: entry.version for path, entry in store.snapshot.below("")}
        for edit in reversed(store.changelog.edits_after(origin.edit) if origin else []):
            tree[edit.path] = edit.before
        copies = self._recorder.fetched(tree.values())
        wanted = {
            path: copies.get(version, version)
            for path, version in tree.items()
            if version and ".git" not in path.split("/") and all(map(tree.get, folders_above(path)))
        }
        moves = [Edit(path, None, version) for path, version in wanted.items() if version.copied]
        failed = Restorer(folder.resolve(), store.contents, {}, in_workspace=False).apply(moves)
        failed |= {path: "the store has no copy of it" for path, version in wanted.items() if not version.copied}
        return [Caveat(shown(path), reason) for path, reason in sorted(failed.items())]


def _diff(store: CheckpointStore, edit: Edit) -> Diff:
    path, (old, new) = shown(edit.path), (None if v and v.is_folder else v for v in (edit.before, edit.after))
    names = f"a/{path}" if old else "/dev/null", f"b/{path}" if new else "/dev/null"
    head = f"diff --git a/{path} b/{path}\n{_modes(old, new)}"
    if old and new and old.content == new.content:
        return Diff(path, head)
    if is_secret_path(path):
        return Diff(path, f"{head}Secret files {names[0]} and {names[1]} differ\n")
    before, after = (store.contents.text(version) if version else b"" for version in (old, new))
    if before is None or after is None:
        return Diff(path, f"{head}Binary files {names[0]} and {names[1]} differ\n")
    return Diff(path, head + unified(*names, before.decode(errors="replace"), after.decode(errors="replace")))


def command_changes(store: CheckpointStore, window: int, redact: Callable[[str], str]) -> dict[str, object]:
    """What a call surely changed, as fields of its `CallDetails`."""
    edits = (edit for edit in store.changelog.edits([window]) if not (edit.doubt or edit.only_folders))
    changed, changes = [run[-1] for run in runs_by_path(edits).values() if run], []
    for diff in (_diff(store, edit) for edit in changed[:SHOWN_FILES]):
        if len(text := redact(diff.unified)) > SHOWN_CHARS:
            text = text[: text.rfind("\n", 0, SHOWN_CHARS) + 1] + CUT
        changes.append(Diff(diff.path, text))
    return {"changed": len(changed), "changes": tuple(changes)} if changed else {}


def _modes(old: Version | None, new: Version | None) -> str:
    was, now = (version and (f"{version.mode:o}" if version.is_file else "120000") for version in (old, new))
    if was and now:
        return f"old mode {was}\nnew mode {now}\n" if was != now else ""
    return f"new file mode {now}\n" if now else f"deleted file mode {was}\n" if was else ""


def read_saved(
    journal: Path, read: Callable[[FileHistory], T], workspace: Path, folders: Folders, settings: Settings
) -> T:
    history = partial(FileHistory, partial(read_records, journal), read_state(journal))
    with closing(Worker(workspace, folders, settings, None, saved=True)) as worker:
        return worker.run(lambda recorder: read(history(recorder)))


def forget(thread: str, turns: Collection[str], workspace: Path, folders: Folders) -> None:
    """Drop a thread's records, and the contents that only those turns needed."""

    def erase(store: CheckpointStore) -> None:
        store.database.run("PRAGMA secure_delete = ON")
        store.changelog.forget(thread, turns)
        replace_links(store)
        collect(store.database)
        store.database.commit("PRAGMA wal_checkpoint(TRUNCATE);")  # SQLite's log holds the old pages too

    if (folder_of(folders, workspace) / FILE).exists():
        with closing(Worker(workspace, folders, Settings(), None, saved=True)) as worker:
            worker.run(lambda recorder: erase(recorder.store))
