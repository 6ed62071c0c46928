"""Hands a task to a sub-agent."""

from typing import Annotated

from treadle.kernel.tool import Call
from treadle.runtime.function import tool
from treadle.runtime.thread import ThreadContext


@tool(kind="think", parallel=True, safe=True)
def agent(
    call: Call,
    scope: ThreadContext,
    task: str,
    profile: Annotated[str | None, "plan is read-only"] = None,
    model: str | None = None,
    resume: Annotated[str | None, "id of an earlier agent"] = None,
    worktree: Annotated[bool, "work in a copy, applied at the end"] = False,
) -> str:
    """Give a large, self-contained task to a sub-agent and get its report. It sees only `task`. \
Calls in one reply run at once."""
    from treadle.integrations.subagents import Assignment, delegate

    return delegate(call, scope, Assignment(task, profile, model, resume, worktree))
