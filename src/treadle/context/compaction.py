from treadle.scope import Feature


class Compaction(Feature):
    """UNBUILT."""
