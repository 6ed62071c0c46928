from treadle.tools.function import tool


@tool
def write() -> str:
    """UNBUILT."""
    raise NotImplementedError
