from treadle.scope import Feature


class Permissions(Feature):
    """UNBUILT."""
