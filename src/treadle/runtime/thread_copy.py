"""A thread's own copy of the workspace. Git and the code for copies load only for a thread that has one."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from treadle.checkpoints.values import ORIGIN
from treadle.journal.copies import SavedCopy, copy_of
from treadle.kernel.errors import ConfigError
from treadle.kernel.events import TurnFinished
from treadle.kernel.hooks import TurnHooks
from treadle.kernel.state import State
from treadle.kernel.turn import Turn
from treadle.runtime.thread import ThreadContext

if TYPE_CHECKING:
    from treadle.workspace.lasting import LastingWorktree


class ThreadCopy(TurnHooks):
    """Keeps the count of the copy's changes that `ps` shows, and removes a copy that was never used."""

    def __init__(self, thread: ThreadContext) -> None:
        self._thread = thread
        self._works_there = thread.cwd != Path(thread.header.cwd)

    def open(self) -> LastingWorktree:
        from treadle.workspace.lasting import LastingWorktree

        return LastingWorktree.open(*self._found(), Path(self._thread.header.cwd))

    def delete(self) -> None:
        from treadle.workspace.lasting import delete

        delete(*self._found(), self._thread.folders)
        self._thread.set(ORIGIN, None)  # the turns in the copy changed nothing in the workspace

    def before_turn(self, turn: Turn) -> None:
        if self._works_there:
            self.open()  # which follows a workspace that has moved

    def after_turn(self, turn: Turn, result: TurnFinished) -> TurnFinished:
        if self._works_there and (result.changes or not self._thread.settings.checkpoints):
            self.open().count_changes()
        return result

    def after_undo(self, before: State) -> None:
        if self._works_there:
            self.open().count_changes()

    def close(self) -> None:
        state = self._thread.state
        if self._works_there and state.suspended:
            self.open().count_changes()
        elif self._works_there and not (state.turns or state.queued or self.open().changes()):
            self._thread.engine.hold_journal()  # while it was dormant, another process may have begun to work there
            self.delete()

    def _found(self) -> tuple[Path, SavedCopy]:
        if not ((journal := self._thread.journal_path) and (saved := copy_of(journal))):
            raise ConfigError(f"Thread {self._thread.header.id} has no copy. `treadle start --worktree` gives one.")
        return journal, saved
