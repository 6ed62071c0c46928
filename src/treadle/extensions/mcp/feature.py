from treadle.scope import Feature


class Mcp(Feature):
    """UNBUILT."""
