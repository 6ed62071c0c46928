from treadle.scope import Feature


class Truncation(Feature):
    """UNBUILT."""
