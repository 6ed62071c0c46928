from treadle.tools.function import tool


@tool
def job() -> str:
    """UNBUILT."""
    raise NotImplementedError
