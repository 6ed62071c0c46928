"""A thread's own copy of the workspace. Git and the code for copies load only for a thread that has one."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from treadle.checkpoints.values import ORIGIN
from treadle.journal import moves
from treadle.journal.copies import SavedCopy, copy_of
from treadle.kernel.errors import ConfigError
from treadle.kernel.events import TurnFinished
from treadle.kernel.messages import ToolResult
from treadle.kernel.state import State
from treadle.kernel.turn import Turn
from treadle.runtime.feature import Feature
from treadle.runtime.thread import ThreadContext
from treadle.runtime.tool import Call, Proceed

if TYPE_CHECKING:
    from treadle.workspace.lasting import LastingWorktree


class ThreadCopy(Feature):
    """Keeps the count of the copy's changes that `ps` shows, and removes a copy that was never used.

    With or without a copy, it stops a thread whose workspace has moved, since all its parts hold the old path.
    """

    def __init__(self, thread: ThreadContext) -> None:
        super().__init__(thread)
        self._works_there = thread.cwd != Path(thread.header.cwd)
        self._inode = str(thread.checkout.stat().st_ino)

    def open(self) -> LastingWorktree:
        from treadle.workspace.lasting import LastingWorktree

        return LastingWorktree.open(*self._found(), Path(self.thread.header.cwd))

    def delete(self) -> None:
        from treadle.workspace.lasting import delete

        delete(*self._found(), self.thread.folders)
        self.thread.set(ORIGIN, None)  # the turns in the copy changed nothing in the workspace

    def _require_unmoved(self) -> None:
        if not (folder := self.thread.checkout).is_dir() or moves.renamed(folder, self._inode):
            raise ConfigError(f"{folder} was moved or deleted while the thread was open. Resume it in the new place.")

    def before_step(self, turn: Turn) -> None:
        self._require_unmoved()

    def around_call(self, call: Call, proceed: Proceed) -> ToolResult:
        self._require_unmoved()
        return proceed(call)

    def before_turn(self, turn: Turn) -> None:
        self._require_unmoved()
        if self._works_there:
            self.open()  # which follows a workspace that has moved

    def after_turn(self, turn: Turn, result: TurnFinished) -> TurnFinished:
        if self._works_there and (result.changes or not self.thread.settings.checkpoints):
            self.open().count_changes()
        return result

    def after_undo(self, before: State) -> None:
        if self._works_there:
            self.open().count_changes()

    def close(self) -> None:
        state = self.thread.state
        if self._works_there and state.suspended:
            self.open().count_changes()
        elif self._works_there and not (state.turns or state.queued or self.open().changes()):
            self.thread.engine.hold_journal()  # while it was dormant, another process may have begun to work there
            self.delete()

    def _found(self) -> tuple[Path, SavedCopy]:
        if not ((journal := self.thread.journal_path) and (saved := copy_of(journal))):
            raise ConfigError(f"Thread {self.thread.header.id} has no copy. `treadle start --worktree` gives one.")
        return journal, saved
