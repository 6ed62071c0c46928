"""`Background`: starts, lists and reaches the user's threads from outside their processes."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack, get_args

from treadle.api.serving.protocol import GONE, Connection
from treadle.base.config.folders import Folders, real_path
from treadle.base.config.layers import Layer, environment_layer, merged, thread_layer
from treadle.host.process import HostProcess
from treadle.journal import presence
from treadle.journal.file import FileJournal, read_header, read_state
from treadle.journal.presence import PID_SUFFIX
from treadle.journal.status import ThreadState, ThreadStatus, status_of
from treadle.journal.threads import Threads
from treadle.kernel.errors import ConfigError, HostGone, JournalError, PromptClosedError, ThreadBusy
from treadle.kernel.events import Answer, Choice
from treadle.kernel.messages import Image
from treadle.kernel.state import SCRATCH, Removed, Resumed, recovery_records

if TYPE_CHECKING:
    from treadle.api.options import ThreadOptions
    from treadle.host.client import ThreadClient


class Background:
    """The threads of one folder, as `treadle start` and `treadle ps` see them. A thread is named by its id's start.

    Its threads run in host processes, with the user's own settings, and outlive this program.
    """

    def __init__(
        self, cwd: str | os.PathLike[str] = ".", *, home: str | os.PathLike[str] | None = None, fork: bool = False
    ) -> None:
        """With `fork`, a host starts sooner, as a copy of this process. That must be small, and have no workers."""
        self._fork = fork
        self.spare: HostProcess | None = None
        """A host that was started ahead, for the next thread that needs one."""
        self.cwd, self._home = real_path(cwd), home and real_path(home)
        self._threads = Threads(Folders.find(home), self.cwd, lambda *_: None)

    def start(
        self,
        prompt: str = "",
        *,
        resume: str | None = None,
        lift: Collection[str] = (),
        images: Sequence[Image] = (),
        output: dict[str, Any] | None = None,
        **settings: Unpack[ThreadOptions],
    ) -> str:
        """Begin a turn, in a new thread or that of `resume`. Returns the thread's id once the turn is on the disk."""
        with ExitStack() as held:
            journal = self._hold(held, resume, "start", _given(settings), lift)
            _call(journal, "send", prompt, images=images, output=output)
        return journal.stem

    def open(self, *, face: str = "start", **settings: Unpack[ThreadOptions]) -> ThreadClient:
        """A client of a new thread."""
        return self._client(None, face, _given(settings), ())

    def attach(
        self, thread_id: str, *, face: str = "start", lift: Collection[str] = (), **settings: Unpack[ThreadOptions]
    ) -> ThreadClient:
        """A client of a saved thread, which gets a host if no process has it open."""
        return self._client(thread_id, face, thread_layer(settings), lift)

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
        with ExitStack() as held:
            return bool(_call(self._hold(held, thread_id, "start", {}), "tell", text, images=images))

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
        with ExitStack() as held:
            _call(self._hold(held, status.id, "start", {}), "answer", prompt.id, meant)
        return meant

    def wait(self, thread_id: str, timeout: float | None = None) -> ThreadStatus:
        """The status once the thread has nothing more to do or needs a person, or after `timeout` seconds."""
        journal, deadline = self._threads.path(thread_id), None if timeout is None else time.monotonic() + timeout
        while True:
            idle = False
            try:
                with suppress(HostGone), _connect(journal, deadline) as connection:
                    connection.request("wait")
                    idle = connection.result()
            except TimeoutError:
                return self.status(journal.stem)
            if (status := status_of(journal, presence.pid_of(journal), idle=idle)).state not in ("working", "paused"):
                return status

    def stop(self, thread_id: str) -> None:
        """Cancel the thread's turn, queue and prompts. When this returns, its host and all its processes are gone."""
        journal = self._threads.path(thread_id)
        with presence.handover(journal):
            with suppress(HostGone):
                _call(journal, "stop")
            if presence.pid_of(journal):  # it is a program's, and that goes on
                return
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

    def _client(self, thread_id: str | None, face: str, settings: Layer, lift: Collection[str]) -> ThreadClient:
        from treadle.host.client import ThreadClient

        with ExitStack() as held:
            journal = self._hold(held, thread_id, face, settings, lift)
            return ThreadClient(journal.stem, partial(_connect, journal), held.pop_all())

    def _hold(self, held: ExitStack, id: str | None, face: str, settings: Layer, lift: Collection[str] = ()) -> Path:
        """The journal of a new or saved thread, which has a process for as long as `held` lasts."""
        launch = partial(self._launch, held, face=face, lift=[*lift], settings=settings)
        if id is None and lift:
            raise ConfigError("A new thread has no restriction to lift. Name a thread to resume.")
        if id is None:
            return self._threads.new_path(launch(cwd=self.cwd, id=None))
        journal = self._threads.path(id)
        if (header := read_header(journal)) and header.parent:
            raise ConfigError(f"{journal.stem} is a sub-agent. Use its parent, {header.parent}.")
        with presence.handover(journal):
            try:
                (connection := held.enter_context(_connect(journal))).request("attach")
                connection.result()
            except HostGone:
                launch(cwd=header.cwd if header else self.cwd, id=journal.stem)
                return journal
        if lift:
            raise ThreadBusy(f"Nothing can be lifted while the thread is open. End it: treadle stop {journal.stem}")
        if settings:
            _call(journal, "configure", **settings)
        return journal

    def _launch(self, held: ExitStack, **thread: Any) -> str:
        """Start a host, and return its thread's id."""
        host, self.spare = self.spare or HostProcess(fork=self._fork), None
        return held.enter_context(host).open(home=self._home, **thread)


def _given(settings: ThreadOptions) -> Layer:
    return merged(environment_layer(), thread_layer({k: v for k, v in settings.items() if v is not None}))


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


def _call(journal: Path, command: str, /, *args: Any, **kwargs: Any) -> Any:
    """Run a command without `ThreadClient`, whose types take as long to load as the host does."""
    with _connect(journal) as connection:
        connection.request(command, *args, **kwargs)
        return connection.result()
