"""Puts each call that may write between two scans of the workspace."""

import os
import time
from collections.abc import Collection, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from treadle.checkpoints.changelog import IrreversibleEffect, WriteWindow
from treadle.checkpoints.intent import Intent, intent_of, relative
from treadle.checkpoints.recorder import Recorder
from treadle.checkpoints.store import prune_if_grown, staged_only, unrecoverable_paths
from treadle.checkpoints.values import listed
from treadle.checkpoints.versions import net_changes, shown
from treadle.checkpoints.worker import Worker
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import Cancelled, ToolError, TreadleError
from treadle.kernel.events import Change
from treadle.kernel.hooks import Proceed
from treadle.kernel.messages import ToolResult
from treadle.kernel.tool import Call
from treadle.kernel.turn import Turn
from treadle.runtime.confinement import Sandbox
from treadle.runtime.permissions import Permissions
from treadle.runtime.thread import ThreadContext
from treadle.runtime.undo.history import CheckpointOrigin
from treadle.tools.commands.jobs import Jobs

FILE_TOOLS = ("write", "edit", "apply_patch")
"""They change the paths that they name, and no others."""
AFTER_CANCEL = 0.05
"""Seconds that a cancelled turn waits for its list of changes. They are recorded either way."""


class TrackedCall(Struct):
    window: WriteWindow
    trees: Collection[str] = ()
    """The folders that are covered on demand for it."""
    unrecoverable: Sequence[str] = ()
    id: int = 0
    reflog_length: int = 0


class Tracker:
    """One for a top thread and the sub-agents that share its workspace."""

    def __init__(self, scope: ThreadContext, worker: Worker) -> None:
        self._scope = scope
        self._worker = worker
        self._turn_written = ""
        self._may_have_missed = False
        self._for_hooks: TrackedCall | None = None
        """Open from a call to the end of its step, as what a hook such as a formatter does is part of the step."""
        self._job_window = 0
        self._with_jobs: set[ThreadContext] = set()
        """The threads that may have a background job."""

    def around(self, call: Call, proceed: Proceed, caller: ThreadContext) -> ToolResult:
        name, workspace = call.tool.name, self._scope.workspace
        command = str(call.arguments.get("command", "")) if name == "shell" else ""
        cwd = caller.cwd / os.path.expanduser(call.arguments.get("workdir") or "") if command else caller.cwd
        intent = intent_of(command, cwd, workspace) if command else Intent()
        intent.reaches_git = _reaches_git(call, caller)
        paths = [cwd / os.path.expanduser(path) for path in call.paths if "\0" not in path]
        named = {
            found for path in paths for follow in (True, False) if (found := relative(path, workspace, follow=follow))
        }
        window = self.window(named=tuple(map(os.fsencode, named)), exact=name in FILE_TOOLS, command=shown(command))
        try:
            if (opened := self.open(window, intent, call.cancel)).unrecoverable:
                caller.feature(Permissions).confirm(call, f"Undo could not bring back {listed(opened.unrecoverable)}.")
                opened = self.open(window, intent, call.cancel, confirmed=True)
        except ToolError:
            raise
        except TreadleError as error:
            raise ToolError(f"Not run, because it could not have been undone. {error} Tell the user.") from error
        result = proceed(call)
        self._may_have_missed |= not (command or window.exact)
        self._with_jobs.add(caller)
        self.close(opened, _effects(call, caller, paths) if result.ran else ())
        has_hooks = caller.settings.hooks.get("after_tool") or caller.agent.callbacks.get("after_tool")
        if has_hooks and not self._for_hooks:
            self._for_hooks = self.open(self.window())
        return result

    def settle(self) -> None:
        """The step is over."""
        opened, self._for_hooks = self._for_hooks, None
        if opened:
            self.close(opened)

    def window(self, *, named: tuple[bytes, ...] = (), exact: bool = False, command: str = "") -> WriteWindow:
        """One of the step that is running. A sub-agent's counts towards the step that started it."""
        state = self._scope.engine.state
        step = next((message.id for message in reversed(state.messages) if message.role == "assistant"), "")
        return WriteWindow(
            state.turn_id or self._turn_written, step, self._scope.header.id, named=named, exact=exact, command=command
        )

    def open(
        self,
        window: WriteWindow,
        intent: Intent | None = None,
        cancel: CancelToken | None = None,
        *,
        confirmed: bool = False,
    ) -> TrackedCall:
        """Unless the call is `confirmed`, no window opens for one that destroys something for good."""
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
                opened.id = store.changelog.open(replace(window, began_ns=time.time_ns()))
                opened.reflog_length = store.reflog.length()
                store.changelog.add_effects(opened.id, staged_only(store) if intent.discards_in_git else ())

        try:
            self._worker.run(begin, cancel)
        except Cancelled:
            self._worker.submit(lambda recorder: recorder.store.changelog.close(opened.id))
            raise
        self._turn_written = window.turn
        return opened

    def close(self, opened: TrackedCall, effects: Sequence[str] = ()) -> None:
        def end(recorder: Recorder) -> None:
            store = recorder.store
            store.changelog.add_effects(
                opened.id, map(IrreversibleEffect, (*effects, *store.reflog.moves_since(opened.reflog_length)))
            )
            recorder.scan(opened.window.paths, opened.trees)
            store.changelog.close(opened.id)
            prune_if_grown(store)
            self._follow_jobs(recorder, opened.window)

        try:
            self._worker.run_here(end)
        except TreadleError as error:
            self._worker.submit(lambda recorder: recorder.store.changelog.abandon(opened.id))
            self._scope.warn(f"This step's changes are not recorded yet. {error}")

    def changes(self, turn: Turn) -> tuple[Change, ...]:
        """What a turn changed. This is its last scan."""
        if self._turn_written != turn.id:
            return ()
        self.settle()
        changes: list[Change] = []

        def conclude(recorder: Recorder) -> None:
            changelog = recorder.store.changelog
            # A command that has ended leaves no `mmap` open, so in a large tree the watcher's word is taken.
            if not turn.cancel.cancelled and (self._may_have_missed or recorder.quick_to_walk):
                recorder.scan(thorough=True)
            self._may_have_missed = False
            changes.extend(net_changes(changelog.edits([window for window, _ in changelog.windows_of(turn.id)])))

        task = self._worker.submit(conclude)
        try:
            task.done.wait(AFTER_CANCEL) if turn.cancel.cancelled else task.result(turn.cancel)
        except Cancelled:
            return ()
        return tuple(changes)

    def _follow_jobs(self, recorder: Recorder, window: WriteWindow) -> None:
        """While a job runs, a write window stays open for it."""
        changelog = recorder.store.changelog
        self._with_jobs = set(filter(_has_jobs, self._with_jobs))
        if self._job_window:
            changelog.close(self._job_window)
        self._job_window = changelog.open(replace(window, background=True, exact=False)) if self._with_jobs else 0
        self._may_have_missed |= bool(self._job_window)

    def _announce(self, recorder: Recorder) -> None:
        store, scope = recorder.store, self._scope
        if (origin := CheckpointOrigin.of(scope.engine.state)) is None or origin.store != store.database.id:
            CheckpointOrigin(
                store.database.id, store.changelog.last_edit(), scope.engine.state.turns if origin else 0
            ).keep(scope)
            if store.coverage.on_demand:
                scope.warn("In a home folder, undo covers only the folders that a call names or works in.")
        if uncopied := store.database.note("uncopied"):
            scope.warn(f"Checkpoints hold no copy of {uncopied}. Undo covers deleting a large file, at most.")
            store.database.set_note("uncopied", None)


def _has_jobs(scope: ThreadContext) -> bool:
    return any(job.running for feature in scope.features if isinstance(feature, Jobs) for job in feature.list())


def _reaches_git(call: Call, caller: ThreadContext) -> bool:
    if call.tool.name != "shell":
        return call.tool.name not in (*FILE_TOOLS, "job")
    access = caller.feature(Sandbox).access_for(call)
    return access.git or access.unsandboxed or caller.sandbox_mode == "off"


def _effects(call: Call, caller: ThreadContext, paths: Sequence[Path]) -> list[str]:
    """What the call may have done that undo cannot reach."""
    name, settings, access = call.tool.name, caller.settings, caller.feature(Sandbox).access_for(call)
    if name in FILE_TOOLS:
        outside = [path for path in paths if relative(path, caller.root.workspace, follow=True) is None]
        return [f"any change to {shown(str(path))}, which is outside the workspace" for path in outside]
    if name not in ("shell", "job"):
        return [f"whatever the tool {name} did outside the workspace"]
    if caller.sandbox_mode == "off":
        return ["whatever commands did outside the workspace: the sandbox was off"]
    if access.unsandboxed:
        return [f"whatever `{call.title[:200]}` did outside the sandbox"]
    reach = sorted({*access.hosts, *access.write, *settings.allow_hosts, *settings.writable_roots})
    return [f"whatever commands did at {listed(reach)}"] if reach else []
