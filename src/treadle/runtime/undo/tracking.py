"""Puts each call that may write between two scans of the workspace."""

import os
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from treadle.base.access import CallResources
from treadle.checkpoints.changelog import IrreversibleEffect, WriteWindow
from treadle.checkpoints.recorder import Recorder, Worker
from treadle.checkpoints.store import Intent, intent_of, prune_if_grown, relative, staged_only, unrecoverable_paths
from treadle.checkpoints.values import ORIGIN, CheckpointOrigin, listed
from treadle.checkpoints.versions import net_changes, shown
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import Cancelled, ToolError, TreadleError
from treadle.kernel.events import Change
from treadle.kernel.turn import Turn
from treadle.runtime.permissions import Permissions
from treadle.runtime.thread import ThreadContext
from treadle.runtime.tool import Call, Effects
from treadle.runtime.undo.history import FileHistory

T = TypeVar("T")
AFTER_CANCEL = 0.05
"""Seconds that a cancelled turn waits for its list of changes. They are recorded either way."""


class TrackedCall(Struct):
    window: WriteWindow
    trees: Collection[str] = ()
    """The folders that are covered on demand for it."""
    unrecoverable: Sequence[str] = ()
    id: int = 0
    reaches_git: bool = False


class Tracker:
    """A thread's use of its workspace's store. A top thread's also serves the sub-agents that share that workspace."""

    def __init__(self, thread: ThreadContext) -> None:
        self._thread = thread
        self.worker = Worker(thread.workspace, thread.folders, thread.settings, ephemeral=not thread.journal_path)
        self._turn_written = ""
        self._may_have_missed = False
        self._job_window = 0
        self._with_jobs: list[CallResources] = []
        """Of the calls that have left something running."""

    def consult(self, question: Callable[[FileHistory], T]) -> T:
        thread = self._thread
        return self.worker.run(lambda recorder: question(FileHistory(thread.records, thread.state, recorder)))

    @contextmanager
    def around(self, call: Call, effects: Effects, permissions: Permissions) -> Iterator[None]:
        """Record what a call changes. If that could not be undone, ask first, or raise `ToolError`."""
        workspace, reach, (cwd, paths) = self._thread.workspace, call.tool.traits.reach, call.places(effects)
        script = effects.script if effects.held is None else None
        intent = intent_of(script, cwd, workspace) if script else Intent()
        unconfined = call.access.git or call.access.unsandboxed or call.thread.sandbox_mode == "off"
        intent.reaches_git = reach == "anywhere" or bool(script and unconfined)
        found = (relative(path, workspace, follow=follow) for path in paths for follow in (True, False))
        named = tuple(map(os.fsencode, set(filter(None, found))))
        window = self.window(named=named, exact=reach == "paths", command=shown(effects.title) if script else "")
        try:
            if (opened := self.open(window, intent, call.cancel)).unrecoverable:
                permissions.confirm(call, f"Undo could not bring back {listed(opened.unrecoverable)}.")
                opened = self.open(window, intent, call.cancel, confirmed=True)
        except ToolError:
            raise
        except TreadleError as error:
            raise ToolError(f"Not run, because it could not have been undone. {error} Tell the user.") from error
        try:
            yield
        finally:
            self._may_have_missed |= not (script or window.exact)
            self._with_jobs.append(call.resources)
            self.close(opened, _beyond_undo(call, paths) if call.began else ())

    def window(self, *, named: tuple[bytes, ...] = (), exact: bool = False, command: str = "") -> WriteWindow:
        """A write window of the step that is running. A sub-agent's counts towards the step that started it."""
        state = self._thread.engine.state
        step = next((message.id for message in reversed(state.messages) if message.role == "assistant"), "")
        return WriteWindow(
            state.turn_id or self._turn_written, step, self._thread.header.id, named=named, exact=exact, command=command
        )

    def open(
        self,
        window: WriteWindow,
        intent: Intent | None = None,
        cancel: CancelToken | None = None,
        *,
        confirmed: bool = False,
    ) -> TrackedCall:
        """Scan, and open the window. If the intent destroys something for good, that takes being `confirmed`."""
        opened, intent, cancel = TrackedCall(window), intent or Intent(), cancel or CancelToken()

        def begin(recorder: Recorder) -> None:
            cancel.check()
            store = recorder.store
            opened.trees = {path for path in intent.touches if path and store.coverage.on_demand}
            thorough = recorder.watcher.misses_other_machines and recorder.quick_to_walk
            recorder.scan(window.paths, opened.trees, thorough=thorough)
            self._announce(recorder)
            if intent.prunes_git:
                recorder.copy_from_git()
            elif intent.reaches_git:
                recorder.secure_git()
            opened.unrecoverable = () if confirmed else unrecoverable_paths(store, intent)
            if not opened.unrecoverable:
                store.git_log.catch_up()
                opened.id = store.changelog.open(replace(window, began_ns=time.time_ns()))
                opened.reaches_git = intent.reaches_git
                store.changelog.add_effects(opened.id, staged_only(store) if intent.discards_in_git else ())

        try:
            self.worker.run(begin, cancel)
        except Cancelled:
            self.worker.submit(lambda recorder: recorder.store.changelog.close(opened.id))
            raise
        self._turn_written = window.turn
        return opened

    def close(self, opened: TrackedCall, effects: Sequence[str] = ()) -> None:
        def end(recorder: Recorder) -> None:
            store = recorder.store
            steps = store.git_log.catch_up(opened.id if opened.reaches_git else None)
            store.changelog.add_effects(opened.id, map(IrreversibleEffect, (*effects, *steps)))
            recorder.scan(opened.window.paths, opened.trees)
            store.changelog.close(opened.id)
            prune_if_grown(store)
            self._follow_jobs(recorder, opened.window)

        try:
            self.worker.run_here(end)
        except TreadleError as error:
            self.worker.submit(lambda recorder: recorder.store.changelog.abandon(opened.id))
            self._thread.warn(f"This step's changes are not recorded yet. {error}")

    def changes(self, turn: Turn) -> tuple[Change, ...]:
        """What a turn changed. This is its last scan."""
        if self._turn_written != turn.id and not turn.inherited:
            return ()
        changes: list[Change] = []

        def conclude(recorder: Recorder) -> None:
            changelog = recorder.store.changelog
            # A command that has ended leaves no `mmap` open, so in a large tree the watcher's word is taken.
            if not turn.cancel.cancelled and (self._may_have_missed or recorder.quick_to_walk):
                recorder.scan(thorough=True)
            self._may_have_missed = False
            changes.extend(net_changes(changelog.edits([window for window, _ in changelog.windows_of(turn.id)])))

        task = self.worker.submit(conclude)
        try:
            task.done.wait(AFTER_CANCEL) if turn.cancel.cancelled else task.result(turn.cancel)
        except Cancelled:
            return ()
        return tuple(changes)

    def _follow_jobs(self, recorder: Recorder, window: WriteWindow) -> None:
        """While a job runs, a write window stays open for it."""
        changelog = recorder.store.changelog
        self._with_jobs = [resources for resources in self._with_jobs if resources.processes]
        if self._job_window:
            changelog.close(self._job_window)
        self._job_window = changelog.open(replace(window, background=True, exact=False)) if self._with_jobs else 0
        self._may_have_missed |= bool(self._job_window)

    def _announce(self, recorder: Recorder) -> None:
        store, thread = recorder.store, self._thread
        if (origin := thread.get(ORIGIN)) is None or origin.store != store.database.id:
            first_turn = thread.state.turns if origin else 0
            thread.set(ORIGIN, CheckpointOrigin(store.database.id, store.changelog.last_edit(), first_turn))
            if store.coverage.on_demand:
                thread.warn("In a home folder, undo covers only the folders that a call names or works in.")
        if uncopied := store.database.note("uncopied"):
            thread.warn(f"Checkpoints hold no copy of {uncopied}. Undo covers deleting a large file, at most.")
            store.database.set_note("uncopied", None)


def _beyond_undo(call: Call, paths: Sequence[Path]) -> list[str]:
    """What the call may have done that undo cannot reach."""
    caller, settings, access = call.thread, call.thread.settings, call.access
    if call.tool.traits.reach == "paths":
        outside = [path for path in paths if relative(path, caller.root.workspace, follow=True) is None]
        return [f"any change to {shown(str(path))}, which is outside the workspace" for path in outside]
    if call.tool.traits.reach == "anywhere":
        return [f"whatever the tool {call.tool.name} did outside the workspace"]
    if caller.sandbox_mode == "off":
        return ["whatever commands did outside the workspace: the sandbox was off"]
    if access.unsandboxed:
        return [f"whatever `{call.title[:200]}` did outside the sandbox"]
    reach = sorted({*access.hosts, *access.write, *settings.allow_hosts, *settings.writable_roots})
    return [f"whatever commands did at {listed(reach)}"] if reach else []
