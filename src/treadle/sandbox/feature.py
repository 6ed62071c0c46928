from treadle.scope import Feature


class Sandbox(Feature):
    """UNBUILT."""
