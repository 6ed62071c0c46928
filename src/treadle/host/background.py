"""`Background`: starts, lists and reaches the user's threads from outside their processes."""

from __future__ import annotations

import os
import signal
import socket
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack, get_args

from treadle.api.serving.protocol import GONE, Connection
from treadle.base.config.folders import Folders, real_path, workspace_of
from treadle.base.config.layers import Layer, environment_layer, thread_layer
from treadle.host.process import HostProcess, fork_host
from treadle.host.spawn import spawn_host
from treadle.journal import moves, presence
from treadle.journal.copies import copy_of
from treadle.journal.file import FileJournal, read_header, read_state
from treadle.journal.presence import PID_SUFFIX
from treadle.journal.status import ThreadState, ThreadStatus, status_of
from treadle.journal.threads import Threads
from treadle.kernel.errors import ConfigError, HostGone, JournalError, PromptClosedError, ThreadBusy
from treadle.kernel.events import Answer, Choice
from treadle.kernel.messages import Image
from treadle.kernel.state import SCRATCH, Removed, Resumed, recovery_records

if TYPE_CHECKING:
    from treadle.api.agent import Agent
    from treadle.api.landing import Landing
    from treadle.api.options import HostOptions
    from treadle.api.preflight import TurnInput
    from treadle.host.client import ThreadClient

STOP_SECONDS = 20
PLACING = ("worktree", "lift")
"""The options that are no settings, and that only a new host can take."""


class Background:
    """The threads of one folder, as `treadle start` and `treadle ps` see them. A thread is named by its id's start.

    Its threads run in host processes, with the user's own settings, and outlive this program.
    """

    def __init__(
        self, cwd: str | os.PathLike[str] = ".", *, home: str | os.PathLike[str] | None = None, fork: bool = False
    ) -> None:
        """With `fork`, a host starts sooner, as a copy of this process. That must be small, and have no workers."""
        self._fork = fork
        self.spare: tuple[int, int] | None = None
        """A host that was started ahead, for the next thread that needs one."""
        self.cwd, self._home = real_path(cwd), home and real_path(home)
        self._folders = Folders.find(home)
        self._threads = Threads(self._folders, self.cwd, lambda *_: None)
        with suppress(ThreadBusy):  # the thread that holds the move up can still be watched and stopped
            self._follow()

    def start(
        self,
        prompt: str = "",
        *,
        resume: str | None = None,
        images: Sequence[Image] = (),
        output: dict[str, Any] | None = None,
        **options: Unpack[HostOptions],
    ) -> str:
        """Begin a turn, in a new thread or that of `resume`. Returns the thread's id once the turn is on the disk."""
        turn: TurnInput = {"prompt": prompt, "has_images": bool(images), "output": output}
        with self._held(resume, "start", _given(options), turn=turn) as (journal, settings):
            _call(journal, "send", text=prompt, images=images, output=output, **settings)
        return journal.stem

    def open(self, *, face: str = "start", **options: Unpack[HostOptions]) -> ThreadClient:
        """A client of a new thread."""
        return self._client(None, face, _given(options))

    def attach(self, thread_id: str, *, face: str = "start", **options: Unpack[HostOptions]) -> ThreadClient:
        """A client of a saved thread, which gets a host if no process has it open."""
        return self._client(thread_id, face, {**options})

    def active(self, *, everywhere: bool = False) -> Sequence[ThreadStatus]:
        """The threads that are open or need a person. It takes no longer among thousands that have ended."""
        found = _statuses(self._threads.marked(PID_SUFFIX, everywhere=everywhere))
        return sorted(found, key=lambda status: (get_args(ThreadState).index(status.state), -status.updated))

    def ended(self, limit: int | None = None, *, everywhere: bool = False) -> Sequence[ThreadStatus]:
        """The other threads, latest first."""
        journals = self._threads.journals(everywhere)
        return [*islice(_statuses(each for each in journals if not each.with_suffix(PID_SUFFIX).exists()), limit)]

    def status(self, thread_id: str | None = None) -> ThreadStatus:
        """A thread's status: by default, that of this folder's latest."""
        journal = self._threads.path(thread_id)
        return status_of(journal, presence.pid_of(journal))

    def send(self, thread_id: str, text: str, *, images: Sequence[Image] = ()) -> bool:
        """Steer the thread's turn, or start its next. True if it steered."""
        with self._held(thread_id, "start", {}) as (journal, _):
            return bool(_call(journal, "tell", text=text, images=images))

    def answer(self, thread_id: str, answer: str, *, prompt_id: str | None = None) -> Answer | str:
        """Answer a prompt, by default the oldest, and return what that came to.

        For an approval, anything but one of its choices is a denial with those words.
        """
        status = self.status(thread_id)
        if not (prompt := next((each for each in status.prompts if prompt_id in (None, each.id)), None)):
            raise PromptClosedError(f"Thread {status.id} has no such open prompt. It is {status.state}.")
        if not answer.strip():
            raise ConfigError("The answer is empty.")
        header = read_header(self._threads.path(status.id))
        if not status.pid and header and header.face == "library":
            raise ConfigError("A program with its own tools and rules started this thread, so answer it there.")
        meant: Answer | str = answer
        if prompt.tool:
            word: Any = answer.strip().lower()
            meant = Answer(word) if word in get_args(Choice) else Answer("deny", answer)
        with self._held(status.id, "start", {}) as (journal, _):
            _call(journal, "answer", prompt_id=prompt.id, answer=meant)
        return meant

    def wait(self, thread_id: str, timeout: float | None = None) -> ThreadStatus:
        """The status once the thread has nothing more to do or needs a person, or after `timeout` seconds."""
        journal, deadline = self._threads.path(thread_id), None if timeout is None else time.monotonic() + timeout
        while True:
            try:
                idle = _call(journal, "wait", deadline)
            except HostGone:
                with presence.handover(journal):  # a host that is leaving gives up its socket before its journal
                    idle = False
            except TimeoutError:
                return self.status(journal.stem)
            if (status := status_of(journal, presence.pid_of(journal), idle=idle)).state not in ("working", "paused"):
                return status

    def stop(self, thread_id: str) -> list[str]:
        """Cancel the thread's turn, queue and prompts, and return the text of the messages that the model never read.

        When this returns, its host and all its processes are gone.
        """
        queued = read_state(journal := self._threads.path(thread_id)).queued
        if pid := presence.pid_of(journal):
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGCONT)  # it may be suspended
        with presence.handover(journal):
            try:
                with suppress(HostGone):
                    _call(journal, "stop", time.monotonic() + STOP_SECONDS)
            except TimeoutError:
                raise ThreadBusy(f"Process {pid} does not answer. End it with: kill -9 {pid}") from None
            read = {message.id for message in read_state(journal).messages} if queued else ()
            dropped = [message.text for message in queued if message.id not in read]
            if presence.pid_of(journal):  # it is a program's, and that goes on
                return dropped
            with suppress(ThreadBusy), closing(FileJournal(journal)) as writer:
                state = read_state(journal)
                if state.queued:
                    writer.append(Removed(message_ids=tuple(message.id for message in state.queued)))
                for record in recovery_records(state):
                    if not isinstance(record, Resumed):
                        writer.append(record, durable=True)
                presence.leave(journal, needs_person=False)
                if scratch := state.suspended and SCRATCH.get(state):
                    from treadle.sandbox.scratch import SandboxScratch

                    SandboxScratch(None, scratch).close(wait=True)
        return dropped

    def land(self, thread_id: str, *, branch: str | bool = False) -> Landing:
        """`treadle.land`, for a thread that may have a host. That ends, with its jobs, unless there is a conflict."""
        from treadle.api.landing import land
        from treadle.workspace.lasting import LastingWorktree

        journal = self._threads.path((status := self._at_rest(thread_id)).id)
        if status.pid and (saved := copy_of(journal)):
            LastingWorktree.open(journal, saved, Path(status.folder)).require_no_conflict(branch=bool(branch))
        with self._taken_over(status) as agent:
            return land(agent, status.id, branch=branch)

    def resolve(self, thread_id: str) -> bool:
        """Merge the workspace's changes into the thread's copy. True if it has begun a turn to resolve conflicts."""
        from treadle.api.landing import update_copy

        with self._taken_over(status := self._at_rest(thread_id)) as agent:
            prompt = update_copy(agent, status.id)
        return bool(prompt and self.start(prompt, resume=status.id))

    def discard(self, thread_id: str) -> None:
        """Stop the thread, and delete its copy for good."""
        from treadle.api.landing import discard

        with self._taken_over(status := self.status(thread_id)) as agent:
            discard(agent, status.id)

    def _follow(self) -> None:
        moves.follow(self._folders, workspace_of(self.cwd))

    def _at_rest(self, thread_id: str) -> ThreadStatus:
        self._follow()
        if (status := self.status(thread_id)).state in ("working", "waiting", "paused"):
            raise ThreadBusy(f"Thread {status.id} is {status.state}. Let it finish, or run: treadle stop {status.id}")
        moves.require_same(self._folders, Path(status.folder), self.cwd)
        return status

    def _taken_over(self, status: ThreadStatus) -> Agent:
        """An agent that can open a thread with a copy here, since its host has ended."""
        from treadle.api.agent import Agent

        if not status.copy:
            raise ConfigError(f"Thread {status.id} has no copy. `treadle start --worktree` gives one.")
        self.stop(status.id)
        self._follow()
        folder = self.status(status.id).folder
        return Agent(folder if os.path.isdir(folder) else self.cwd, personal=True, home=self._home)

    def _client(self, id: str | None, face: str, options: Layer) -> ThreadClient:
        from treadle.host.client import ThreadClient

        with ExitStack() as held:
            journal, settings = held.enter_context(self._held(id, face, options))
            if settings:
                _call(journal, "configure", **settings)
            return ThreadClient(journal.stem, partial(_connect, journal), held.pop_all())

    @contextmanager
    def _held(
        self, id: str | None, face: str, options: Layer, *, turn: TurnInput | None = None
    ) -> Iterator[tuple[Path, Layer]]:
        """The journal of a new or saved thread, which has a process for the block, and the settings that this lacks."""
        placing = {name: value for name in PLACING if (value := options.pop(name, None))}
        with ExitStack() as held:
            settings = thread_layer(options)
            launch = partial(self._launch, held, face=face, options=settings | placing, turn=turn)
            if id is None:
                if "lift" in placing:
                    raise ConfigError("A new thread has no restriction to lift. Name a thread to resume.")
                yield self._threads.new_path(launch(cwd=self.cwd, id=None)), {}
                return
            if not presence.pid_of(self._threads.path(id)):
                self._follow()
            if (header := read_header(journal := self._threads.path(id))) and header.parent:
                raise ConfigError(f"{journal.stem} is a sub-agent. Use its parent, {header.parent}.")
            with presence.handover(journal):
                try:
                    held.enter_context(_connect(journal)).call("attach")
                except HostGone:
                    moves.require_same(self._folders, cwd := Path(header.cwd) if header else self.cwd, self.cwd)
                    launch(cwd=cwd, id=journal.stem)
                    placing = settings = {}
            if "lift" in placing or (placing and not copy_of(journal)):
                raise ThreadBusy(f"An open thread can get no --lift or --worktree. End it: treadle stop {journal.stem}")
            yield journal, settings

    def _launch(self, held: ExitStack, **thread: Any) -> str:
        """Start a host, and return its thread's id."""
        host, self.spare = HostProcess(*(self.spare or (fork_host if self._fork else spawn_host)())), None
        return held.enter_context(host).open(home=self._home, **thread)


def _given(options: HostOptions) -> Layer:
    return environment_layer() | {name: value for name, value in options.items() if value is not None}


def _statuses(journals: Iterable[Path]) -> Iterator[ThreadStatus]:
    """Those of the threads that are not empty."""
    for journal in journals:
        with suppress(JournalError):  # another process has deleted it
            if (status := status_of(journal, presence.pid_of(journal))).updated:
                yield status


def _connect(journal: Path, deadline: float | None = None) -> Connection:
    if (descriptor := presence.connect(journal)) is None:
        raise HostGone(GONE)
    (connected := socket.socket(fileno=descriptor)).settimeout(deadline and max(deadline - time.monotonic(), 0.001))
    return Connection(connected)


def _call(journal: Path, command: str, /, deadline: float | None = None, **arguments: Any) -> Any:
    """Run a command without `ThreadClient`, whose types take as long to load as the host does."""
    with _connect(journal, deadline) as connection:
        return connection.call(command, **arguments)
