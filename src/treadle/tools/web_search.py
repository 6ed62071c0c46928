from treadle.tools.function import tool


@tool
def web_search() -> str:
    """UNBUILT."""
    raise NotImplementedError
