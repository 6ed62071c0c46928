"""Sub-agents: threads of their own that do one task for a parent, and whose events, cost and denials reach it."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from msgspec import Struct

from treadle.api.thread import Thread
from treadle.base.config.folders import write_private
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
)
from treadle.kernel.state import UsageRecorded
from treadle.kernel.tool import Call
from treadle.kernel.turn import Turn
from treadle.runtime.thread import Feature, ThreadContext
from treadle.runtime.undo.copies import apply_copy
from treadle.workspace.worktree import Worktree, WorktreeError

INSTEAD = "Do this part of the work yourself."
BRIEFING = "Another agent gave you this task, and will see only your final message. Make it a complete report."


class Assignment(Struct, frozen=True):
    task: str
    profile: str | None = None
    model: str | None = None
    resume: str | None = None
    isolated: bool = False


class SubAgentLimiter(Feature):
    """Caps the sub-agents below one top thread: how deep they go, how many run at once, and how many a turn starts."""

    def __init__(self, scope: ThreadContext) -> None:
        super().__init__(scope)
        self._running = self._started = 0
        self._changed = threading.Condition()

    def before_turn(self, turn: Turn) -> None:
        self._started = 0

    @contextmanager
    def place(self, parent: ThreadContext, cancel: CancelToken) -> Iterator[None]:
        """Hold a place for one more sub-agent of `parent`, or raise `ToolError`."""
        settings = self.scope.settings
        if _depth(parent) >= settings.max_agent_depth:
            raise ToolError(f"Sub-agents may nest only {settings.max_agent_depth} deep. {INSTEAD}")
        with cancel.on_cancel(self._wake), self._changed:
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

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify_all()


def delegate(call: Call, parent: ThreadContext, assignment: Assignment) -> str:
    """Carry out a call of the `agent` tool, and return the sub-agent's report."""
    if not assignment.task.strip():
        raise ToolError("`task` is empty. Say what the sub-agent should do, with all that it needs to know.")
    if assignment.model:
        _check_model(assignment.model, parent)
    with parent.root.feature(SubAgentLimiter).place(parent, call.cancel), ExitStack() as stack:
        copy = None
        try:
            if assignment.isolated and parent.sandbox_mode != "read-only":
                copy = stack.enter_context(Worktree(parent.cwd, parent.folders, call.cancel))
                copy.add_dependencies(sandboxed=parent.sandbox_mode != "off")
            child = stack.enter_context(_open(parent, assignment.resume, copy.cwd if copy else parent.cwd))
            if choices := {key: value for key in ("profile", "model") if (value := getattr(assignment, key))}:
                child.configure(**choices)
        except TreadleError as error:
            raise ToolError(str(error)) from None
        prompt = f"{assignment.task}\n\n{_briefing(child, assignment)}".strip()
        result = supervise(child, call.turn, call.id, prompt)
        child.close()  # so that none of its jobs still writes while the changes are collected
        succeeded, report = result.stop == "end_turn", [result.text or "The sub-agent gave no report."]
        if not succeeded:
            report.append(f"The sub-agent stopped early ({result.stop}). {result.error}".strip())
        if copy:
            succeeded, outcome = _hand_over(copy, parent, child, apply=succeeded)
            report.append(outcome)
        if child.scope.journal_path:
            report.append(f'To give it more work, call agent with resume="{child.id}".')
    call.cancel.check()
    if not succeeded:
        raise ToolError("\n\n".join(report))
    return "\n\n".join(report)


def inherited(parent: ThreadContext) -> dict[str, Any]:
    """The settings in which a sub-agent must differ from its parent, or might by accident."""
    return {"model": parent.model.id, "until": None}


def supervise(child: Thread, turn: Turn, call_id: str, prompt: str, output: Any = None) -> TurnFinished:
    """Run one turn of `child` as a part of `turn`, which shows its events, pays for it and can cancel it."""
    parent, top = turn.engine, child.scope.root.engine
    assert child.scope.parent
    child.configure(tools=list(child.scope.parent.toolbox.own.values()))

    def relay(event: Event) -> None:
        if isinstance(inner := _unwrapped(event), UsageUpdated):
            with suppress(JournalError):  # the parent's own next record reports it, and ends the turn
                parent.record(UsageRecorded(model=inner.model, purpose="agent", usage=inner.usage, seconds=0))
        parent.emit(SubAgentEvent(call_id, child.id, event))
        if isinstance(event, TextDelta | ReasoningDelta | ToolUpdated):
            top.bus.wait_for_readers(turn.cancel)

    stop_relaying = child.listen(relay)
    try:
        own = child.send(prompt, output=output)
        with turn.cancel.on_cancel(own.cancel.cancel):
            result = own.result.wait(CancelToken())
    finally:
        stop_relaying()
    turn.denied += [denial for denial in result.denied if denial not in turn.denied]
    return result


def _check_model(name: str, parent: ThreadContext) -> None:
    """The user chooses where their code is sent, so a provider's key that happens to be set is not enough."""
    settings = parent.root.settings
    named = (settings.model, settings.fallback_model, *(profile.model for profile in settings.profiles.values()))
    chosen = {_provider(model) for model in (parent.model.id, *named) if model}
    if _provider(name) not in (chosen := chosen.union(settings.providers, parent.agent.custom_providers)):
        raise ToolError(f"The user has not chosen `{name}`. Give PROVIDER/MODEL of: {', '.join(sorted(chosen))}.")


def _provider(model: str) -> str:
    return model.partition("/")[0]


def _open(parent: ThreadContext, resume: str | None, cwd: Path) -> Thread:
    if not resume:
        return parent.agent.thread(parent=parent, cwd=cwd, **inherited(parent))
    header = read_header(parent.agent.threads.path(resume))
    if not header or header.parent != parent.header.id:
        raise ToolError(f"`{resume}` is not a sub-agent of this thread. Leave `resume` out to start one.")
    return parent.agent.resume(header.id, parent=parent, cwd=cwd, until=None)


def _briefing(child: Thread, assignment: Assignment) -> str:
    if not assignment.resume:
        return BRIEFING
    return f"You now work in {child.scope.cwd}. Any other copy of the project is gone."


def _hand_over(copy: Worktree, parent: ThreadContext, child: Thread, *, apply: bool) -> tuple[bool, str]:
    """Apply a finished sub-agent's changes. Work that cannot be applied is saved as a patch, so it is never lost."""
    if not (patch := copy.patch()):
        return apply, "It changed no file."
    problem = "It did not finish."
    if apply:
        try:
            changes = apply_copy(copy, parent, "A sub-agent's changes")
            return True, f"Its changes were applied: {', '.join(f'{c.path} ({c.kind})' for c in changes)}."
        except WorktreeError as error:
            problem = str(error)
    if journal := child.scope.journal_path:
        write_private(saved := journal.with_suffix(".patch"), patch)
        parent.warn(f"A sub-agent's changes were not applied. They are saved in {saved}")
    return False, f"{problem}\nNone of its changes were applied. They were:\n{patch.decode(errors='replace')}"


def _unwrapped(event: Event) -> Event:
    return _unwrapped(event.event) if isinstance(event, SubAgentEvent) else event


def _depth(scope: ThreadContext) -> int:
    return 1 + _depth(scope.parent) if scope.parent else 0
