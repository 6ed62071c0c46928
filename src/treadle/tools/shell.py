from treadle.tools.function import tool


@tool
def shell() -> str:
    """UNBUILT."""
    raise NotImplementedError
