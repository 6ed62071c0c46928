from treadle.scope import Feature


class Checkpoints(Feature):
    """UNBUILT."""
