from treadle.tools.function import tool


@tool
def agent() -> str:
    """UNBUILT."""
    raise NotImplementedError
