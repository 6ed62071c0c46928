from treadle.scope import Feature


class Skills(Feature):
    """UNBUILT."""
