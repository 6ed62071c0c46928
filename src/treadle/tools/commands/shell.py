"""The `shell` tool. Its work is in `commands.py`, which loads while the first request is in flight."""

from typing import Annotated, Any

from msgspec import Meta

from treadle.kernel.messages import ToolResult
from treadle.kernel.tool import Call
from treadle.runtime.function import tool
from treadle.runtime.thread import ThreadContext

# Models fill in an optional argument that they do not need with `false` as often as with "".
Escalation = Annotated[
    Any,
    "Only if the sandbox would block it: `write PATH`, `read PATH`, `host NAME`, `dotenv` or `unsandboxed` "
    "(join with ;), then `# reason`",
    Meta(extra_json_schema={"type": "string"}),
]


@tool(kind="execute")
def shell(
    scope: ThreadContext,
    call: Call,
    command: str,
    timeout: Annotated[float | None, "Seconds; default 300"] = None,
    background: Annotated[bool, "Return a job at once, for servers and long work"] = False,
    tty: Annotated[bool, "Run in a terminal, as a job that takes input"] = False,
    workdir: str = "",
    escalate: Escalation = "",
) -> ToolResult:
    """Run a bash command in the sandbox. Each call is a new shell: cd and variables do not last."""
    from treadle.tools.commands.running import run_command

    return run_command(scope, call, command, timeout, background=background, tty=tty, workdir=workdir)
