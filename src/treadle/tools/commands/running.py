"""Runs the model's commands, and the user's own."""

import errno
import os
from contextlib import ExitStack, suppress

from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import Cancelled, ToolError
from treadle.kernel.messages import ToolResult
from treadle.kernel.tool import Call
from treadle.runtime.confinement import Sandbox
from treadle.runtime.permissions import Permissions
from treadle.runtime.thread import ThreadContext
from treadle.sandbox.process import Process
from treadle.tools.commands.jobs import MOST_RUNNING, Jobs, describe_exit, with_footer
from treadle.tools.commands.output import Output, Show

DEFAULT_TIMEOUT = 300
LONGEST_TIMEOUT = 86_400
FIRST_LOOK = 0.2
"""Seconds for which a background job is watched, so that one which fails at once says so."""
TTY_LOOK = 2
# Nobody is there to page through output, write a message or type a password.
UNATTENDED = {
    "PAGER": "cat", "GIT_PAGER": "cat", "GIT_EDITOR": "true", "GIT_TERMINAL_PROMPT": "0", "TERM": "dumb",
    "DEBIAN_FRONTEND": "noninteractive", "PYTHONUNBUFFERED": "1",
}  # fmt: skip
IN_A_TERMINAL = {"PAGER": "cat", "GIT_PAGER": "cat", "TERM": "xterm", "PYTHON_BASIC_REPL": "1"}


def run_command(
    scope: ThreadContext, call: Call, command: str, timeout: float | None, *, background: bool, tty: bool, workdir: str
) -> ToolResult:
    jobs = scope.feature(Jobs)
    if (background or tty) and jobs.full:
        raise ToolError(f"{MOST_RUNNING} jobs are running already. Kill one with the job tool first.")
    seconds = seconds_of(timeout, TTY_LOOK if tty else DEFAULT_TIMEOUT)
    output = Output(scope, tty=tty)
    process = _spawn(scope, call, command, workdir, background=background, tty=tty)
    if not (background or tty):
        return _in_foreground(scope, call, command, process, output, seconds)
    job = jobs.adopt(command, process, output, scope.feature(Sandbox).access_for(call))
    try:
        job.wait(call, FIRST_LOOK if background else seconds)
    except Cancelled:
        job.kill()
        raise
    if job.code:
        return _failure(scope, call, process, job.report())
    return call.result(job.report())


def seconds_of(timeout: float | None, default: float) -> float:
    return min(timeout, LONGEST_TIMEOUT) if timeout and timeout > 0 else default


def watch(
    scope: ThreadContext, process: Process, output: Output, show: Show, cancel: CancelToken, seconds: float
) -> int | None:
    """Read until the command ends, and return its exit code. After a timeout or a cancel, stop it and return None."""
    code = None
    with output.shown(show):
        with suppress(Cancelled):
            for data in process.output(cancel, seconds, scope.engine.clock.now):
                output.feed(data)
            code = process.code
        if code is None:
            process.stop()
        if not process.alive:
            for data in process.output():
                output.feed(data)
            output.end()
    return code


def _spawn(scope: ThreadContext, call: Call, command: str, workdir: str, *, background: bool, tty: bool) -> Process:
    if not command.strip() or "\0" in command + workdir:
        raise ToolError("The command is empty, or has a NUL character in it.")
    sandbox = scope.feature(Sandbox)
    try:
        return sandbox.spawn(
            command,
            cwd=os.path.expanduser(workdir),
            access=sandbox.access_for(call),
            call=call,
            env=IN_A_TERMINAL if tty else UNATTENDED,
            tty=tty,
            stdin=background and not tty,
            background=background or tty,
        )
    except OSError as error:
        if error.errno == errno.E2BIG:
            raise ToolError("The command is too long for the system. Write it to a file, and run that.") from None
        raise ToolError(f"Cannot run it in {workdir or scope.cwd}: {error.strerror or error}.") from None


def _in_foreground(
    scope: ThreadContext, call: Call, command: str, process: Process, output: Output, seconds: float
) -> ToolResult:
    jobs = scope.feature(Jobs)
    with ExitStack() as closing:
        closing.enter_context(process)
        code = watch(scope, process, output, call.update, call.cancel, seconds)
        text = output.take()
        if call.cancel.cancelled:
            return call.result(
                with_footer(text, "Cancelled by the user. It may have had part of its effect"), "cancelled"
            )
        if code is None:
            advice = "For long work, raise timeout or use background"
            return call.result(with_footer(text, f"Timed out after {seconds:g} s, and was stopped. {advice}"), "error")
        if code:
            text = with_footer(text, describe_exit(code))
        if process.alive and jobs.full:
            text = with_footer(text, f"What it left running was stopped: {MOST_RUNNING} jobs are running already")
        elif process.alive:
            closing.pop_all()
            job = jobs.adopt(command, process, output, scope.feature(Sandbox).access_for(call), reported=True)
            text = with_footer(
                text, f"What it left running goes on as job {job.id}. Use the job tool to read or kill it"
            )
        if code:
            return _failure(scope, call, process, text)
        # In `a; b` or `a | tail`, the exit code says nothing of `a`.
        refused = process.blocked or "Permission denied" in text or "Read-only file system" in text
        blocked = scope.feature(Sandbox).explain(process, text) if refused else None
        if blocked and blocked.final:
            scope.feature(Permissions).report_blocked(call, blocked)
        return call.result(with_footer(text, blocked.cause) if blocked else text or "[No output]")


def _failure(scope: ThreadContext, call: Call, process: Process, text: str) -> ToolResult:
    if blocked := scope.feature(Sandbox).explain(process, text):
        scope.feature(Permissions).report_blocked(call, blocked)
        text = with_footer(text, blocked.cause)
    return call.result(text, "error")
