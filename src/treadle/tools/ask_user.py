from treadle.tools.function import tool


@tool
def ask_user() -> str:
    """UNBUILT."""
    raise NotImplementedError


@tool
def confirm() -> str:
    """UNBUILT."""
    raise NotImplementedError
