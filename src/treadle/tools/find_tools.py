from typing import Any

from treadle.tools.function import tool


@tool
def find_tools() -> str:
    """UNBUILT."""
    raise NotImplementedError


@tool
def call_tool(name: str, arguments: dict[str, Any] | None = None) -> str:
    """UNBUILT."""
    raise NotImplementedError
