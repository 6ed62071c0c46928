"""What a client can ask of a thread. A command is one method here: its signature is its wire format."""

import os
import threading
from collections.abc import Callable, Sequence
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar, cast

from msgspec import Struct

from treadle.api.review import review
from treadle.api.thread import Thread
from treadle.base.config.settings import SandboxMode, Settings
from treadle.checkpoints.values import Point, Undo, Where
from treadle.context.aside import Aside
from treadle.context.compaction import Compaction, ContextUsage
from treadle.context.memory import Memory
from treadle.context.skill_file import Skill
from treadle.context.skills import Skills
from treadle.integrations.mcp.feature import Mcp
from treadle.integrations.mcp.tools import ServerStatus
from treadle.journal.conversation import by_point
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import ConfigError, SteerRefused, ThreadBusy
from treadle.kernel.events import Activity, Answer, Event, PlanStep, Prompt, TurnStarted
from treadle.kernel.messages import Content, Diff, Image, Message, Usage, map_strings
from treadle.kernel.turn import Turn
from treadle.policy.grants import Grant
from treadle.runtime.permissions import Permissions
from treadle.runtime.undo.checkpoints import Checkpoints
from treadle.tools.commands.jobs import Jobs

Method = TypeVar("Method", bound=Callable[..., Any])
Show = Callable[[str], object]


class ThreadView(Struct, frozen=True):
    """What a front end shows beside the conversation. With no usable model, `model` is empty."""

    id: str
    title: str
    cwd: Path
    workspace: Path
    journal_path: Path | None
    pid: int
    hosted: bool
    """False for a thread that runs inside `exec` or a program."""
    status: Activity
    settings: Settings
    model: str
    window: int
    profile: str
    sandbox_mode: SandboxMode
    usage: Usage
    turns: int
    steps: int
    context_tokens: int
    plan: tuple[PlanStep, ...]


class ThreadSnapshot(Struct, frozen=True, tag="snapshot"):
    """The thread as a client finds it. It takes the place of all that the client has seen."""

    view: ThreadView
    turn: TurnStarted | None
    earlier: int
    """How many messages come before `history`. The command `history` gives them."""
    history: tuple[Event, ...]
    """The latest messages, as the events that once announced them."""
    step: tuple[Event, ...]
    """The running step so far."""
    prompts: tuple[Prompt, ...]
    queued: tuple[Message, ...]
    seen: tuple[int, float]
    """The thread's steps and cost when a client last stopped watching it."""
    began: float
    """When the running turn did."""


class JobInfo(Struct, frozen=True):
    id: int
    command: str
    status: str
    running: bool
    tail: str
    """The end of its output."""


def command(method: Method) -> Method:
    """Make a method a command. Its parameters `cancel` and `show`, if it has them, work across the connection."""

    @wraps(method)
    def call(self: "Commands", *args: Any, **kwargs: Any) -> Any:
        return self._call(method, *args, **kwargs)

    return cast(Method, call)


class Commands:
    """A thread's commands, run here. `ThreadClient` inherits them, and runs them in the thread's process."""

    def __init__(self, thread: Thread, *, owner: bool = True) -> None:
        self._thread, self._context, self._owner = thread, thread._context, owner
        self._sending = threading.RLock()
        self.queued_turn: Turn | None = None
        """The last compaction or review, for a front end in the thread's own process."""

    def _call(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return method(self, *args, **kwargs)

    # The conversation

    @command
    def view(self) -> ThreadView:
        thread, state = self._thread, self._thread.state
        try:
            model, window, profile = thread.model.id, thread.model.window, thread.profile
        except ConfigError:
            model, window, profile = "", 0, ""
        return ThreadView(
            thread.id, thread.title, thread.cwd, thread.workspace, thread.journal_path, os.getpid(),
            thread.agent.hosted, thread.status, map_strings(thread.settings, thread.redact), model, window, profile,
            thread.sandbox_mode, state.usage, state.turns, state.steps, state.context_tokens, thread.plan,
        )  # fmt: skip

    @command
    def history(self, start: int = 0, end: int | None = None) -> list[Event]:
        """A slice of the messages, as events."""
        return [*self._thread.recall(self._thread.state.messages[start:end])]

    @command
    def transcript(self) -> dict[str, list[Event]]:
        """The whole conversation as events, under the names of its turns and steps. Compaction leaves it whole."""
        return {name: [*self._thread.recall(said)] for name, said in by_point(self._thread.records()).items()}

    @command
    def ask_aside(self, question: str, *, cancel: CancelToken) -> str:
        """The model's answer to a question that does not enter the conversation."""
        return self._thread.feature(Aside).ask(question, cancel)

    @command
    def send(self, text: str = "", *, images: Sequence[Image] = (), output: dict[str, Any] | None = None) -> str:
        """Queue a turn, and return its id once that is on the disk. With no text, go on with the interrupted one."""
        self._require_owner()
        with self._sending:
            if self._thread.agent.hosted:
                self._thread.go_on()  # with any message that a full disk kept from its turn
            if not (running := self._context.engine.current):
                self._thread.check()
            elif not (text.strip() or images):
                return running.id
            return self._thread._submit(self._thread._turn(text, images, output), keep=True).id

    @command
    def steer(self, text: str, *, images: Sequence[Image] = (), turn_id: str | None = None) -> None:
        """Add input to the running turn at its next step, or raise `SteerRefused`."""
        self._thread._steer(text, images, turn_id, keep=True)

    @command
    def tell(self, text: str, *, images: Sequence[Image] = ()) -> bool:
        """Steer the running turn if it takes input, and otherwise queue one. True if it steered."""
        with self._sending:
            try:
                self.steer(text, images=images)
            except SteerRefused as refusal:
                if refusal.reason not in ("idle", "not_steerable"):
                    raise
                self.send(text, images=images)
                return False
        return True

    @command
    def withdraw(self, turn_id: str) -> bool:
        """Take back a queued turn, whose id is that of its message. False if it has started."""
        return self._context.engine.withdraw(turn_id)

    @command
    def cancel(self) -> list[Message]:
        """Cancel the running turn, and return the queued messages that are dropped with it."""
        dropped = [message for message in self._thread.state.queued if self.withdraw(message.id)]
        self._thread.cancel()
        return dropped

    @command
    def answer(self, prompt_id: str, answer: Answer | str | None) -> None:
        """Answer an open prompt, or raise `PromptClosedError` if another client was first."""
        self._thread.answer(prompt_id, answer)

    @command
    def stop(self) -> None:
        """Cancel what runs, and end the jobs. A host then exits."""
        if self._thread.agent.hosted:
            return self._thread.close()
        turn, jobs = self._context.engine.current, self.jobs()
        self._thread.cancel()
        for job in jobs:
            self.kill_job(job.id)
        if turn:
            turn.wait()
        return None

    @command
    def compact(self, focus: str = "") -> str:
        """Queue a compaction, and return its turn's id."""
        self._require_owner()
        self.queued_turn = turn = self._thread.feature(Compaction).compact(focus)
        return turn.id

    @command
    def review(self, target: str = "", focus: str = "") -> str:
        """Queue a review, and return its turn's id."""
        self._require_owner()
        self.queued_turn = turn = review(self._thread, target, focus)
        return turn.id

    # Settings

    @command
    def configure(self, **settings: Any) -> None:
        self._thread.configure(**settings)

    @command
    def check(self) -> None:
        """Raise the `ConfigError` that a turn would fail with."""
        self._thread.check()

    @command
    def rename(self, title: str) -> None:
        self._thread.rename(title)

    @command
    def grants(self) -> list[Grant]:
        return self._thread.feature(Permissions).grants()

    @command
    def revoke(self, grant: Grant) -> None:
        self._thread.feature(Permissions).revoke(grant)

    @command
    def redact(self, text: str) -> str:
        return self._thread.redact(text)

    # Changes

    @command
    def points(self) -> list[Point]:
        return self._thread.feature(Checkpoints).points()

    @command
    def diff(self, of: Where | None = None) -> list[Diff]:
        return self._thread.diff(of)

    @command
    def undo(
        self,
        to: Where | None = None,
        *,
        files: bool = True,
        conversation: bool = True,
        keep: Sequence[str] = (),
        uncertain: bool | Sequence[str] = False,
        preview: bool = False,
    ) -> Undo:
        undo = self._thread.undo
        return undo(to, files=files, conversation=conversation, keep=keep, uncertain=uncertain, preview=preview)

    @command
    def revert(self, part: Diff) -> None:
        self._thread.feature(Checkpoints).revert(part)

    @command
    def redo(self, *, keep: Sequence[str] = (), preview: bool = False) -> Undo:
        return self._thread.redo(keep=keep, preview=preview)

    # Context

    @command
    def context(self) -> tuple[ContextUsage, tuple[str, ...], str]:
        """What fills the window, the pinned notes, and the summary."""
        compaction = self._thread.feature(Compaction)
        return compaction.usage(), compaction.pins, compaction.summary

    @command
    def pin(self, note: str, *, pinned: bool = True) -> None:
        compaction = self._thread.feature(Compaction)
        (compaction.pin if pinned else compaction.unpin)(note)

    @command
    def memory(self, note: str = "") -> tuple[str, Path]:
        """Add a note if one is given, and return all the notes and their file."""
        memory = self._thread.feature(Memory)
        if note:
            memory.add(note)
        return memory.text, memory.path

    @command
    def skills(self) -> Sequence[Skill]:
        return self._thread.feature(Skills).list()

    # Processes

    @command
    def jobs(self) -> list[JobInfo]:
        jobs = self._thread.feature(Jobs).list()
        return [JobInfo(job.id, self.redact(job.command), job.status, job.running, job.tail) for job in jobs]

    @command
    def send_to_background(self) -> None:
        self._thread.feature(Jobs).send_to_background()

    @command
    def kill_job(self, id: int) -> None:
        self._thread.feature(Jobs).kill(id)

    @command
    def run_shell(self, line: str, *, cancel: CancelToken, show: Show = lambda _: None) -> str:
        """Run the user's own command, outside the sandbox. The model sees it at its next step."""
        return self._thread.feature(Jobs).run_for_user(line, cancel, show)

    @command
    def mcp_status(self, *, wait: float = 0, cancel: CancelToken | None = None) -> list[ServerStatus]:
        return self._thread.feature(Mcp).status(cancel, wait=wait)

    @command
    def mcp_prompt(
        self, server: str, name: str, arguments: dict[str, str], *, cancel: CancelToken | None = None
    ) -> tuple[Content, ...]:
        return self._thread.feature(Mcp).prompt(server, name, arguments, cancel)

    @command
    def mcp_login(self, server: str, *, cancel: CancelToken | None = None, show: Show | None = None) -> ServerStatus:
        return self._thread.feature(Mcp).login(server, cancel, show)

    def _require_owner(self) -> None:
        if not self._owner:
            raise ThreadBusy(
                f"Thread {self._thread.id} runs inside process {os.getpid()} ({self._thread.face}), which decides on "
                "its turns. From here you can watch, steer, answer or stop it."
            )
