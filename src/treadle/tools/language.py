from treadle.tools.function import tool


@tool
def diagnostics() -> str:
    """UNBUILT."""
    raise NotImplementedError


@tool
def definition() -> str:
    """UNBUILT."""
    raise NotImplementedError


@tool
def references() -> str:
    """UNBUILT."""
    raise NotImplementedError


@tool
def rename() -> str:
    """UNBUILT."""
    raise NotImplementedError
