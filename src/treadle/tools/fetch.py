from treadle.tools.function import tool


@tool
def fetch() -> str:
    """UNBUILT."""
    raise NotImplementedError
