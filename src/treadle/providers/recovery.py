from treadle.scope import Feature


class Recovery(Feature):
    """UNBUILT."""
