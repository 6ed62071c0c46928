"""What a client can ask of a thread. A command is one method here: its signature is its wire format."""

import os
import threading
from collections.abc import Callable, Sequence
from functools import wraps
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from msgspec import Struct

from treadle.api.preflight import TurnInput, check_input, check_settings
from treadle.api.review import review
from treadle.api.serving.feed import Feed
from treadle.api.thread import Thread
from treadle.base.config.layers import thread_layer
from treadle.base.config.settings import SandboxMode, Settings
from treadle.context.aside import Aside
from treadle.context.compaction import Compaction, ContextUsage
from treadle.context.memory import Memory
from treadle.context.skills import Skills
from treadle.context.titles import Titles
from treadle.integrations.mcp.feature import Mcp
from treadle.journal.conversation import by_point
from treadle.kernel.errors import ConfigError, SteerRefused, ThreadBusy
from treadle.kernel.events import Activity, Answer, Event, PlanStep, Prompt, TurnStarted
from treadle.kernel.messages import Image, Message, Usage, map_strings
from treadle.runtime.move_check import MoveCheck
from treadle.runtime.permissions import Permissions
from treadle.runtime.thread import Part
from treadle.runtime.undo.checkpoints import Checkpoints
from treadle.tools.commands.jobs import Jobs

Method = TypeVar("Method", bound=Callable[..., Any])
P = ParamSpec("P")
T = TypeVar("T")
TABLE: dict[str, tuple[Callable[..., Any], type[Any] | None]] = {}
"""Each command's method, and the feature that it belongs to, by its name on the wire."""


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


def command(method: Method, feature: type[Any] | None = None) -> Method:
    """Make a method a command. Its parameters `cancel` and `show`, if it has them, work across the connection."""
    TABLE[name := method.__qualname__.removeprefix("Commands.")] = method, feature

    @wraps(method)
    def call(self: "Commands", *args: Any, **kwargs: Any) -> Any:
        return self._call(name, dict(zip(method.__code__.co_varnames[1 : len(args) + 1], args, strict=True), **kwargs))

    return cast(Method, call)


def delegated(feature: type[Part], method: Callable[Concatenate[Part, P], T]) -> Callable[Concatenate[Any, P], T]:
    """A command that is a method of one of the thread's features."""
    return command(method, feature)


class Commands:
    """A thread's commands, run here. `ThreadClient` inherits them, and runs them in the thread's process."""

    def __init__(self, thread: Thread, *, owner: bool = True) -> None:
        self._thread, self._context, self._owner = thread, thread._context, owner
        self._sending = threading.RLock()

    def _call(self, name: str, arguments: dict[str, Any]) -> Any:
        method, feature = TABLE[name]
        return method(self._thread.feature(feature) if feature else self, **arguments)

    # The conversation

    ask_aside = delegated(Aside, Aside.ask)
    rename = delegated(Titles, Titles.rename)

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
    def step(self) -> tuple[Event, ...]:
        """The running step so far, for a client that does not watch."""
        return self._thread.feature(Feed).step()

    @command
    def transcript(self) -> dict[str, list[Event]]:
        """The whole conversation as events, under the names of its turns and steps. Compaction leaves it whole."""
        return {name: [*self._thread.recall(said)] for name, said in by_point(self._thread.records()).items()}

    @command
    def send(
        self, text: str = "", *, images: Sequence[Image] = (), output: dict[str, Any] | None = None, **settings: Any
    ) -> str:
        """Queue a turn, and return its id once that is on the disk. With no text, go on with the interrupted one.

        Any `settings` are applied first, unless the turn is refused.
        """
        self._require_owner()
        with self._sending:
            running = self._context.engine.current  # before the settings, which may end its pause and so the turn
            context, turn = self._context, TurnInput(prompt=text, has_images=bool(images), output=output)
            if settings:
                after = context.settings_after(thread_layer(settings))
                check_settings(context.models, context.state, after, chooses_model=bool(settings.get("model")))
            check_input(context.state, turn, unfinished=bool(running))
            self._thread.configure(**settings)
            # A host goes on with any message that a full disk kept from its turn.
            taken_up = self._thread.go_on() if self._thread.agent.hosted else None
            if not (running := taken_up or running):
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
    def cancel_turn(self, turn_id: str) -> bool:
        """Cancel one turn, running or queued, and leave the others. False if there is no such turn."""
        return self._context.engine.cancel(turn_id)

    @command
    def answer(self, prompt_id: str, answer: Answer | str | None) -> None:
        """Answer an open prompt, or raise `PromptClosedError` if another client was first."""
        self._thread.feature(MoveCheck).require_unmoved()  # an approved call is past its own check
        self._thread.answer(prompt_id, answer)

    @command
    def stop(self) -> None:
        """Cancel what runs, drop its unread steers, and end the jobs. A host then exits."""
        if (turn := self._context.engine.current) and not turn.cancel.cancelled:  # a cancel keeps them
            turn.drop_steers()
        if self._thread.agent.hosted:
            return self._thread.close()
        jobs = self.jobs()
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
        return self._thread.feature(Compaction).compact(focus).id

    @command
    def review(self, target: str = "", focus: str = "") -> str:
        """Queue a review, and return its turn's id."""
        self._require_owner()
        return review(self._thread, target, focus).id

    # Changes

    points = delegated(Checkpoints, Checkpoints.points)
    diff = delegated(Checkpoints, Checkpoints.diff)
    undo = delegated(Checkpoints, Checkpoints.undo)
    redo = delegated(Checkpoints, Checkpoints.redo)
    revert = delegated(Checkpoints, Checkpoints.revert)

    # Settings

    grants = delegated(Permissions, Permissions.grants)
    revoke = delegated(Permissions, Permissions.revoke)

    @command
    def configure(self, **settings: Any) -> None:
        self._thread.configure(**settings)

    @command
    def check(self) -> None:
        """Raise the `ConfigError` that a turn would fail with."""
        self._thread.check()

    @command
    def redact(self, text: str) -> str:
        return self._thread.redact(text)

    # Context

    skills = delegated(Skills, Skills.list)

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

    # Processes

    send_to_background = delegated(Jobs, Jobs.send_to_background)
    kill_job = delegated(Jobs, Jobs.kill)
    run_shell = delegated(Jobs, Jobs.run_for_user)
    mcp_status = delegated(Mcp, Mcp.status)
    mcp_prompt = delegated(Mcp, Mcp.prompt)
    mcp_login = delegated(Mcp, Mcp.login)

    @command
    def jobs(self) -> list[JobInfo]:
        jobs = self._thread.feature(Jobs).list()
        return [JobInfo(job.id, self.redact(job.command), job.status, job.running, job.tail) for job in jobs]

    def _require_owner(self) -> None:
        if not self._owner:
            raise ThreadBusy(
                f"Thread {self._thread.id} runs inside process {os.getpid()} ({self._thread.face}), which decides on "
                "its turns. From here you can watch, steer, answer or stop it."
            )
