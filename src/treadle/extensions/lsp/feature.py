from treadle.scope import Feature


class LanguageServers(Feature):
    """UNBUILT."""
