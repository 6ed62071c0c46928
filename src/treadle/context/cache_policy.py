"""What a thread does about its provider's prompt cache, decided by price. It has no I/O, and is told the time.

The chances here were fitted to the odd-numbered traces of `benchmarks/bill.py`.
"""

from typing import Literal

from treadle.kernel.provider import Model
from treadle.models.catalogue import Rate

Pause = Literal["work", "prompt", "idle"]
"""What the next step waits for: a call, the answer to a prompt, or a new turn."""
RETURN_CHANCE: dict[Pause, float] = {"work": 1, "prompt": 0.33, "idle": 0.25}
"""That a pause ends while its first refresh lasts. For the nth refresh, the chance is an nth of this."""
REFRESH_AT = 0.95
"""The share of its lifetime after which the cache is refreshed."""
MIN_CACHED_TOKENS = 1_024
REFRESH_OUTPUT = 16
LONG_CACHE_MARGIN = 2
"""The long lifetime is chosen once it would have saved the price of this many whole prompts."""

WORKING_WINDOW = 300_000
COLD_SHARE = 0.4 / 0.65
"""The share of the limit at which a prompt is compacted if it is not cached anyway, or its summary is paid for."""
MIN_COLD_SUMMARY_TOKENS = 120_000


def working_window(model: Model, chosen: int | None = None) -> int:
    """The part of the window that is worth filling, since every step pays for all of the history again."""
    return min(model.window, chosen or min(WORKING_WINDOW, model.price_step or WORKING_WINDOW))


class CachePolicy:
    """One thread's cache on one model whose cache's lifetime is known."""

    def __init__(self, model: Model, rate: Rate, max_warm_seconds: float, used_at: float = 0) -> None:
        assert model.cache_seconds
        self._usual, self._long = model.cache_seconds, model.long_cache_seconds or 0
        self.long = False
        """Whether requests ask for the long lifetime."""
        self.rate, self.max_warm_seconds = rate, max_warm_seconds
        self._stepped_at = self._used_at = used_at
        self._refreshes, self._size, self._summarised = 0, 0, False
        self._long_saving = 0.0
        """What the long lifetime would have saved over the thread so far."""

    @property
    def lifetime(self) -> float:
        return self._long if self.long else self._usual

    def is_warm(self, now: float) -> bool:
        return now <= self._used_at + self.lifetime

    def compacts(self, now: float, size: int, limit: float, reusable: int) -> bool:
        """Whether to compact a prompt of `size`, of which the last request shared the first `reusable` tokens."""
        cold = not self.is_warm(now) or reusable < self._size / 2
        return size >= (limit * COLD_SHARE if cold or self._summarised else limit)

    def stepped(self, now: float, size: int, reusable: int) -> None:
        """Note a step's request, and choose its lifetime."""
        if self._long and self._size:
            self._compare_lifetimes(now - self._stepped_at, size, reusable)
        if not (reusable and self.is_warm(now)):  # only then is all of it written, and so sure to get the new lifetime
            self.long = bool(self.max_warm_seconds) and self._long_saving > LONG_CACHE_MARGIN * size * self.rate.input
        self._stepped_at = self._used_at = now
        self._refreshes, self._size, self._summarised = 0, size, False

    @property
    def refresh_at(self) -> float:
        return self._used_at + self.lifetime * REFRESH_AT

    def wants_refresh(self, now: float, pause: Pause) -> bool:
        """Whether a refresh now is within the bound, and is expected to save more than it costs."""
        in_bound = self.is_warm(now) and now - self._stepped_at <= self.max_warm_seconds
        rate = self.rate.with_cache(long=self.long)
        saving = RETURN_CHANCE[pause] / (self._refreshes + 1) * self._size * (rate.writing - rate.reading)
        cost = self._size * rate.reading + REFRESH_OUTPUT * rate.output
        return in_bound and not self._summarised and self._size >= MIN_CACHED_TOKENS and saving > cost

    def summarises_ahead(self, limit: float, pause: Pause) -> bool:
        """Whether to write now, while reading is cheap, the summary that a cold cache would call for."""
        return pause != "work" and self._size >= max(limit * COLD_SHARE, MIN_COLD_SUMMARY_TOKENS)

    def refreshed(self, now: float, *, summarised: bool) -> None:
        self._used_at, self._refreshes, self._summarised = now, self._refreshes + 1, summarised

    def _compare_lifetimes(self, pause: float, size: int, reusable: int) -> None:
        rate = self.rate
        self._long_saving -= max(0, size - reusable) * (rate.with_cache(long=True).writing - rate.writing)
        if self._usual < pause < self._long:  # the usual one is refreshed, or else written again
            self._long_saving += reusable * min(pause // self._usual * rate.reading * 2, rate.writing)
