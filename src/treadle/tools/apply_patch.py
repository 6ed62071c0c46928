from treadle.tools.function import tool


@tool
def apply_patch() -> str:
    """UNBUILT."""
    raise NotImplementedError
