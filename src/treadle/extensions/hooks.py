from treadle.scope import Feature


class Hooks(Feature):
    """UNBUILT."""
