"""Commands that outlive their call."""

from __future__ import annotations

import os
import threading
from collections import deque
from contextlib import suppress
from itertools import count
from typing import TYPE_CHECKING

from treadle.base.access import Access
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import ToolError
from treadle.kernel.tool import Call
from treadle.kernel.turn import Turn
from treadle.runtime.confinement import Sandbox
from treadle.runtime.thread import Feature, ThreadContext
from treadle.sandbox.runner_client import ready
from treadle.tools.commands.output import Output, Show

if TYPE_CHECKING:
    from treadle.sandbox.process import Process

MOST_RUNNING = 32
MOST_FINISHED = 32
WRITE_TIMEOUT = 5


class Job:
    """A worker of its own reads its output, so that it never stalls on a full pipe."""

    def __init__(self, id: int, command: str, process: Process, output: Output, access: Access) -> None:
        self.id = id
        self.command = command
        self.access = access
        self.code: int | None = None
        """The command's exit code, once it has one and its output has been read."""
        self.running = True
        """Whether the command, or anything that it left behind, still runs."""
        self.reported = False
        """Whether the model knows how it ended."""
        self.process, self._output = process, output
        self._killed = False
        self._waiters: set[threading.Event] = set()
        self._reader = threading.Thread(target=self._read, name=f"job {id}", daemon=True)
        self._reader.start()

    @property
    def status(self) -> str:
        if self.running and self.code is None:
            ports = ", ".join(map(str, self.process.ports))
            return f"running, on port {ports}" if ports else "running"
        if self._killed:
            return "killed"
        return describe_exit(self.code or 0).lower() + (", but what it started still runs" if self.running else "")

    def report(self) -> str:
        """New output, and the status."""
        ended, status = self.code is not None, self.status
        self.reported = ended
        usage = "" if ended else f'. Use the job tool: job(id={self.id}, action="wait"|"read"|"write"|"kill", text?)'
        return with_footer(self._output.take(), f"Job {self.id}: {status}{usage}")

    def wait(self, call: Call, seconds: float, until: str = "", quiet: float | None = None) -> None:
        """Block until it ends, prints `until`, or has printed something and then nothing for `quiet` seconds."""
        clock, changed = call.engine.clock, threading.Event()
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
        self._killed = self._killed or self.running
        self.process.stop()
        self._reader.join()

    def _read(self) -> None:
        with self.process as process:
            for data in process.output():
                self._take(data)
            if process.alive:
                self.code = process.code
                self._wake()
                self._read_leftovers()
            for data in process.output():
                self._take(data)
            self._output.end()
            code = process.code
        self.code, self.running = code, False
        self._wake()

    def _read_leftovers(self) -> None:
        process = self.process
        with suppress(OSError):  # how a terminal says that its last user has gone
            while process.gone not in ready([process.stdout, process.gone]):
                if not (data := os.read(process.stdout, 1 << 16)):
                    break
                self._take(data)
        ready([process.gone])

    def _take(self, data: bytes) -> None:
        self._output.feed(data)
        self._wake()

    def _wake(self) -> None:
        for waiter in tuple(self._waiters):
            waiter.set()


class Jobs(Feature):
    """A thread's jobs. They end with it."""

    def __init__(self, scope: ThreadContext) -> None:
        super().__init__(scope)
        self._jobs: dict[int, Job] = {}
        # The numbers go on after a resume, so that an old one never names a new job.
        self._ids = count(scope.engine.state.facts.get("last_job", 0) + 1)
        self._user_commands: deque[str] = deque(maxlen=10)

    @property
    def full(self) -> bool:
        return sum(job.running for job in self.list()) >= MOST_RUNNING

    def list(self) -> list[Job]:
        return [*self._jobs.values()]

    def get(self, id: int) -> Job:
        if not (job := self._jobs.get(id)):
            known = ", ".join(map(str, self._jobs)) or "none"
            raise ToolError(f"There is no job {id}. Jobs end when Treadle exits. Present jobs: {known}.")
        return job

    def kill(self, id: int) -> None:
        self.get(id).kill()

    def adopt(self, command: str, process: Process, output: Output, access: Access, *, reported: bool = False) -> Job:
        for old in [job for job in self.list() if not job.running][:-MOST_FINISHED]:
            del self._jobs[old.id]
        job = Job(next(self._ids), command, process, output, access)
        job.reported = reported
        self._jobs[job.id] = job
        self.scope.engine.remember("last_job", job.id)
        return job

    def run_for_user(self, command: str, cancel: CancelToken, show: Show = lambda _: None) -> str:
        """Run the user's own command, outside the sandbox and the rules. The model sees it at its next step."""
        from treadle.tools.commands.running import LONGEST_TIMEOUT, UNATTENDED, watch

        output = Output(self.scope)
        with self.scope.feature(Sandbox).spawn(command, access=Access(unsandboxed=True), env=UNATTENDED) as process:
            code = watch(self.scope, process, output, show, cancel, LONGEST_TIMEOUT)
        text = output.take()
        if code != 0:
            text = with_footer(text, "Stopped" if code is None else describe_exit(code))
        self._user_commands.append(f"The user ran this command themselves:\n$ {command}\n{text}")
        return text

    def before_turn(self, turn: Turn) -> None:
        self.before_step(turn)

    def before_step(self, turn: Turn) -> None:
        while self._user_commands:
            turn.note(self._user_commands.popleft())
        for job in self.list():
            if job.code is not None and not job.reported:
                job.reported = True
                turn.note(f"Job {job.id} has ended: {job.status}. The job tool can read its output.")

    def close(self) -> None:
        # Together, so that many jobs which ignore the polite signal cost one wait.
        killers = [threading.Thread(target=job.kill, daemon=True) for job in self.list() if job.running]
        for killer in killers:
            killer.start()
        for killer in killers:
            killer.join()


def describe_exit(code: int) -> str:
    return f"Exit code {code}" if code >= 0 else f"Ended by signal {-code}"


def with_footer(output: str, remark: str) -> str:
    """Treadle's own words go on a line of their own, in brackets."""
    return f"{output}[{remark}]" if output.endswith("\n") or not output else f"{output}\n[{remark}]"
