from typing import Annotated

from treadle.kernel.tool import Call
from treadle.runtime.function import tool


@tool(kind="search", read_only=True, safe=True)
def grep(call: Call, pattern: str, path: Annotated[str, "File, folder or glob"] = "") -> str:
    """Find lines that match a regex; (?i) ignores case. Skips git-ignored files."""
    from treadle.tools.files.search import Search

    return Search(call).lines(pattern, path or ".")
