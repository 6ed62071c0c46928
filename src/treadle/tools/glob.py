from treadle.tools.function import tool


@tool
def glob() -> str:
    """UNBUILT."""
    raise NotImplementedError
