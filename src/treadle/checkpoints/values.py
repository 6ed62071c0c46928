"""What checkpoints tell their callers. Every path is relative to the workspace."""

from collections.abc import Collection, Sequence

from msgspec import Struct

from treadle.kernel.events import Change
from treadle.kernel.state import Slot


class Point(Struct, frozen=True):
    """A moment that a thread can go back to: just before a turn, or just before one of its steps."""

    turn: int
    step: int
    """Counted from 1 within the turn, or 0 for the turn as a whole."""
    label: str
    """A turn's prompt, or the calls of a step."""
    at: float
    changes: tuple[Change, ...] = ()
    """What the turn or step changed, and is not undone."""

    @property
    def name(self) -> str:
        """`3` or `3.2`. It can stand for the point wherever one is wanted."""
        return f"{self.turn}.{self.step}" if self.step else str(self.turn)


Where = Point | str | int
"""A point, or its name."""


def name_of(where: Where) -> str:
    return where.name if isinstance(where, Point) else str(where).strip()


class Caveat(Struct, frozen=True, order=True):
    path: str
    reason: str


class Undo(Struct, frozen=True):
    """What an undo or a redo did, or would do."""

    point: Point
    conversation: bool
    """Whether the conversation moves too."""
    changes: tuple[Change, ...] = ()
    """What happens to each file: `added` means that it comes back."""
    merged: tuple[str, ...] = ()
    """Those of `changes` in which later edits are kept."""
    moved: tuple[tuple[str, str], ...] = ()
    """From where to where each folder goes that checkpoints leave out, such as a nested `.git`."""
    kept: tuple[str, ...] = ()
    """Left out on request."""
    uncertain: tuple[Caveat, ...] = ()
    """Left alone, because the agent may not have made the change. Ask, then pass these paths as `uncertain`."""
    conflicts: tuple[Caveat, ...] = ()
    """Left alone, because reverting them would lose later work."""
    lost: tuple[Caveat, ...] = ()
    """Left alone, because no copy exists."""
    remains: tuple[str, ...] = ()
    """Commits and effects outside the workspace, which stay."""

    @property
    def complete(self) -> bool:
        return not (self.uncertain or self.conflicts or self.lost)

    def describe(self) -> str:
        """Every path and its fate, one a line."""
        verbs, merged = {"added": "restore", "modified": "revert", "deleted": "remove"}, set(self.merged)
        fates = ((change.path, "merge" if change.path in merged else verbs[change.kind]) for change in self.changes)
        rows = [(word, f"{path}: later edits are kept" if word == "merge" else path) for path, word in fates]
        rows += [("move", f"{source}/ to {target}/") for source, target in self.moved]
        rows += [("keep", path) for path in self.kept]
        for word, caveats in (("uncertain", self.uncertain), ("conflict", self.conflicts), ("lost", self.lost)):
            rows += [(word, f"{caveat.path}: {caveat.reason}") for caveat in caveats]
        rows += [("remains", effect) for effect in self.remains]
        return "\n".join(f"  {word:9} {text}" for word, text in rows) or "  No file changes."


def listed(names: Sequence[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


class UndoOptions(Struct, frozen=True, kw_only=True):
    """The arguments of `Checkpoints.undo`, or of `redo`."""

    redo: bool = False
    to: Where | None = None
    files: bool = True
    conversation: bool = True
    keep: Collection[str] = ()
    uncertain: bool | Collection[str] = False
    preview: bool = False


class CheckpointOrigin(Struct, frozen=True):
    """Where a thread's checkpoints begin. It is kept with the thread, to tell when the store has lost them."""

    store: str = ""
    """Empty while checkpoints are off."""
    edit: int = 0
    """The last edit from before the thread."""
    first_turn: int = 0


ORIGIN = Slot[CheckpointOrigin | None]("checkpoints", CheckpointOrigin | None, None, survives_undo=True)
