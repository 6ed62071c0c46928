"""How a thread, and a program that holds one, uses checkpoints."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from msgspec.structs import replace

from treadle.base.config.folders import Folders, workspace_of
from treadle.kernel.events import TurnFinished
from treadle.kernel.hooks import Proceed
from treadle.kernel.messages import Diff, ToolResult, new_id, note
from treadle.kernel.state import Added, TurnBegan, TurnEnded
from treadle.kernel.step import Step
from treadle.kernel.tool import Call
from treadle.kernel.turn import Turn
from treadle.runtime.thread import Feature, ThreadContext

if TYPE_CHECKING:
    from treadle.api.agent import Agent
    from treadle.checkpoints.values import Caveat, Point, Undo, Where
    from treadle.checkpoints.worker import Worker
    from treadle.runtime.undo.history import FileHistory
    from treadle.runtime.undo.rewinding import UndoOptions
    from treadle.runtime.undo.tracking import Tracker

T = TypeVar("T")


class Checkpoints(Feature):
    """A point is a `Point` or its name: `3` for a turn, `3.2` for a step. Paths are relative to the workspace."""

    def __init__(self, scope: ThreadContext) -> None:
        super().__init__(scope)
        self._lock = threading.RLock()
        self._started: Worker | None = None
        self._tracking: Tracker | None = None
        self._closed = False

    def points(self) -> list[Point]:
        """Every turn of the conversation, oldest first, each followed by its steps."""
        return self._consult(lambda history: history.points())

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

        `keep` names files or folders to leave out. `uncertain` names the uncertain changes to revert, or is True for
        all. While a turn runs, this raises `ThreadBusy`.
        """
        from treadle.runtime.undo.rewinding import UndoOptions

        return self._rewind(
            UndoOptions(to=to, files=files, conversation=conversation, keep=keep, uncertain=uncertain, preview=preview)
        )

    def redo(self, *, keep: Collection[str] = (), preview: bool = False) -> Undo:
        """Reverse the last undo. After a new turn, that brings back the files only."""
        from treadle.runtime.undo.rewinding import UndoOptions

        return self._rewind(UndoOptions(redo=True, keep=keep, preview=preview))

    def diff(self, of: Where | None = None) -> list[Diff]:
        """What one turn or step changed, or by default the whole thread. Secret files are named, and not shown."""
        return self._consult(lambda history: history.diffs(of))

    @staticmethod
    def saved_diff(agent: Agent, thread_id: str | None = None, of: Where | None = None) -> list[Diff]:
        """The `diff` of a saved thread, by default the latest. It may be open elsewhere, and even running."""
        from treadle.runtime.undo.saved import diffs

        thread = agent.threads.get(thread_id)
        workspace = workspace_of(Path(thread.cwd or agent.cwd))
        return diffs(agent.threads.path(thread.id), of, workspace, agent.folders, agent.settings)

    def restore_start(self, folder: Path) -> list[Caveat]:
        """Fill an empty folder with the workspace's files as the thread found them. Returns what it could not."""
        return self._consult(lambda history: history.restore_start(folder))

    @contextmanager
    def recording(self, label: str) -> Iterator[None]:
        """Make what the block changes undoable: with the running step, or else as a turn of its own."""
        engine = self.scope.root.engine
        with ExitStack() as stack:
            if tracker := self._tracker():
                if not engine.turn:
                    stack.enter_context(engine.at_rest())
                    engine.record(TurnBegan(turn_id=new_id()))
                    stack.callback(engine.record, TurnEnded(stop="end_turn"), durable=True)
                    engine.record(Added(message=note(label)))
                stack.callback(tracker.close, tracker.open(tracker.window()))
            yield

    # Hooks

    def warm_up(self) -> None:
        if self.scope.settings.checkpoints and not (self.scope.parent or self.scope.read_only):
            self._worker().submit(lambda recorder: recorder.refresh())

    def before_turn(self, turn: Turn) -> None:
        if self._started and turn.kind == "chat":
            self.warm_up()

    def around_call(self, call: Call, proceed: Proceed) -> ToolResult:
        traits = call.tool.traits
        # A sub-agent's own calls are tracked one by one.
        if traits.read_only or traits.kind == "think" or not (tracker := self._tracker()):
            return proceed(call)
        return tracker.around(call, proceed, self.scope)

    def after_step(self, turn: Turn, step: Step) -> None:
        if self._tracking:
            self._tracking.settle()

    def after_turn(self, turn: Turn, result: TurnFinished) -> TurnFinished:
        return replace(result, changes=self._tracking.changes(turn)) if self._tracking else result

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._started:
                self._started.close()

    def _worker(self) -> Worker:
        from treadle.checkpoints.worker import Worker

        with self._lock:
            if not self._started:
                self._started = Worker(self.scope)
                if self._closed:
                    self._started.close()
            return self._started

    def _tracker(self) -> Tracker | None:
        """The top thread's. A sub-agent in a worktree has none: its work is tracked when it is applied."""
        from treadle.runtime.undo.tracking import Tracker

        root = self.scope.root
        if root is not self.scope:
            return root.feature(Checkpoints)._tracker() if self.scope.cwd.is_relative_to(root.workspace) else None
        if not root.settings.checkpoints:
            from treadle.runtime.undo.history import CheckpointOrigin

            CheckpointOrigin().keep(root)
            return None
        with self._lock:
            self._tracking = self._tracking or Tracker(root, self._worker())
            return self._tracking

    def _consult(self, question: Callable[[FileHistory], T]) -> T:
        from treadle.runtime.undo.history import FileHistory

        scope = self.scope
        return self._worker().run(lambda recorder: question(FileHistory(scope.records, scope.engine.state, recorder)))

    def _rewind(self, options: UndoOptions) -> Undo:
        from treadle.runtime.undo.rewinding import rewind

        with self.scope.engine.at_rest():
            return self._worker().run(lambda recorder: rewind(self.scope, recorder, options))


def forget_checkpoints(thread: str, turns: Collection[str], workspace: Path, folders: Folders) -> None:
    """Remove a deleted thread's checkpoints. It is the `forget` of `Threads`."""
    from treadle.runtime.undo.saved import forget

    forget(thread, turns, workspace, folders)
