from treadle.scope import Feature


class Redaction(Feature):
    """UNBUILT beyond its interface."""

    def redact(self, text: str) -> str:
        """`text` with a placeholder for each known secret value."""
        return text
