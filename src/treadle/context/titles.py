from treadle.scope import Feature


class Titles(Feature):
    """UNBUILT."""
