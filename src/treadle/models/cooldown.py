"""A back-off that several threads share, so that one rate limit does not meet them all in turn."""

import time


class Cooldown:
    """When each model may next be asked. Agents share one through `cooldown=`. Any worker may use it."""

    def __init__(self) -> None:
        self._until: dict[str, float] = {}

    def hold(self, model: str, seconds: float) -> None:
        self._until[model] = max(self._until.get(model, 0), time.monotonic() + seconds)

    def left(self, model: str) -> float:
        return max(0, self._until.get(model, 0) - time.monotonic())
