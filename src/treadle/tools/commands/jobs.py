"""The `shell` and `job` tools, and the user's own commands."""

from __future__ import annotations

import errno
import os
import threading
from collections import deque
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Annotated, Any, Literal

from msgspec import Meta

from treadle.base.access import NOTHING, Access
from treadle.base.shell.parser import parse
from treadle.base.tokens import with_footer
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import Cancelled, ToolError
from treadle.kernel.events import TurnFinished
from treadle.kernel.messages import ToolResult
from treadle.kernel.state import Slot
from treadle.kernel.turn import Turn
from treadle.policy.action import needs_of
from treadle.runtime.feature import Feature
from treadle.runtime.function import tool
from treadle.runtime.permissions import Permissions
from treadle.runtime.sandbox import ThreadSandbox
from treadle.runtime.thread import ThreadContext
from treadle.runtime.tool import Call, Effects, Outcome
from treadle.runtime.truncation import Output, Show, Truncation
from treadle.tools import aliases
from treadle.tools.commands.job import Job, JobWatcher, describe_exit

if TYPE_CHECKING:
    from treadle.sandbox.process import Process

MAX_RUNNING_JOBS = 32
MAX_FINISHED_JOBS = 32
DEFAULT_TIMEOUT = 300
MAX_TIMEOUT_SECONDS = 86_400
FIRST_LOOK = 0.2
"""Seconds for which a background job is watched, so that one which fails at once says so."""
TTY_LOOK = 2
DEFAULT_WAIT = 1800
ANSWER_WAIT = 2
SETTLED = 0.3
# Nobody is there to page through output, write a message or type a password.
UNATTENDED = {
    "PAGER": "cat", "GIT_PAGER": "cat", "GIT_EDITOR": "true", "GIT_TERMINAL_PROMPT": "0", "TERM": "dumb",
    "DEBIAN_FRONTEND": "noninteractive", "PYTHONUNBUFFERED": "1",
}  # fmt: skip
IN_A_TERMINAL = {"PAGER": "cat", "GIT_PAGER": "cat", "TERM": "xterm", "PYTHON_BASIC_REPL": "1"}

LAST_JOB = Slot("last_job", int, 0, survives_undo=True)
"""The numbers go on after a resume or an undo, so that an old one never names a new job."""

# Models fill in an optional argument that they do not need with `false` as often as with "".
Escalation = Annotated[
    Any,
    "Only if the sandbox would block it: `write PATH`, `read PATH`, `host NAME`, `dotenv` or `unsandboxed` "
    "(join with ;), then `# reason`",
    Meta(extra_json_schema={"type": "string"}),
]


def _shell_effects(call: Call) -> Effects:
    line, given = call.arguments["command"], call.arguments
    return Effects(title=line, script=parse(line), workdir=given["workdir"], escalation=given["escalate"])


def _job_effects(call: Call) -> Effects:
    jobs, given = call.thread.feature(Jobs).list(), call.arguments
    if given["action"] != "write" or not (job := next((job for job in jobs if job.id == given["id"]), None)):
        return Effects(held=NOTHING)
    # A job that is not understood may be a shell, and what is typed into one is a command line like any other.
    script = None if parse(job.command).understood else parse(given["text"].replace("\r", "\n"))
    return Effects(title=given["text"], script=script, held=job.access)


class Jobs(Feature):
    """A thread's commands, and the jobs that they leave running. Those end with it."""

    def __init__(
        self, thread: ThreadContext, sandbox: ThreadSandbox, permissions: Permissions, truncation: Truncation
    ) -> None:
        super().__init__(thread)
        self._sandbox, self._permissions = sandbox, permissions
        self._new_output = partial(Output, thread, truncation)
        self._jobs: dict[int, Job] = {}
        self._ids = count(thread.get(LAST_JOB) + 1)
        self._foreground: set[CancelToken] = set()
        self._user_commands: deque[str] = deque(maxlen=10)
        self._watcher = JobWatcher(thread, self.list)

    def list(self) -> list[Job]:
        return [*self._jobs.values()]

    def get(self, id: int) -> Job:
        if not (job := self._jobs.get(id)):
            known = ", ".join(map(str, self._jobs)) or "none"
            raise ToolError(f"There is no job {id}. Jobs end when Treadle exits. Present jobs: {known}.")
        return job

    def kill(self, id: int) -> None:
        self.get(id).kill()

    def send_to_background(self) -> None:
        """Let the model go on, and the command that it is waiting for become a job."""
        if not (waits := self._foreground.copy()) or self._full:
            raise ToolError(f"{MAX_RUNNING_JOBS} jobs are running already." if waits else "No command is running.")
        for wait in waits:
            wait.cancel()

    def run_for_user(self, command: str, cancel: CancelToken, show: Show = lambda _: None) -> str:
        """Run the user's own command, outside the sandbox and the rules. The model sees it at its next step."""
        output = self._new_output()
        outside = Access(unsandboxed=True)
        with self.thread.engine.awake(), self._sandbox.open().spawn(command, access=outside, env=UNATTENDED) as process:
            code = self._watch(process, output, show, cancel, MAX_TIMEOUT_SECONDS, cancel)
        text = output.take()
        if code != 0:
            text = with_footer(text, "Stopped" if code is None else describe_exit(code))
        self._user_commands.append(f"The user ran this command themselves:\n$ {command}\n{text}")
        return text

    @tool(
        kind="execute",
        reach="sandbox",
        effects=_shell_effects,
        advanced=("timeout", "background", "tty", "workdir", "escalate"),
        adapt=aliases.for_shell,
        redirect=aliases.shell_as_patch,
    )
    def shell(
        self,
        call: Call,
        command: str,
        timeout: Annotated[float | None, "Seconds; default 300"] = None,
        background: Annotated[bool, "Return a job at once, for servers and long work"] = False,
        tty: Annotated[bool, "Run in a terminal, as a job that takes input"] = False,
        workdir: str = "",
        escalate: Escalation = "",
    ) -> Outcome:
        """Run a bash command in the sandbox. Each call is a new shell: cd and variables do not last."""
        if (background or tty) and self._full:
            raise ToolError(f"{MAX_RUNNING_JOBS} jobs are running already. Kill one with the job tool first.")
        seconds = _seconds(timeout, TTY_LOOK if tty else DEFAULT_TIMEOUT)
        output = self._new_output(tty=tty)
        process = self._spawn(call, command, workdir, background=background, tty=tty)
        if not (background or tty):
            return self._in_foreground(call, command, process, output, seconds)
        job = self._adopt(call, command, process, output)
        try:
            job.wait(call, FIRST_LOOK if background else seconds)
        except Cancelled:
            job.kill()
            raise
        return self._explained(call, process, job.report(call)) if job.code else Outcome(call.result(job.report(call)))

    @tool(kind="execute", reach="sandbox", effects=_job_effects)
    def job(
        self,
        call: Call,
        id: Annotated[int | None, "Leave out to list the jobs"] = None,
        action: Literal["wait", "wake", "read", "write", "kill"] = "wait",
        text: Annotated[str, "For write. End a line with \\n; \\u0003 is Ctrl-C in a tty, \\u0004 ends the input"] = "",
        until: Annotated[str, "Stop waiting once the output has this text"] = "",
        timeout: Annotated[float | None, "Seconds to wait; default 1800"] = None,
    ) -> ToolResult:
        """Wait for, read, write to or kill a background or tty job of the shell. Each returns its new output.

        `wait` blocks until the job ends, so never poll or sleep. `wake` lets you end your turn, and wakes you then.
        """
        if id is None:
            if action in ("write", "kill"):
                raise ToolError(f"Give the id of the job to {action}.")
            listed = (f"{job.id} ({job.status}): {job.command[:200]}" for job in self.list())
            return call.result("\n".join(listed) or "No jobs.")
        chosen = self.get(id)
        if action == "wake" and self._watcher.await_later(chosen):
            return call.result(f"You will be woken when job {id} ends. Go on with other work, or end your turn.")
        if action in ("wait", "wake"):
            chosen.wait(call, _seconds(timeout, DEFAULT_WAIT), until)
        elif action == "write":
            chosen.write(text, call.cancel)
            patient = until or timeout
            chosen.wait(call, _seconds(timeout, 30 if until else ANSWER_WAIT), until, None if patient else SETTLED)
        elif action == "kill":
            chosen.kill()
        if action == "kill" or not chosen.code:
            return call.result(chosen.report(call))
        return self._explained(call, chosen.process, chosen.report(call)).result

    def before_turn(self, turn: Turn) -> None:
        self._watcher.record(anew=True)
        self.before_step(turn)

    def after_turn(self, turn: Turn, result: TurnFinished) -> TurnFinished:
        if result.stop != "end_turn":  # what was cancelled or capped must not start again by itself
            for job in self.list():
                job.awaited = False
        self._watcher.record(anew=True)
        return result

    def before_step(self, turn: Turn) -> None:
        while self._user_commands:
            turn.note(self._user_commands.popleft())
        for job in self.list():
            if news := job.take_news():
                turn.note(news)

    def lasting_workers(self) -> Iterable[threading.Thread]:
        return (job.reader for job in self.list())

    def close(self) -> None:
        # Together, so that many jobs which ignore the polite signal cost one wait.
        killers = [threading.Thread(target=job.kill, daemon=True) for job in self.list() if job.running]
        for killer in killers:
            killer.start()
        for killer in killers:
            killer.join()

    @property
    def _full(self) -> bool:
        return sum(job.running for job in self.list()) >= MAX_RUNNING_JOBS

    def _adopt(self, call: Call, command: str, process: Process, output: Output) -> Job:
        for old in [job for job in self.list() if not job.running][:-MAX_FINISHED_JOBS]:
            del self._jobs[old.id]
        job = Job(next(self._ids), command, process, output, call, self._watcher.job_ended)
        self._jobs[job.id] = job
        self._watcher.record()
        self.thread.set(LAST_JOB, job.id)
        return job

    def _watch(
        self, process: Process, output: Output, show: Show, cancel: CancelToken, seconds: float, wait: CancelToken
    ) -> int | None:
        """Read until the command ends, and return its exit code, or None if a timeout or a cancel stopped it.

        If only `wait`, a child of `cancel`, is cancelled, the command runs on.
        """
        code = None
        with output.shown(show):
            with suppress(Cancelled):
                for data in process.output(wait, seconds):
                    output.feed(data)
                code = process.code
            if code is None and (cancel.cancelled or not wait.cancelled):
                process.stop()
            if not process.alive:
                for data in process.output():
                    output.feed(data)
                output.end()
        return code

    def _spawn(self, call: Call, command: str, workdir: str, *, background: bool, tty: bool) -> Process:
        if not command.strip() or "\0" in command + workdir:
            raise ToolError("The command is empty, or has a NUL character in it.")
        try:
            return self._sandbox.open().spawn(
                command,
                cwd=os.path.expanduser(workdir),
                access=call.access,
                ask_host=partial(self._permissions.admit_host, call),
                on_port=self._watcher.port_opened,
                resources=call.resources,
                env=IN_A_TERMINAL if tty else UNATTENDED,
                tty=tty,
                stdin=background and not tty,
                background=background or tty,
            )
        except OSError as error:
            if error.errno == errno.E2BIG:
                raise ToolError("The command is too long for the system. Write it to a file, and run that.") from None
            raise ToolError(f"Cannot run it in {workdir or self.thread.cwd}: {error.strerror or error}.") from None

    def _in_foreground(self, call: Call, command: str, process: Process, output: Output, seconds: float) -> Outcome:
        with ExitStack() as closing:
            closing.enter_context(process)
            with call.cancel.child() as wait:
                self._foreground.add(wait)
                code = self._watch(process, output, call.update, call.cancel, seconds, wait)
                self._foreground.discard(wait)
            if code is None and wait.cancelled and not call.cancel.cancelled:
                closing.pop_all()
                report = self._adopt(call, command, process, output).report(call)
                return Outcome(call.result(with_footer(report, "The user sent it to the background. Go on")))
            text = output.take(call.details)
            if call.cancel.cancelled:
                remark = "Cancelled by the user. It may have had part of its effect"
                return Outcome(call.result(with_footer(text, remark), "cancelled"))
            if code is None:
                advice = "For long work, raise timeout or use background"
                remark = f"Timed out after {seconds:g} s, and was stopped. {advice}"
                return Outcome(call.result(with_footer(text, remark), "error"))
            if code:
                text = with_footer(text, describe_exit(code))
            if process.alive:
                fate = f"was stopped: {MAX_RUNNING_JOBS} jobs are running already"
                if not self._full:
                    closing.pop_all()
                    job = self._adopt(call, command, process, output)
                    job.reported = True
                    fate = f"goes on as job {job.id}. Use the job tool to read or kill it"
                text = with_footer(text, f"What it left running {fate}")
            return self._explained(call, process, text)

    def _explained(self, call: Call, process: Process, text: str) -> Outcome:
        """The outcome, with what the sandbox withheld. In `a; b` or `a | tail`, the exit code says nothing of `a`."""
        blocked, remarks = self._sandbox.open().explain(process, text)
        offered = blocked if blocked and (process.code or blocked.final) else None
        for each in filter(None, (*remarks, blocked)):
            wishes = "; ".join(need.request for need in needs_of(each.access))
            remedy = f' If it needs that, run it with escalate="{wishes}".' if wishes and each is not offered else ""
            text = with_footer(text, each.cause + remedy)
        return Outcome(call.result(text or "[No output]", "error" if process.code else "success"), offered)


def _seconds(timeout: float | None, default: float) -> float:
    return min(timeout, MAX_TIMEOUT_SECONDS) if timeout and timeout > 0 else default
