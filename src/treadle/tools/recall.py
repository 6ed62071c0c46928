from treadle.tools.function import tool


@tool
def recall() -> str:
    """UNBUILT."""
    raise NotImplementedError
