from treadle.scope import Feature


class Until(Feature):
    """UNBUILT."""
