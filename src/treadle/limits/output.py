from treadle.scope import Feature


class StructuredOutput(Feature):
    """UNBUILT."""
