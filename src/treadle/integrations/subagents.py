"""Sub-agents: threads of their own that do one task for a parent, and whose events, cost and denials reach it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from treadle.base.config.folders import write_private
from treadle.base.config.layers import Layer
from treadle.journal.file import read_header
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import JournalError, ToolError, TreadleError
from treadle.kernel.events import (
    Event,
    ReasoningDelta,
    SubAgentEvent,
    TextDelta,
    ToolUpdated,
    TurnFinished,
    UsageUpdated,
    Warned,
    unwrapped,
)
from treadle.kernel.messages import Message, Text, new_id
from treadle.kernel.state import UsageRecorded
from treadle.kernel.turn import Turn
from treadle.runtime.feature import Feature
from treadle.runtime.function import tool
from treadle.runtime.thread import ThreadContext
from treadle.runtime.tool import Call

if TYPE_CHECKING:
    from treadle.workspace.worktree import Worktree

INSTEAD = "Do this part of the work yourself."
BRIEFING = "Another agent gave you this task, and will see only your final message. Make it a complete report."

Spawn = Callable[[ThreadContext, str | None, Path, Layer], ThreadContext]
"""Opens a sub-agent of a thread: a new one or the one with an id, in a folder, with settings of its own."""


class SubAgentLimiter:
    """Caps the sub-agents below one top thread: how deep they go, how many run at once, and how many a turn starts."""

    def __init__(self) -> None:
        self._running = self._started = 0
        self._changed = threading.Condition()

    def reset(self) -> None:
        self._started = 0

    @contextmanager
    def place(self, parent: ThreadContext, cancel: CancelToken) -> Iterator[None]:
        """Hold a place for one more sub-agent of `parent`, or raise `ToolError`."""
        settings = parent.root.settings
        if _depth(parent) >= settings.max_agent_depth:
            raise ToolError(f"Sub-agents may nest only {settings.max_agent_depth} deep. {INSTEAD}")
        with cancel.holding(self._changed):
            while self._running >= settings.max_agents_at_once and not cancel.cancelled:
                if parent.parent:  # it holds a place itself, so waiting for another could deadlock
                    raise ToolError(f"{self._running} sub-agents are running, which is the limit. {INSTEAD}")
                self._changed.wait()
            cancel.check()
            if self._started >= settings.max_agents:
                raise ToolError(f"This turn has used all its {settings.max_agents} sub-agents. {INSTEAD}")
            self._started += 1
            self._running += 1
        try:
            yield
        finally:
            with self._changed:
                self._running -= 1
                self._changed.notify_all()


class SubAgents(Feature):
    def __init__(self, thread: ThreadContext, spawn: Spawn, parent: SubAgents | None) -> None:
        super().__init__(thread)
        self._spawn = spawn
        self._limiter: SubAgentLimiter = parent._limiter if parent else SubAgentLimiter()

    @tool(kind="think", reach="thread", parallel=True, safe=True)
    def agent(
        self,
        call: Call,
        task: str,
        profile: Annotated[str | None, "plan is read-only"] = None,
        model: str | None = None,
        resume: Annotated[str | None, "id of an earlier agent"] = None,
        worktree: Annotated[bool, "work in a copy, applied at the end"] = False,
    ) -> str:
        """Give a large, self-contained task to a sub-agent and get its report. It sees only `task`. \
Calls in one reply run at once."""
        parent = self.thread
        if not task.strip():
            raise ToolError("`task` is empty. Say what the sub-agent should do, with all that it needs to know.")
        if model:
            _check_model(model, parent)
        with self._limiter.place(parent, call.cancel), ExitStack() as stack:
            try:
                isolated = worktree and parent.sandbox_mode != "read-only"
                copy = stack.enter_context(_copy_of(parent, call.cancel)) if isolated else None
                child = stack.enter_context(self.open(resume, copy.cwd if copy else parent.cwd))
                if choices := {key: value for key, value in (("profile", profile), ("model", model)) if value}:
                    child.configure(choices)
            except TreadleError as error:
                raise ToolError(str(error)) from None
            briefing = f"You now work in {child.cwd}. Any other copy of the project is gone." if resume else BRIEFING
            result = self.supervise(child, call.turn, call.id, f"{task}\n\n{briefing}")
            child.engine.shutdown()  # so that none of its jobs still writes while the changes are collected
            succeeded, report = result.stop == "end_turn", [result.text or "The sub-agent gave no report."]
            if not succeeded:
                report.append(f"The sub-agent stopped early ({result.stop}). {result.error}".strip())
            if copy:
                succeeded, outcome = _hand_over(copy, parent, child, apply=succeeded)
                report.append(outcome)
            if child.journal_path:
                report.append(f'To give it more work, call agent with resume="{child.header.id}".')
        call.cancel.check()
        if not succeeded:
            raise ToolError("\n\n".join(report))
        return "\n\n".join(report)

    @contextmanager
    def open(self, resume: str | None, cwd: Path, **settings: Any) -> Iterator[ThreadContext]:
        """A sub-agent, for the block. A new one has its parent's model as that is now, and none has its goal."""
        parent = self.thread
        if not resume:
            settings["model"] = parent.model.id
        elif not (header := read_header(parent.agent.threads.path(resume))) or header.parent != parent.header.id:
            raise ToolError(f"`{resume}` is not a sub-agent of this thread. Leave `resume` out to start one.")
        child = self._spawn(parent, resume, cwd, settings | {"until": None})
        try:
            yield child
        finally:
            child.engine.shutdown()

    def supervise(
        self, child: ThreadContext, turn: Turn, call_id: str, prompt: str, output: Any = None
    ) -> TurnFinished:
        """Run one turn of `child` as a part of `turn`, which shows its events, pays for it and can cancel it."""
        parent = self.thread

        def relay(event: Event) -> None:
            if isinstance(inner := unwrapped(event), UsageUpdated):
                with suppress(JournalError):  # the parent's own next record reports it, and ends the turn
                    parent.engine.record(
                        UsageRecorded(model=inner.model, purpose="agent", usage=inner.usage, seconds=0)
                    )
            if isinstance(event, Warned):
                parent.warn_once(event.message)
            else:
                parent.engine.emit(SubAgentEvent(call_id, child.header.id, event))
            if isinstance(event, TextDelta | ReasoningDelta | ToolUpdated):
                parent.root.engine.bus.wait_for_readers(turn.cancel)

        stop_relaying = child.engine.bus.listen(relay)
        try:
            child.announce()
            own = child.engine.submit(Turn(child.engine, [Message(new_id(), "user", (Text(prompt),))], output=output))
            with turn.cancel.on_cancel(own.cancel.cancel):
                result = own.wait()
        finally:
            stop_relaying()
        turn.denied += [denial for denial in result.denied if denial not in turn.denied]
        return result

    def before_turn(self, turn: Turn) -> None:
        if not self.thread.parent:
            self._limiter.reset()


def _check_model(name: str, parent: ThreadContext) -> None:
    """Refuse a provider that the user has not chosen. A key that happens to be set is not enough."""
    settings = parent.root.settings
    named = (settings.model, settings.fallback_model, *(profile.model for profile in settings.profiles.values()))
    chosen = {_provider(model) for model in (parent.model.id, *named) if model}
    if _provider(name) not in (chosen := chosen.union(settings.providers, parent.agent.custom_providers)):
        raise ToolError(f"The user has not chosen `{name}`. Give PROVIDER/MODEL of: {', '.join(sorted(chosen))}.")


def _provider(model: str) -> str:
    return model.partition("/")[0]


def _copy_of(parent: ThreadContext, cancel: CancelToken) -> Worktree:
    from treadle.workspace.worktree import Worktree

    copy = Worktree(parent.cwd, parent.folders, cancel)
    copy.add_dependencies(sandboxed=parent.sandbox_mode != "off")
    return copy


def _hand_over(copy: Worktree, parent: ThreadContext, child: ThreadContext, *, apply: bool) -> tuple[bool, str]:
    """Apply a finished sub-agent's changes. Work that cannot be applied is saved as a patch, so it is never lost."""
    from treadle.runtime.undo.copies import apply_copy

    if not (patch := copy.patch()):
        return apply, "It changed no file."
    problem = "It did not finish."
    if apply:
        try:
            changes = apply_copy(copy, parent, "A sub-agent's changes")
            return True, f"Its changes were applied: {', '.join(f'{c.path} ({c.kind})' for c in changes)}."
        except TreadleError as error:
            problem = str(error)
    if journal := child.journal_path:
        write_private(saved := journal.with_suffix(".patch"), patch)
        parent.warn(f"A sub-agent's changes were not applied. They are saved in {saved}")
    return False, f"{problem}\nNone of its changes were applied. They were:\n{patch.decode(errors='replace')}"


def _depth(thread: ThreadContext) -> int:
    return 1 + _depth(thread.parent) if thread.parent else 0
