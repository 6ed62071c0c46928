"""Sub-agents: threads of their own that do one task for a parent, and whose events, cost and denials reach it."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from treadle.base.config.folders import write_private
from treadle.base.config.layers import Layer
from treadle.base.config.settings import Profile
from treadle.integrations.background_agents import BackgroundAgents
from treadle.journal.file import read_header
from treadle.kernel import events
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import JournalError, ToolError, TreadleError
from treadle.kernel.messages import Arguments, Message, Text, new_id
from treadle.kernel.state import Slot, UsageRecorded
from treadle.kernel.turn import Turn
from treadle.runtime.feature import Feature
from treadle.runtime.function import tool
from treadle.runtime.thread import ThreadContext
from treadle.runtime.tool import Call
from treadle.runtime.toolbox import Toolbox

if TYPE_CHECKING:
    from treadle.workspace.worktree import Worktree

INSTEAD = "Do this part of the work yourself."
BRIEFING = "Another agent gave you this task, and will see only your final message. Make it a complete report."
EXPLORER = Profile(
    tools=("read", "grep", "glob", "shell", "job", "recall"),
    read_only=True,
    prompt="You only search, and can change nothing. Send many searches at once. Report paths, lines and key excerpts.",
)

COPIES = Slot[list[str]]("agent_copies", list[str], [], survives_undo=True)
"""The copies in which sub-agents are at work, so that the next process can say where a kill left them."""

Spawn = Callable[[ThreadContext, str | None, Path, Layer], ThreadContext]
"""Opens a sub-agent of a thread: a new one or the one with an id, in a folder, with settings of its own."""


class SubAgentLimiter:
    """Caps the sub-agents below one top thread: how deep they go, how many run at once, and how many a turn starts."""

    def __init__(self) -> None:
        self._running = self.started = 0
        self._changed = threading.Condition()

    @contextmanager
    def place(self, parent: ThreadContext, depth: int, cancel: CancelToken) -> Iterator[None]:
        """Hold a place for one more sub-agent of `parent`, or raise `ToolError`."""
        settings = parent.root.settings
        if depth >= settings.max_agent_depth:
            raise ToolError(f"Sub-agents may nest only {settings.max_agent_depth} deep. {INSTEAD}")
        with cancel.holding(self._changed):
            while self._running >= settings.max_agents_at_once and not cancel.cancelled:
                if parent.parent:  # it holds a place itself, so waiting for another could deadlock
                    raise ToolError(f"{self._running} sub-agents are running, which is the limit. {INSTEAD}")
                self._changed.wait()
            cancel.check()
            if self.started >= settings.max_agents:
                raise ToolError(f"This turn has used all its {settings.max_agents} sub-agents. {INSTEAD}")
            self.started += 1
            self._running += 1
        try:
            yield
        finally:
            with self._changed:
                self._running -= 1
                self._changed.notify_all()


def _adapted(arguments: Arguments) -> Arguments:
    """The arguments, without the title and with the names that Claude Code's tool has."""
    ours = {"prompt": "task", "run_in_background": "background", "subagent_type": "profile"}
    return {ours.get(name, name): value for name, value in arguments.items() if name != "description"}


class SubAgents(Feature):
    def __init__(self, thread: ThreadContext, spawn: Spawn, background: BackgroundAgents, parent: SubAgents | None):
        super().__init__(thread)
        self._spawn, self._background = spawn, background
        self._limiter: SubAgentLimiter = parent._limiter if parent else SubAgentLimiter()
        self._depth: int = parent._depth + 1 if parent else 0
        self._left, self._copies = thread.get(COPIES), set[str]()
        self._lock = threading.Lock()

    def instructions(self) -> str:
        """The user's own profiles. Descriptions share about 6,000 characters."""
        named = self.thread.settings.profiles if self.thread.feature(Toolbox).permits(self.agent) else {}
        lines = [f"- {name}: {it.description[: 6_000 // len(named)]}" for name, it in named.items() if it.description]
        return "\n".join(("# Profiles for the `agent` tool", *lines)) if lines else ""

    @tool(kind="think", reach="thread", parallel=True, safe=True, adapt=_adapted)
    def agent(
        self,
        call: Call,
        task: str,
        profile: Annotated[str | None, "plan is read-only"] = None,
        model: str | None = None,
        resume: Annotated[str | None, "id of an earlier agent"] = None,
        worktree: Annotated[bool, "work in a copy, applied at the end"] = False,
        background: Annotated[bool, "return at once; the report comes later"] = False,
    ) -> str:
        """Give a large, self-contained task to a sub-agent and get its report. It sees only `task`. \
Calls in one reply run at once."""
        if model:
            _check_model(model, self.thread)
        choices = {key: value for key, value in (("profile", profile), ("model", model)) if value}
        work = partial(self._delegate, call, task, choices, resume=resume or "", worktree=worktree)
        return self._background.start(call.turn, call.id, work) if background else work(call.cancel)

    @tool(kind="search", reach="thread", parallel=True, safe=True, adapt=_adapted)
    def explore(self, call: Call, task: Annotated[str, "What to find out, and how thoroughly"]) -> str:
        """Have a read-only sub-agent search the code and report, when that would take many searches and reads. \
It sees only `task`."""
        profiles = {"explore": self.thread.settings.profiles.get("explore", EXPLORER)}
        return self._delegate(call, task, {"profile": "explore", "profiles": profiles}, call.cancel)

    def _delegate(
        self, call: Call, task: str, choices: Layer, cancel: CancelToken, resume: str = "", worktree: bool = False
    ) -> str:
        from treadle.runtime.copies import keep_commits
        from treadle.workspace.worktree import Worktree

        parent = self.thread
        if not task.strip():
            raise ToolError("`task` is empty. Say what the sub-agent should do, with all that it needs to know.")
        with self._limiter.place(parent, self._depth, cancel), ExitStack() as stack:
            try:
                copy = None
                if worktree and parent.sandbox_mode != "read-only":
                    copy = stack.enter_context(Worktree(parent.cwd, parent.folders, cancel))
                    copy.add_dependencies(sandboxed=parent.sandbox_mode != "off")
                    if parent.journal_path:
                        stack.enter_context(parent.root.feature(SubAgents)._keeping(copy))
                child = stack.enter_context(self.open(resume or None, copy.cwd if copy else parent.cwd))
                if choices:
                    child.configure(choices)
            except TreadleError as error:
                raise ToolError(str(error)) from None
            briefing = f"You now work in {child.cwd}. Any other copy of the project is gone." if resume else BRIEFING
            result = self.supervise(child, call.turn, call.id, f"{task}\n\n{briefing}", cancel=cancel)
            child.engine.shutdown()  # so that none of its jobs still writes while the changes are collected
            succeeded, report = result.stop == "end_turn", [result.text or "The sub-agent gave no report."]
            if not succeeded:
                report.append(f"The sub-agent stopped early ({result.stop}). {result.error}".strip())
            if copy:
                succeeded, outcome = _hand_over(copy, parent, child, apply=succeeded)
                report.append(outcome)
                for notice in filter(None, (copy.warning(), keep_commits(copy, child.header.id))):
                    parent.warn(notice)
                    report.append(notice)
            if child.journal_path:
                report.append(f'To give it more work, call agent with resume="{child.header.id}".')
        cancel.check()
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
        self,
        child: ThreadContext,
        turn: Turn,
        call_id: str,
        prompt: str,
        output: Any = None,
        cancel: CancelToken | None = None,
    ) -> events.TurnFinished:
        """Run one turn of `child` as a part of `turn`, which shows its events, pays for it and can cancel it."""
        parent = self.thread

        def relay(event: events.Event) -> None:
            if isinstance(inner := events.unwrapped(event), events.UsageUpdated):
                spent = UsageRecorded(model=inner.model, purpose="agent", usage=inner.usage, seconds=0, miss=inner.miss)
                with suppress(JournalError):  # the parent's own next record reports it, and ends the turn
                    parent.engine.record(spent)
            if isinstance(event, events.Warned):
                parent.warn_once(event.message)
            else:
                parent.engine.emit(events.SubAgentEvent(call_id, child.header.id, event))
            if isinstance(event, events.TextDelta | events.ReasoningDelta | events.ToolUpdated):
                parent.root.engine.bus.wait_for_readers(turn.cancel)

        stop_relaying = child.engine.bus.listen(relay)
        try:
            child.announce()
            own = child.engine.submit(Turn(child.engine, [Message(new_id(), "user", (Text(prompt),))], output=output))
            with (cancel or turn.cancel).on_cancel(own.cancel.cancel):
                result = own.wait()
        finally:
            stop_relaying()
        turn.denied += [denial for denial in result.denied if denial not in turn.denied]
        return result

    def before_turn(self, turn: Turn) -> None:
        if not self.thread.parent:
            self._limiter.started = 0
        if left := ", ".join(filter(os.path.isdir, self._left)):
            self.thread.warn(news := f"A sub-agent was interrupted. Its work was not applied, and is in {left}")
            turn.note(news)
        self._left = []
        self._save_copies()

    @contextmanager
    def _keeping(self, copy: Worktree) -> Iterator[None]:
        """Have a copy outlast a kill during the block."""
        self._copies.add(str(copy.root))
        try:
            self._save_copies()
            copy.spare()
            yield
        finally:
            self._copies.remove(str(copy.root))
            self._save_copies()

    def _save_copies(self) -> None:
        with self._lock:
            self.thread.set(COPIES, sorted(self._copies))


def _check_model(name: str, parent: ThreadContext) -> None:
    """Refuse a provider that the user has not chosen. A key that happens to be set is not enough."""
    settings = parent.root.settings
    named = (settings.model, settings.fallback_model, *(profile.model for profile in settings.profiles.values()))
    chosen = {model.partition("/")[0] for model in (parent.model.id, *named) if model}
    if name.partition("/")[0] not in (chosen := chosen.union(settings.providers, parent.agent.custom_providers)):
        raise ToolError(f"The user has not chosen `{name}`. Give PROVIDER/MODEL of: {', '.join(sorted(chosen))}.")


def _hand_over(copy: Worktree, parent: ThreadContext, child: ThreadContext, *, apply: bool) -> tuple[bool, str]:
    """Apply a finished sub-agent's changes. Work that cannot be applied is saved as a patch, so it is never lost."""
    from treadle.runtime.copies import apply_copy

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
