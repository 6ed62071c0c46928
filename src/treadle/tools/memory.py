from treadle.tools.function import tool


@tool
def memory() -> str:
    """UNBUILT."""
    raise NotImplementedError
