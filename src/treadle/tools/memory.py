"""Lets the model keep notes from one thread to the next."""

from typing import Annotated, Literal

from treadle.context.memory import Memory
from treadle.kernel.errors import ConfigError, ToolError
from treadle.runtime.function import tool


@tool(kind="think", deferred=True)
def memory(
    action: Literal["add", "remove", "list"],
    notes: Memory,
    text: Annotated[str, "The note to add, or words from the one to remove"] = "",
) -> str:
    """Remember a lasting fact or preference for later threads in this project, or forget one."""
    if action == "list":
        return notes.text or "Memory is empty."
    if notes.scope.read_only:
        raise ToolError("This thread is read-only, so memory cannot change.")
    try:
        (notes.add if action == "add" else notes.remove)(text)
    except ConfigError as error:
        raise ToolError(str(error)) from None
    return f"{'Added to' if action == 'add' else 'Removed from'} {notes.path}"
