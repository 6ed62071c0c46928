from treadle.tools.function import tool


@tool
def read() -> str:
    """UNBUILT."""
    raise NotImplementedError
