from treadle.scope import Feature


class Redaction(Feature):
    """UNBUILT."""
