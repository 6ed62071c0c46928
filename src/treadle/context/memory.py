from treadle.scope import Feature


class Memory(Feature):
    """UNBUILT."""
