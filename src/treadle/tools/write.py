from treadle.kernel.messages import Diff, ToolResult
from treadle.kernel.tool import Call
from treadle.runtime.function import tool


def _propose(call: Call) -> list[Diff]:
    from treadle.tools.files.changes import propose

    return propose(call, lambda changes: changes.write(call.arguments["path"], call.arguments["content"]))


def _preview(call: Call) -> None:
    """Once the content has begun, the path is whole. A stale file is then refused before all of it is paid for."""
    from treadle.tools.files.changes import precheck

    if list(call.arguments) == ["path", "content"] and isinstance(path := call.arguments["path"], str):
        precheck(call, path, lambda changes: changes.write(path, ""))


@tool(kind="edit", propose=_propose, preview=_preview)
def write(call: Call, path: str, content: str) -> ToolResult:
    """Create a file and its folders, or replace all of a file."""
    from treadle.tools.files.changes import apply_changes

    return apply_changes(call, lambda changes: changes.write(path, content))
