"""A command that outlives its call, and what follows from that for its thread."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from treadle.base.tokens import with_footer
from treadle.journal.status import AWAITED, PORTS
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import ToolError, TreadleError
from treadle.kernel.events import JobChanged
from treadle.kernel.messages import new_id, note
from treadle.kernel.state import TurnBegan
from treadle.kernel.turn import Turn
from treadle.runtime.thread import ThreadContext
from treadle.runtime.tool import Call
from treadle.runtime.truncation import Output

if TYPE_CHECKING:
    from treadle.sandbox.process import Process

WRITE_TIMEOUT = 5


class Job:
    """A command that outlives its call. A worker of its own reads its output, so that it never stalls."""

    def __init__(self, id: int, command: str, process: Process, output: Output, call: Call, ended: Callable[[], None]):
        """`ended` is called when the command has, and again when all that it left behind has."""
        self.id, self.command, self.access, self._thread = id, command, call.access, call.thread
        self.code: int | None = None
        """The command's exit code, once it has one and its output has been read."""
        self.running = True
        """Whether the command, or anything that it left behind, still runs."""
        self.reported = False
        """Whether the model knows how it ended."""
        self.awaited = False
        """Whether its end is to wake the model."""
        self.process, self._output, self._ended = process, output, ended
        self._killed = False
        self._waiters: set[threading.Event] = set()
        self.reader = threading.Thread(target=self._read, name=f"job {id}", daemon=True)
        self._announce()
        self.reader.start()

    @property
    def status(self) -> str:
        if self.running and self.code is None:
            ports = ", ".join(
                f"{port}{'' if port == outside else f' (for the user, localhost:{outside})'}"
                for port, outside in self.process.ports.copy().items()
            )
            return f"running, on port {ports}" if ports else "running"
        if self._killed:
            return "killed"
        return describe_exit(self.code or 0).lower() + (", but what it started still runs" if self.running else "")

    @property
    def tail(self) -> str:
        """The end of its output, whether or not the model has read that."""
        return self._output.last

    def report(self, call: Call) -> str:
        """New output, and the status."""
        ended, status = self.code is not None, self.status
        self.reported = ended
        usage = "" if ended else f'. Use the job tool: job(id={self.id}, action="wait"|"read"|"write"|"kill", text?)'
        return with_footer(self._output.take(call.details), f"Job {self.id}: {status}{usage}")

    def take_news(self) -> str:
        """What to tell the model of a job that has ended unseen, once."""
        if self.code is None or self.reported:
            return ""
        self.reported = True
        return f"Job {self.id} has ended: {self.status}. The job tool can read its output."

    def wait(self, call: Call, seconds: float, until: str = "", quiet: float | None = None) -> None:
        """Block until it ends, prints `until`, or has printed something and then nothing for `quiet` seconds."""
        clock, changed = call.turn.engine.clock, threading.Event()
        deadline = clock.now() + seconds
        outlived = self.reported and self.code is not None  # then the wait is for what it left behind
        self._waiters.add(changed)
        try:
            with self._output.shown(call.update):
                while self.running and (self.code is None or outlived) and (left := deadline - clock.now()) > 0:
                    unread = self._output.peek() if until or quiet else ""
                    if until and until in unread:
                        return
                    if not clock.wait(changed, min(left, quiet) if quiet and unread else left, call.cancel):
                        return
                    changed.clear()
        finally:
            self._waiters.discard(changed)

    def write(self, text: str, cancel: CancelToken) -> None:
        """Without a terminal, a final Ctrl-D closes the input all the same."""
        data = text.encode(errors="replace")
        try:
            if self.process.stdin is not None and not os.isatty(self.process.stdin) and data.endswith(b"\x04"):
                self.process.write(data[:-1], cancel, WRITE_TIMEOUT)
                self.process.close_input()
            else:
                self.process.write(data, cancel, WRITE_TIMEOUT)
        except TimeoutError:
            raise ToolError(f"Job {self.id} is not reading its input. It may have got part of the text.") from None
        except OSError:
            raise ToolError(f"Job {self.id} takes no input ({self.status}).") from None

    def kill(self) -> None:
        """Returns once it and its descendants are gone."""
        self._killed, self.awaited = self._killed or self.running, False
        self.process.stop()
        self.reader.join()

    def _read(self) -> None:
        with self.process as process:
            self._take(process.output())
            if process.alive:
                self.code = process.code
                self._wake()
                self._ended()
                self._take(process.leftovers())
            self._take(process.output())
            self._output.end()
            code = process.code
        self.code, self.running = code, False
        self._ended()
        self._announce()
        self._wake()

    def _announce(self) -> None:
        self._thread.emit(JobChanged(self.id, self.command, self.status, self.running))

    def _take(self, stream: Iterable[bytes]) -> None:
        for data in stream:
            self._output.feed(data)
            self._wake()

    def _wake(self) -> None:
        for waiter in tuple(self._waiters):
            waiter.set()


def describe_exit(code: int) -> str:
    return f"Exit code {code}" if code >= 0 else f"Ended by signal {-code}"


class JobWatcher:
    """What follows from jobs outside a turn: the end of one wakes the model, and `ps` shows their ports."""

    def __init__(self, thread: ThreadContext, jobs: Callable[[], list[Job]]) -> None:
        self._thread, self._jobs = thread, jobs
        self._lock = threading.RLock()
        if (lost := thread.get(AWAITED)) and not thread.state.turn_id:  # recovery marks this turn as interrupted
            thread.engine.record(TurnBegan(turn_id=new_id()))
            thread.engine.add(note(f"Treadle was ended, and with it what you were waiting for: {lost}"))
        self.record()

    def await_later(self, job: Job) -> bool:
        """Have the job's end wake the model. False if it has ended, or if no turn could start by itself here."""
        with self._lock:
            job.awaited = job.code is None and self._thread.agent.hosted and not self._thread.parent
            return job.awaited

    def job_ended(self) -> None:
        engine = self._thread.engine
        with self._lock, suppress(TreadleError):  # the thread is closing
            for job in (job for job in self._jobs() if job.awaited and job.code is not None):
                job.awaited = False
                news, turn = job.take_news(), engine.turn
                if news and not (turn and turn.kind == "chat" and turn.offer(note(news))):
                    engine.submit(Turn(engine, [note(news)], continues=True))  # under the same caps and goal
                    return
            self.record()

    def port_opened(self, port: int, outside: int) -> None:
        if port != outside:
            self._thread.warn(f"Port {port} is taken on your machine. This thread's is at http://localhost:{outside}")
        self.record()

    def record(self, *, anew: bool = False) -> None:
        """Put the awaited jobs and the open ports in the journal. `ps` reads only its latest turn, hence `anew`."""
        with self._lock, suppress(TreadleError):  # the turn's own next record reports it
            jobs = [job for job in self._jobs() if job.running]
            if anew:
                self._thread.set(AWAITED, "")
                self._thread.set(PORTS, [])
            self._thread.set(AWAITED, ", ".join(f"job {job.id} ({job.command[:200]})" for job in jobs if job.awaited))
            self._thread.set(PORTS, [pair for job in jobs for pair in job.process.ports.copy().items()])
