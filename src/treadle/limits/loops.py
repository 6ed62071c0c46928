from treadle.scope import Feature


class LoopGuard(Feature):
    """UNBUILT."""
