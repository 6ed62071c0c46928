from treadle.scope import Feature


class Budget(Feature):
    """UNBUILT."""
