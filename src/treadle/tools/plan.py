from treadle.tools.function import tool


@tool
def plan() -> str:
    """UNBUILT."""
    raise NotImplementedError
