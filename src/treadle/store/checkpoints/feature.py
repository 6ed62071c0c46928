"""Records what each step changed in the workspace, and undoes it."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from treadle.kernel.errors import TreadleError
from treadle.kernel.messages import Diff
from treadle.scope import Feature
from treadle.store.checkpoints.values import Caveat, Point, Undo

Where = Point | str | int
"""A point, or its name: `3` for a turn, `3.2` for a step."""


class Checkpoints(Feature):
    """UNBUILT: the signatures are final. `undo` and `redo` raise `ThreadBusy` while a turn runs."""

    def points(self) -> list[Point]:
        """Every turn of the conversation, oldest first, each followed by its steps."""
        return []

    def undo(
        self,
        to: Where | None = None,
        *,
        files: bool = True,
        conversation: bool = True,
        keep: Collection[str] = (),
        uncertain: bool | Collection[str] = False,
        preview: bool = False,
    ) -> Undo:
        """Go back to just before `to`, by default the last turn. With `preview`, only say what would happen.

        `keep` names files or folders to leave out. `uncertain` names the uncertain changes to revert, or is True for all.
        """
        raise TreadleError("There is nothing to undo.")

    def redo(self, *, keep: Collection[str] = (), preview: bool = False) -> Undo:
        """Reverse the last undo."""
        raise TreadleError("There is nothing to redo.")

    def diff(self, of: Where | None = None) -> list[Diff]:
        """What one turn or step changed, or by default the whole thread. Secret files are named, and not shown."""
        return []

    def restore_start(self, folder: Path) -> list[Caveat]:
        """Fill an empty folder with the workspace's files as the thread found them. Returns what it could not."""
        return []

    @contextmanager
    def recording(self, label: str) -> Iterator[None]:
        """Make what the block changes in the workspace undoable: with the running step, or else as a turn of its own."""
        yield
