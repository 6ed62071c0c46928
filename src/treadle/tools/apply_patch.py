from treadle.kernel.messages import Diff, ToolResult
from treadle.kernel.tool import Arguments, Call
from treadle.runtime.function import tool


def _paths(arguments: Arguments) -> list[str]:
    from treadle.tools.files.patch import named_paths

    return named_paths(patch) if isinstance(patch := arguments.get("patch"), str) else []


def _propose(call: Call) -> list[Diff]:
    from treadle.tools.files.changes import propose

    return propose(call, lambda changes: changes.patch(call.arguments["patch"]))


def _preview(call: Call) -> None:
    from treadle.tools.files.patch import check_beginning

    if isinstance(patch := call.arguments.get("patch"), str):
        check_beginning(patch)


@tool(kind="edit", paths=_paths, propose=_propose, preview=_preview)
def apply_patch(call: Call, patch: str) -> ToolResult:
    """Change files. The patch applies wholly or not at all:
    *** Begin Patch
    *** Add File: path
    +line
    *** Update File: path
    *** Move to: new path (optional)
    @@ def enclosing (optional)
     context
    -old
    +new
    *** Delete File: path
    *** End Patch
    """
    from treadle.tools.files.changes import apply_changes

    return apply_changes(call, lambda changes: changes.patch(patch))
