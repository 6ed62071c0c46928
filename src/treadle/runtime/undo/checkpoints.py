"""The stage that makes changes undoable, and undo itself. The store loads behind it, after the first request."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from treadle.base.config.folders import Folders, workspace_of
from treadle.checkpoints.values import ORIGIN, Caveat, CheckpointOrigin, Point, Undo, UndoOptions, Where
from treadle.journal import moves
from treadle.journal.copies import copy_of
from treadle.journal.threads import Threads
from treadle.kernel.errors import ThreadBusy, TreadleError
from treadle.kernel.events import TurnFinished
from treadle.kernel.hooks import TurnHooks
from treadle.kernel.messages import Diff, ToolResult, new_id, note
from treadle.kernel.provider import Request
from treadle.kernel.state import TurnBegan, TurnEnded
from treadle.kernel.turn import Turn
from treadle.runtime.feature import Feature, Reply
from treadle.runtime.permissions import Permissions
from treadle.runtime.thread import AgentContext, ThreadContext
from treadle.runtime.tool import Call, Effects, Proceed

if TYPE_CHECKING:
    from treadle.runtime.undo.history import FileHistory, T
    from treadle.runtime.undo.tracking import Tracker
    from treadle.sandbox.observation import Observers

MAX_TOLD_CHARS = 2_000
RECORDED_HOOKS = (
    "before_turn", "on_input", "instructions", "before_step", "before_request", "on_reply", "recover", "around_call",
    "after_step", "before_stop", "after_turn",
)  # fmt: skip


class Checkpoints(TurnHooks):
    """A thread's undo history. A point is a `Point` or its name: `3` for a turn, `3.2` for a step.

    Paths are relative to the workspace.
    """

    def __init__(self, thread: ThreadContext, permissions: Permissions, parent: Checkpoints | None) -> None:
        self._thread, self._permissions = thread, permissions
        self._root: Checkpoints = parent._root if parent else self
        self._lock = threading.Lock()
        self._opened: Tracker | None = None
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
        return self._rewind(
            UndoOptions(to=to, files=files, conversation=conversation, keep=keep, uncertain=uncertain, preview=preview)
        )

    def redo(self, *, keep: Collection[str] = (), preview: bool = False) -> Undo:
        """Reverse the last undo. After a new turn, that brings back the files only."""
        return self._rewind(UndoOptions(redo=True, keep=keep, preview=preview))

    def diff(self, of: Where | None = None) -> list[Diff]:
        """What one turn or step changed, or by default the whole thread. Secret files are named, and not shown."""
        return self._consult(lambda history: history.diffs(of))

    def revert(self, part: Diff) -> None:
        """Take back one of the diffs of `diff`, or some of its hunks. The model is told, and undo reverses this."""
        from treadle.checkpoints.revert import reverse

        if self._thread.engine.current:
            raise ThreadBusy("A turn is running. Wait for it, or cancel it first.")
        reverse(part.unified, self._thread.workspace, check=True)
        with self.recording(f"The user reverted a change to {part.path}.\n\n{part.unified[:MAX_TOLD_CHARS]}"):
            reverse(part.unified, self._thread.workspace)

    @staticmethod
    def saved_diff(agent: AgentContext, thread_id: str | None = None, of: Where | None = None) -> list[Diff]:
        """The `diff` of a saved thread, by default the latest. It may be open elsewhere, and even running."""
        return Checkpoints.read_saved(agent, thread_id, lambda history: history.diffs(of))

    @staticmethod
    def read_saved(agent: AgentContext, thread_id: str | None, read: Callable[[FileHistory], T]) -> T:
        """What `read` makes of a saved thread's points and diffs, all as of one moment."""
        from treadle.runtime.undo.history import read_saved

        copy = copy_of(journal := agent.threads.path((thread := agent.threads.get(thread_id)).id))
        workspace = workspace_of(Path(copy.cwd if copy else thread.cwd or agent.cwd))
        return read_saved(journal, read, workspace, agent.folders, agent.settings)

    def restore_start(self, folder: Path) -> list[Caveat]:
        """Fill an empty folder with the workspace's files as the thread found them. Returns what it could not."""
        return self._consult(lambda history: history.restore_start(folder))

    @contextmanager
    def recording(self, label: str, *, sandboxed: bool = False, command: str = "") -> Iterator[None]:
        """Make what the block changes undoable: with the running step, or else as a turn of its own.

        If it is `sandboxed`, it writes only through the thread's sandbox. A hook's `command` is taken to change only
        the files that it names, and the layout of those that the turn has changed.
        """
        engine = self._thread.root.engine
        with ExitStack() as stack:
            if tracker := self._tracker():
                if not engine.turn:
                    stack.enter_context(engine.at_rest())
                    engine.recover()
                    engine.record(TurnBegan(turn_id=new_id()))
                    stack.callback(engine.record, TurnEnded(stop="end_turn"), durable=True)
                    engine.add(note(label))
                stack.enter_context(tracker.recording(sandboxed=sandboxed, command=command))
            yield

    def around(self, call: Call, effects: Effects) -> AbstractContextManager[None]:
        """The block in which a call runs. A sub-agent's own calls are recorded one by one."""
        traits = call.tool.traits
        if traits.read_only or traits.reach == "thread" or not (tracker := self._tracker()):
            return nullcontext()
        return tracker.around(call, effects, self._permissions)

    def recorded(self, kind: type[Feature]) -> type[Feature]:
        """A program's feature, changed so that whatever its hooks do to the workspace can be undone."""

        @contextmanager
        def recording() -> Iterator[Callable[[], Any]]:
            """Record the block, except where it pauses: the user may edit files during a prompt or a reply."""

            @contextmanager
            def paused() -> Iterator[None]:
                window.close()
                yield
                window.enter_context(self.recording(kind.__name__))

            with ExitStack() as window:
                if self._thread.root.engine.turn:
                    window.enter_context(self.recording(kind.__name__))
                yield paused

        def around_call(feature: Feature, call: Call, proceed: Proceed) -> ToolResult:
            with recording() as paused:
                return kind.around_call(feature, call, paused()(proceed))

        def on_reply(feature: Feature, request: Request, reply: Reply) -> Reply:
            def unrecorded() -> Reply:
                with paused():
                    yield from reply

            with recording() as paused:
                yield from kind.on_reply(feature, request, unrecorded())

        pausing = {"around_call": around_call, "on_reply": on_reply}
        own = [name for name in RECORDED_HOOKS if getattr(kind, name) is not getattr(Feature, name)]
        hooks = {name: pausing.get(name) or recording()(getattr(kind, name)) for name in own}
        return type(kind.__name__, (kind,), hooks)

    def observers(self) -> Observers:
        """What sees the sandbox's changes. Each runner joins it before it runs anything."""
        return self._open().observers

    def warm_up(self) -> None:
        self._refresh()
        self._remember_place()

    def _remember_place(self) -> None:
        if self._thread.journal_path:
            moves.remember(self._thread.folders, self._thread.project.workspace)

    def _refresh(self) -> None:
        if self._thread.settings.checkpoints and not (self._thread.parent or self._thread.read_only):
            self._open().worker.submit(lambda recorder: recorder.refresh())

    def before_turn(self, turn: Turn) -> None:
        if self._opened and turn.kind == "chat":
            self._refresh()

    def after_turn(self, turn: Turn, result: TurnFinished) -> TurnFinished:
        self._remember_place()  # the warm-up may not have come so far
        return replace(result, changes=self._opened.changes(turn)) if self._opened else result

    def release(self) -> None:
        if self._thread.journal_path and (tracker := self._opened):  # an ephemeral store is lost once it is closed
            self._opened = None
            tracker.stop()

    def close(self) -> None:
        with self._lock:
            self._closed = True
        if self._opened:
            self._opened.stop()

    def _consult(self, question: Callable[[FileHistory], T]) -> T:
        with self._thread.engine.awake():
            return self._open().consult(question)

    def _open(self) -> Tracker:
        if tracker := self._opened:
            return tracker
        from treadle.runtime.undo.tracking import Tracker

        self._thread.engine.wake()
        with self._lock:
            if self._closed:
                raise TreadleError("This thread is closed.")
            self._opened = self._opened or Tracker(self._thread)
            return self._opened

    def _tracker(self) -> Tracker | None:
        """The top thread's tracker. A sub-agent in a copy has none: its work is recorded when it is applied."""
        root = self._thread.root
        if not self._thread.cwd.is_relative_to(root.workspace):
            return None
        if not root.settings.checkpoints:
            root.set(ORIGIN, CheckpointOrigin())
            return None
        return self._root._open()

    def _rewind(self, options: UndoOptions) -> Undo:
        from treadle.runtime.undo.rewinding import rewind

        with self._thread.engine.at_rest():
            if not options.preview:
                self._thread.engine.recover()
            return self._open().worker.run(lambda recorder: rewind(self._thread, recorder, options))


def saved_threads(folders: Folders, cwd: Path) -> Threads:
    """The saved threads as seen from `cwd`. Deleting one removes its checkpoints too."""
    moves.follow(folders, workspace_of(cwd))
    return Threads(folders, cwd, _forget)


def _forget(thread: str, turns: Collection[str], workspace: Path, folders: Folders) -> None:
    from treadle.runtime.undo.history import forget

    forget(thread, turns, workspace, folders)
