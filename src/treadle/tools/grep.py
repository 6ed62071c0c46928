from treadle.tools.function import tool


@tool
def grep() -> str:
    """UNBUILT."""
    raise NotImplementedError
