from treadle.scope import Feature


class Instructions(Feature):
    """UNBUILT."""
