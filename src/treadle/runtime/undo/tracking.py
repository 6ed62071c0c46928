"""Puts each call that may write between two scans of the workspace, and saves what it is about to overwrite."""

import os
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TypeVar

from msgspec import Struct, field
from msgspec.structs import replace

from treadle.base.shell.parser import parse
from treadle.checkpoints.changelog import REBUILDABLE, IrreversibleEffect, WriteWindow, by_folder
from treadle.checkpoints.recorder import Recorder, Worker, smallest
from treadle.checkpoints.store import Intent, intent_of, prune, relative, staged_only
from treadle.checkpoints.values import ORIGIN, CheckpointOrigin, listed
from treadle.checkpoints.versions import folders_above, joined, net_changes, shown
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import Cancelled, ToolError, TreadleError
from treadle.kernel.events import Change
from treadle.kernel.turn import Turn
from treadle.runtime.permissions import Permissions
from treadle.runtime.thread import ThreadContext
from treadle.runtime.tool import Call, Effects
from treadle.runtime.undo.history import FileHistory, command_changes
from treadle.sandbox.observation import Observers, is_observed

T = TypeVar("T")
AFTER_CANCEL = 0.05
"""Seconds that a cancelled turn waits for its list of changes. They are recorded either way."""
MAX_CLAIMS_AT_ONCE = 100
"""A call that changed more paths has them recorded while the model thinks."""
_REST_OF_HOME = "the folders in a home folder that no command names"


class TrackedCall(Struct):
    window: WriteWindow
    call: Call | None = None
    permissions: Permissions | None = None
    intent: Intent = field(default_factory=Intent)
    trees: Collection[str] = ()
    """The folders that are covered on demand for it."""
    id: int = 0
    saved_bytes: int = 0
    confirmed: bool | None = None
    """Whether the user has agreed that it may destroy what cannot be saved, once they have been asked."""

    @property
    def asks_about_everything(self) -> bool:
        """False for the user's own code with nobody there to ask. Only a file that it is pointed at then stops it."""
        if not (self.call and self.permissions):
            return False
        return self.call.tool.traits.reach != "anywhere" or self.permissions.policy().attended

    def confirm(self, lost: Sequence[str]) -> None:
        """Ask whether these may be lost, or raise `ToolError`."""
        reason = f"Undo could not bring back {shown(listed(lost))}."
        if not (self.window.observed or self.window.exact):
            reason += " No sandbox sees what this call changes, and `checkpoint_store_mb` limits what is copied first."
        if not (self.call and self.permissions and self.confirmed is None):
            raise ToolError(reason)
        self.confirmed = False
        self.permissions.confirm(self.call, reason)
        self.confirmed = True


class Tracker:
    """A thread's use of its workspace's store. A top thread's also serves the sub-agents that share that workspace."""

    def __init__(self, thread: ThreadContext) -> None:
        self._thread = thread
        self.observers = Observers(str(thread.workspace), {*REBUILDABLE, ".git"}, self._before_change, self._after_lull)
        saved = bool(thread.journal_path)
        self.worker = Worker(thread.workspace, thread.folders, thread.settings, self.observers, saved)
        self._turn_written = ""
        self._may_have_missed = False
        self._accepted: set[str] = set()
        """What has no copy, and the user has agreed to let unobserved calls run beside."""
        self._open: list[TrackedCall] = []
        """Those whose windows are open, oldest first. Only the store's worker changes it."""
        self._opening = threading.Lock()
        """So that no call begins while the claims are being dropped."""
        self._with_jobs: list[TrackedCall] = []
        """The calls that have left something running."""

    def consult(self, question: Callable[[FileHistory], T]) -> T:
        thread = self._thread
        return self.worker.run(lambda recorder: question(FileHistory(thread.records, thread.state, recorder)))

    @contextmanager
    def around(self, call: Call, effects: Effects, permissions: Permissions) -> Iterator[None]:
        """Record what a call changes. If that could not be undone, ask first, or raise `ToolError`."""
        workspace, reach, (cwd, paths) = self._thread.workspace, call.tool.traits.reach, call.places(effects)
        script, access = effects.script if effects.held is None else None, effects.held or call.access
        intent = intent_of(script, cwd, workspace) if script else Intent()
        observed = reach != "anywhere" and is_observed(call.thread, access)
        unconfined = access.git or access.unsandboxed or call.thread.sandbox_mode == "off"
        intent.reaches_git = reach == "anywhere" or bool(script and unconfined)
        window = self.window(observed, named=tuple(map(os.fsencode, _inside(workspace, paths))), exact=reach == "paths")
        if not (window.exact or script):
            texts = list(_texts_in(call.arguments))
            perhaps = (cwd / text for text in texts if len(text) < 4096 and text.isprintable())
            window = _expecting(window, (), _inside(workspace, (*paths, *perhaps)), "\n".join(texts))
        elif not (window.exact or observed):
            window = _expecting(window, intent.touches)
        tracked = TrackedCall(window, call, permissions, intent)
        try:
            if lost := self.open(tracked):
                tracked.confirm(lost)
                self._accepted.update(lost)
                self.open(tracked)
        except ToolError:
            raise
        except TreadleError as error:
            raise ToolError(f"Not run, because it could not have been undone. {error} Tell the user.") from error
        try:
            with nullcontext() if script or reach == "paths" else self.observers.audit.listening():
                yield
        finally:
            self._may_have_missed |= reach == "anywhere"
            if not (call.resources.confined or effects.held is not None):  # a program's tool that acts for itself
                tracked.window = replace(tracked.window, observed=False)
            watched = bool(script and self._thread.agent.can_approve)
            self.close(tracked, _beyond_undo(call, paths) if call.began else (), watched=watched)

    @contextmanager
    def recording(self, *, sandboxed: bool, command: str) -> Iterator[None]:
        """Record what the block changes. See `Checkpoints.recording`."""
        thread, window = self._thread, self.window(sandboxed and is_observed(self._thread))
        edits = self.worker.run(lambda recorder: recorder.store.changelog.edits_of(window.turn)) if command else []
        declared = intent_of(parse(command), thread.workspace, thread.workspace).touches if command else []
        self.open(tracked := TrackedCall(_expecting(window, declared, (edit.path for edit in edits), command)))
        try:
            with nullcontext() if sandboxed or command else self.observers.audit.listening():
                yield
        finally:
            self.close(tracked)

    def window(self, observed: bool, *, named: tuple[bytes, ...] = (), exact: bool = False) -> WriteWindow:
        """A write window of the step that is running. A sub-agent's counts towards the step that started it."""
        state, thread = self._thread.engine.state, self._thread.header.id
        step = next((message.id for message in reversed(state.messages) if message.role == "assistant"), "")
        return WriteWindow(state.turn_id or self._turn_written, step, thread, named, exact, observed=observed)

    def open(self, tracked: TrackedCall) -> list[str]:
        """Scan, save and open the window. If it takes the user's word, return what would be lost instead."""
        tracked.window = window = replace(tracked.window, began_ns=time.time_ns())
        cancel = tracked.call.cancel if tracked.call else CancelToken()

        def begin(recorder: Recorder) -> list[str]:
            cancel.check()
            store, intent = recorder.store, tracked.intent
            if not self._open:
                self.observers.reset()
            if all(each.window.background for each in self._open):
                self.observers.audit.reset()
            if store.coverage.on_demand and not window.observed:
                tracked.trees = set(filter(None, intent.touches + intent.works_in))
            thorough = recorder.watcher.misses_other_machines and not window.observed
            recorder.scan(window.paths, tracked.trees, thorough=thorough)
            exposed = [] if window.observed or window.exact else self._exposed(recorder, tracked)
            lost = list(dict.fromkeys(_save_ahead(recorder, tracked) + exposed))
            self._announce(recorder)
            if lost and not tracked.confirmed:
                return lost
            store.git_log.catch_up()
            tracked.id = store.changelog.open(window)
            store.changelog.add_effects(tracked.id, staged_only(store) if intent.writes_git else ())
            if tracked.call and (window.exact or not window.observed):
                store.database.sync()
            with self._opening:
                self._open.append(tracked)
            return []

        try:
            lost = self.worker.run(begin, cancel)
        except Cancelled:
            self.worker.submit(lambda recorder: self._drop(recorder, tracked))
            raise
        self._turn_written = window.turn
        return lost

    def close(self, tracked: TrackedCall, effects: Sequence[str] = (), *, watched: bool = False) -> None:
        """Scan, and close the window. If a person may have `watched` the call, its details get what it changed."""

        def end(recorder: Recorder) -> None:
            store, last_edit = recorder.store, recorder.store.changelog.last_edit()
            steps = store.git_log.catch_up(tracked.id if tracked.intent.reaches_git else None)
            store.changelog.add_effects(tracked.id, map(IrreversibleEffect, (*effects, *steps)))
            if not tracked.window.observed:
                store.changelog.amend(tracked.id, tracked.window)
            recorder.scan(tracked.window.paths, tracked.trees)
            self._drop(recorder, tracked)
            if watched and tracked.call:
                tracked.call.details |= command_changes(store, tracked.id, self._thread.redact)
            prune(store, if_grown=True)
            self._follow_jobs(recorder, tracked)
            if tracked.saved_bytes or store.changelog.last_edit() != last_edit:
                self.worker.submit(lambda recorder: recorder.store.database.sync())

        def report(error: BaseException | None) -> None:
            if error:
                self.worker.submit(lambda recorder: self._drop(recorder, tracked, abandon=True))
                self._thread.warn(f"This step's changes are not recorded yet. {error}")

        if tracked.call and tracked.call.resources.processes:
            self._with_jobs.append(tracked)
        try:
            if self.observers.end_call() > MAX_CLAIMS_AT_ONCE and not watched:
                self.worker.submit(end).add_done_callback(lambda done: report(done.exception()))
            else:
                self.worker.run_here(end)
        except TreadleError as error:
            report(error)

    def changes(self, turn: Turn) -> tuple[Change, ...]:
        """What a turn changed. This is its last scan."""
        if self._turn_written != turn.id and not turn.inherited:
            return ()

        def conclude(recorder: Recorder) -> tuple[Change, ...]:
            if not turn.cancel.cancelled:  # A write through a mapping that is still open raises no event.
                recorder.scan(thorough=self._may_have_missed)
            self._may_have_missed = False
            return net_changes(recorder.store.changelog.edits_of(turn.id))

        with suppress(Cancelled, TimeoutError):
            if turn.cancel.cancelled:
                return self.worker.submit(conclude).result(AFTER_CANCEL)
            return self.worker.run(conclude, turn.cancel)
        return ()

    def stop(self) -> None:
        """Record what the jobs did last, and close the store."""
        with closing(self.observers.audit), closing(self.worker), suppress(TreadleError):
            if self._open:
                self.worker.run(Recorder.scan)

    def _before_change(self, paths: list[str]) -> dict[str, int] | None:
        """Save the files that the sandbox is about to change, or ask the user. See `Observers`."""
        if not self._thread.settings.checkpoints:
            return {"": 0}
        commands = [each for each in self._open if each.window.observed]
        tracked = next((each for each in reversed(commands) if each.call), commands[-1] if commands else None)
        tracked = tracked or TrackedCall(self.window(observed=True))
        try:
            held, lost = self.worker.run_here(lambda recorder: _save_on_demand(recorder, tracked, paths))
            if lost and not tracked.confirmed:
                tracked.confirm(lost)
        except (TreadleError, Cancelled) as error:
            news = f"A change to {shown(listed(paths))} was refused, because it could not have been undone. {error}"
            if tracked.call:
                tracked.call.resources.checks[self] = lambda: [news]
            else:
                self._thread.warn(news)
            return None
        return held

    def _after_lull(self) -> None:
        with self._opening:
            if self._open or self._with_jobs:  # No window is open between a call's and that of its job.
                self.worker.submit(Recorder.scan)
            else:
                self.observers.reset()

    def _drop(self, recorder: Recorder, tracked: TrackedCall, *, abandon: bool = False) -> None:
        self._open = [each for each in self._open if each is not tracked]
        (recorder.store.changelog.abandon if abandon else recorder.store.changelog.close)(tracked.id)

    def _follow_jobs(self, recorder: Recorder, ended: TrackedCall) -> None:
        """While jobs run, a write window stays open for them: one for those that are observed, and one for the rest."""
        for tracked in [each for each in self._open if each.window.background]:
            self._drop(recorder, tracked)
        self._with_jobs = [each for each in self._with_jobs if each.call and each.call.resources.processes]
        for observed in {each.window.observed for each in self._with_jobs}:
            window = replace(ended.window, background=True, exact=False, observed=observed)
            self._open.insert(0, TrackedCall(window, id=recorder.store.changelog.open(window)))
            self._may_have_missed |= not observed

    def _announce(self, recorder: Recorder) -> None:
        store, thread = recorder.store, self._thread
        if (origin := thread.get(ORIGIN)) is None or origin.store != store.database.id:
            first_turn = thread.state.turns if origin else 0
            thread.set(ORIGIN, CheckpointOrigin(store.database.id, store.changelog.last_edit(), first_turn))

    def _exposed(self, recorder: Recorder, tracked: TrackedCall) -> list[str]:
        """Copy everything before a call that nothing can hold up. Returns what has no copy, and takes a question."""
        home = {_REST_OF_HOME} if recorder.store.coverage.on_demand else set()
        exposed = sorted((recorder.secure(from_git=tracked.intent.reaches_git) | home) - self._accepted)
        if not exposed or tracked.asks_about_everything:
            return exposed
        words = (*tracked.window.mentioned, *tracked.window.given.split()) if tracked.call else ()
        mentioned = {os.path.normpath(os.fsdecode(word)) for word in words}
        if at_stake := [path for path in exposed if not mentioned.isdisjoint((path, *folders_above(path)))]:
            return at_stake
        names = shown(listed(exposed))
        self._thread.warn_once(f"Checkpoints hold no copy of {names}, should a hook or a tool of yours change that.")
        return []


def _expecting(
    window: WriteWindow, declared: Iterable[str], mentioned: Iterable[str] = (), given: str = ""
) -> WriteWindow:
    surely, perhaps = (frozenset(map(os.fsencode, paths)) for paths in (declared, mentioned))
    return replace(window, declared=surely, mentioned=perhaps, given=given.encode(errors="replace"))


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)
    else:
        yield str(value)


def _inside(workspace: Path, paths: Iterable[Path]) -> set[str]:
    """Those of the paths, and of what they link to, that lie in the workspace."""
    return set(filter(None, (relative(path, workspace, follow=follow) for path in paths for follow in (True, False))))


def _save_ahead(recorder: Recorder, tracked: TrackedCall) -> list[str]:
    """Save what a call names, if no observer will have it saved. Returns what it would destroy for good."""
    store, window, intent = recorder.store, tracked.window, tracked.intent
    doomed = [*intent.destroys, *(path for top in intent.destroys for path, _ in store.snapshot.below(top))]
    repositories = [path for path in doomed if os.path.basename(path) == ".git" and (store.workspace / path).is_dir()]
    unsaved: list[str] = []
    if paths := window.paths if window.observed else window.paths + doomed:
        left_out = {} if window.exact else store.coverage.left_out(paths)
        tracked.saved_bytes, unsaved = recorder.save(path for path in paths if os.path.dirname(path) not in left_out)
    return unsaved if intent.already_asked else repositories + unsaved


def _save_on_demand(recorder: Recorder, tracked: TrackedCall, paths: list[str]) -> tuple[dict[str, int], list[str]]:
    """Save files whose change waits. Returns what `Observers` wants to know, and the files that could not be saved."""
    store, left_out = recorder.store, recorder.store.coverage.left_out(paths)
    held = {f"{top}/": 0 for top in left_out.values()}
    if tracked.id and not tracked.window.exact:
        names = {"__pycache__/" if top.endswith("/__pycache__/") else top for top in held if "/.git/" not in f"/{top}"}
        effects = (f"whatever commands changed in {shown(name)}, which can be rebuilt" for name in sorted(names))
        store.changelog.add_effects(tracked.id, map(IrreversibleEffect, effects))
    asked = {path for path in paths if os.path.dirname(path) not in left_out or _is_linked(store.workspace / path)}
    if not asked:
        return held, []
    beside = {joined(top, name): e for top in by_folder(asked) for name, e in store.snapshot.entries(top).items()}
    # One change foretells more in its folder. So that those need not each wait, save as much again as so far.
    sizes = {path: 0 if entry.version.copied else entry.status.size for path, entry in beside.items()}
    ahead = smallest(sizes, tracked.saved_bytes if tracked.saved_bytes < store.cap // 8 else 0)
    spent, lost = recorder.save(asked | ahead, tracked.saved_bytes)
    tracked.saved_bytes += spent
    store.database.sync()
    # An entry that was read in the tick of its change has no time, and must not displace what the observer knows.
    now = store.snapshot.lookup(beside)
    held |= {path: e.status.ctime_ns for path, e in now.items() if e.version.copied and e.status.ctime_ns}
    return held, [path for path in lost if path in asked]


def _is_linked(file: Path) -> bool:
    with suppress(OSError):
        return file.is_file() and file.lstat().st_nlink > 1
    return False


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
    return [f"whatever commands may have done at {listed(reach)}"] if reach else []
