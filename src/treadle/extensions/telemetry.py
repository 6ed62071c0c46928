from treadle.scope import Feature


class Telemetry(Feature):
    """UNBUILT."""
