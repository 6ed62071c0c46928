from typing import Annotated

from treadle.kernel.messages import Diff, ToolResult
from treadle.kernel.tool import Call
from treadle.runtime.function import tool


def _propose(call: Call) -> list[Diff]:
    from treadle.tools.files.changes import propose

    given = [call.arguments[name] for name in ("path", "old_text", "new_text", "replace_all")]
    return propose(call, lambda changes: changes.edit(*given))


def _preview(call: Call) -> None:
    """Once the new text has begun, the old is whole. Only a miss is certain then, since `replace_all` may follow."""
    from treadle.tools.files.changes import precheck
    from treadle.tools.files.replacing import require_match

    path, old = call.arguments.get("path"), call.arguments.get("old_text")
    if list(call.arguments)[-1] == "new_text" and isinstance(path, str) and isinstance(old, str) and old:
        precheck(call, path, lambda changes: changes.replace(path, lambda text: require_match(text, old)))


@tool(kind="edit", propose=_propose, preview=_preview)
def edit(
    call: Call,
    path: str,
    old_text: Annotated[str, "Copied from the file, without line numbers; must match once"],
    new_text: str,
    replace_all: bool = False,
) -> ToolResult:
    """Replace old_text with new_text in a file."""
    from treadle.tools.files.changes import apply_changes

    return apply_changes(call, lambda changes: changes.edit(path, old_text, new_text, replace_all))
