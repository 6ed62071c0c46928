from typing import Annotated

from treadle.kernel.tool import Call
from treadle.runtime.function import tool


@tool(kind="search", read_only=True, safe=True)
def glob(call: Call, pattern: str, path: Annotated[str, "Folder"] = "") -> str:
    """Find files by name, such as *.py or src/**/*.{js,ts}. Skips git-ignored files."""
    from treadle.tools.files.search import Search

    return Search(call).names(pattern, path or ".")
