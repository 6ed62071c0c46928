"""The `job` tool."""

from typing import Annotated, Literal

from treadle.kernel.errors import ToolError
from treadle.kernel.messages import ToolResult
from treadle.kernel.tool import Call
from treadle.runtime.confinement import Sandbox
from treadle.runtime.function import tool
from treadle.tools.commands.jobs import Jobs, with_footer
from treadle.tools.commands.running import seconds_of

DEFAULT_WAIT = 1800
ANSWER_WAIT = 2
SETTLED = 0.3


@tool(kind="execute", deferred=True)
def job(
    call: Call,
    jobs: Jobs,
    sandbox: Sandbox,
    id: Annotated[int | None, "Leave out to list the jobs"] = None,
    action: Literal["wait", "read", "write", "kill"] = "wait",
    text: Annotated[str, "For write. End a line with \\n; \\u0003 is Ctrl-C in a tty, \\u0004 ends the input"] = "",
    until: Annotated[str, "Stop waiting once the output has this text"] = "",
    timeout: Annotated[float | None, "Seconds to wait; default 1800"] = None,
) -> ToolResult:
    """Wait for, read, write to or kill a background or tty job of the shell. Each returns its new output.

    `wait` blocks until the job ends, so never poll or sleep.
    """
    if id is None:
        if action in ("write", "kill"):
            raise ToolError(f"Give the id of the job to {action}.")
        return call.result("\n".join(f"{it.id} ({it.status}): {it.command[:200]}" for it in jobs.list()) or "No jobs.")
    chosen = jobs.get(id)
    if action == "wait":
        chosen.wait(call, seconds_of(timeout, DEFAULT_WAIT), until)
    elif action == "write":
        chosen.write(text, call.cancel)
        patient = until or timeout
        chosen.wait(call, seconds_of(timeout, 30 if until else ANSWER_WAIT), until, None if patient else SETTLED)
    elif action == "kill":
        chosen.kill()
    if action == "kill" or not chosen.code:
        return call.result(chosen.report())
    blocked = sandbox.explain(chosen.process, report := chosen.report())
    return call.result(with_footer(report, blocked.cause) if blocked else report, "error")
