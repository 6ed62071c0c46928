from treadle.tools.function import tool


@tool
def skill() -> str:
    """UNBUILT."""
    raise NotImplementedError
