from treadle.tools.function import tool


@tool
def edit() -> str:
    """UNBUILT."""
    raise NotImplementedError
