"""What a request costs."""

import time
from collections.abc import Callable, Generator, Sequence
from contextlib import closing

from msgspec import Struct
from msgspec.structs import replace

from treadle.base.config.settings import ModelSettings
from treadle.kernel.cancel import CancelToken
from treadle.kernel.messages import Usage
from treadle.kernel.provider import Chunk, Provider, ReplyEnd, Request

DAY = 86_400


class Rate(Struct, frozen=True, omit_defaults=True):
    """USD for a million tokens, and when that holds."""

    input: float
    output: float
    cached: float | None = None
    cache_write: float | None = None
    above: int = 0
    """For prompts of more tokens than this."""
    service_tier: str | None = None
    since: float = 0
    daily: tuple[int, int] = (0, DAY)
    """From and until these seconds after midnight, UTC."""

    def cost(self, usage: Usage) -> float:
        fresh = max(0, usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens)
        read = usage.cached_tokens * (self.input if self.cached is None else self.cached)
        written = usage.cache_write_tokens * (self.input if self.cache_write is None else self.cache_write)
        return (fresh * self.input + read + written + usage.output_tokens * self.output) / 1e6


FREE = Rate(0, 0)


def rate_for(rates: Sequence[Rate], input_tokens: int = 0, service_tier: str | None = None) -> Rate | None:
    """The last one that holds now."""
    now = time.time()
    for rate in reversed(rates):
        start, end = rate.daily
        in_time = now >= rate.since and (now - start) % DAY < ((end - start) % DAY or DAY)
        if in_time and rate.above < max(1, input_tokens) and rate.service_tier in (None, service_tier):
            return rate
    return None


def overridden(rates: Sequence[Rate], own: ModelSettings) -> list[Rate]:
    """With the user's prices in their places. With nothing else known, those must include input and output."""
    prices = {"input": own.input_price, "output": own.output_price}
    if not rates and None not in prices.values():
        rates = [FREE]
    prices |= {"cached": own.cached_price, "cache_write": own.cache_write_price}
    return [replace(rate, **{name: usd for name, usd in prices.items() if usd is not None}) for rate in rates]


class Priced:
    """Adds the cost to a provider's usage, unless it reports its own, or counts nothing."""

    def __init__(self, provider: Provider, rates: Callable[[], Sequence[Rate]], prepare: Callable[[], None]) -> None:
        self._provider, self._rates, self._prepare = provider, rates, prepare

    def stream(self, request: Request, cancel: CancelToken) -> Generator[Chunk, None, None]:
        with closing(self._provider.stream(request, cancel)) as chunks:
            for chunk in chunks:
                self._prepare()
                if isinstance(chunk, ReplyEnd) and (usage := chunk.usage).cost is None and usage.total_tokens:
                    rate = rate_for(self._rates(), usage.input_tokens, request.service_tier)
                    chunk = replace(chunk, usage=replace(usage, cost=rate and rate.cost(usage)))
                yield chunk
