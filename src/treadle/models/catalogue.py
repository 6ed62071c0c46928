"""What is known of a model: its traits by its family's name, its window, and what a request to it costs."""

import dataclasses
import math
import os
import re
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from treadle.base.config.folders import write_private
from treadle.base.config.settings import ModelSettings
from treadle.kernel.messages import Usage
from treadle.models.endpoint import Dialect

DAY = 86_400
# The first match decides. An output limit is at most the model's own.
FAMILIES = {
    r"claude-3[-.]5": ModelSettings(max_output=8192, reasoning=False),
    r"claude-3(?![-.]7)": ModelSettings(max_output=4096, reasoning=False),
    r"claude-opus-4(?![-.][5-9]\b)": ModelSettings(max_output=32_000, reasoning=True),
    r"claude-(3|\w+-4(?![-.][6-9]\b))": ModelSettings(max_output=64_000, reasoning=True),
    r"claude-": ModelSettings(max_output=128_000, reasoning=True),
    r"gpt-oss": ModelSettings(images=False, reasoning=True),
    r"gpt-4\.1": ModelSettings(max_output=32_000, reasoning=False, patches=True),
    r"gpt-4|chatgpt-|gpt-5[.\d]*-chat": ModelSettings(reasoning=False),
    r"gpt-3": ModelSettings(max_output=4096, images=False, reasoning=False),
    r"gpt-": ModelSettings(max_output=128_000, reasoning=True, patches=True),
    r"codex-": ModelSettings(max_output=64_000, reasoning=True, patches=True),
    r"o[13]-mini": ModelSettings(max_output=64_000, images=False, reasoning=True),
    r"o[134]": ModelSettings(max_output=64_000, reasoning=True),
    r"gemini-(1|2\.0)|gemma-[23]": ModelSettings(max_output=8192, reasoning=False),
    r"gemini-": ModelSettings(max_output=64_000, reasoning=True),
    r"deepseek-(chat|r|v3)|codestral|llama-3\.3": ModelSettings(images=False),
}
VERSION = 2
_PRICES = ("input_mtok", "output_mtok", "cache_read_mtok", "cache_write_mtok", "web_searches_kcount")
_NOT_FOR_CHAT = "embed|tts|transcribe|realtime|-live|audio|orpheus|image|ocr|-guard|:batch"
_SERVICE_TIERS = ("flex", "priority", "fast", "ultrafast")


class Rate(Struct, frozen=True, omit_defaults=True):
    """A price in USD for a million tokens, and when that holds."""

    input: float
    output: float
    cached: float | None = None
    cache_write: float | None = None
    above: int = 0
    """The number of tokens that a prompt must exceed."""
    service_tier: str | None = None
    since: float = 0
    daily: tuple[int, int] = (0, DAY)
    """The hours in which it holds, as seconds after midnight, UTC."""
    search: float | None = None
    """The fee for a thousand web searches."""

    @property
    def reading(self) -> float:
        return self.input if self.cached is None else self.cached

    @property
    def writing(self) -> float:
        return self.input if self.cache_write is None else self.cache_write

    def with_cache(self, *, long: bool) -> "Rate":
        return replace(self, cache_write=2 * self.input) if long else self

    def cost(self, usage: Usage, searches: int = 0) -> float:
        fresh = max(0, usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens)
        read, written = usage.cached_tokens * self.reading, usage.cache_write_tokens * self.writing
        fees = searches * (self.search or 0) / 1e3 if self.output else 0  # a plan includes them
        return (fresh * self.input + read + written + usage.output_tokens * self.output) / 1e6 + fees


FREE = Rate(0, 0)


def rate_for(rates: Sequence[Rate], input_tokens: int = 0, service_tier: str | None = None) -> Rate | None:
    """The last rate that holds now."""
    now = time.time()
    for rate in reversed(rates):
        start, end = rate.daily
        in_time = now >= rate.since and (now - start) % DAY < ((end - start) % DAY or DAY)
        if in_time and rate.above < max(1, input_tokens) and rate.service_tier in (None, service_tier):
            return rate
    return None


def overridden(rates: Sequence[Rate], own: ModelSettings) -> list[Rate]:
    """The rates with the user's prices in place. With nothing else known, those must include input and output."""
    prices = {"input": own.input_price, "output": own.output_price}
    if not rates and None not in prices.values():
        rates = [FREE]
    prices |= {"cached": own.cached_price, "cache_write": own.cache_write_price}
    return [replace(rate, **{name: usd for name, usd in prices.items() if usd is not None}) for rate in rates]


def family_of(model: str) -> ModelSettings:
    name = re.sub(r"^([a-z-]+\.)*(anthropic|openai)\.", "", model.lower().rpartition("/")[2])  # Bedrock's prefixes
    return next((facts for start, facts in FAMILIES.items() if re.match(start, name)), ModelSettings())


def most_image_tokens(model: str) -> int:
    """The most that an image of 2,000 pixels a side is billed: 2.46 tokens for each square of 32, or 8 dear tiles."""
    return 2833 + 8 * 5667 if "gpt-4o-mini" in model else 10_000


def cache_lifetimes(protocol: str, model: str, dialect: Dialect) -> tuple[float | None, float | None]:
    """The seconds for which a vendor promises to cache a prompt: usually, and if asked for more."""
    if "claude" in model and (protocol == "anthropic" or dialect.cache_marks):
        return 300, 3600 if protocol == "anthropic" else None
    paid = protocol == "responses" and not dialect.plan
    return 1800 if paid and re.match(r"gpt-(5\.[6-9]|[6-9])", model) else None, None


def combined(*layers: ModelSettings) -> ModelSettings:
    """The settings of all the layers, of which later ones win."""
    return ModelSettings(**{k: value for layer in layers for k, value in asdict(layer).items() if value is not None})


class Listing(Struct, frozen=True):
    """What a provider itself lists for a model."""

    window: int | None = None
    rates: tuple[Rate, ...] = ()
    names: tuple[str, ...] = ()


class CatalogueEntry(msgspec.Struct, frozen=True):
    source: str
    """The model and the edition of the catalogue, so that an upgrade is noticed."""
    window: int | None = None
    rates: tuple[Rate, ...] = ()
    expires: float | None = None


def look_up(
    provider: str, model: str, ask: Callable[[str], Listing | None] | None, cache: Path, *, keep: bool
) -> CatalogueEntry:
    """One model's entry. It is kept on disk, since importing genai-prices takes longer than a launch.

    What `ask` gets from the provider comes before the catalogue, and is kept for a day.
    """
    file = cache / "models" / f"{provider}-{zlib.crc32(model.encode()):08x}.json"
    package = find_spec("genai_prices")
    source = f"{VERSION} {model} {package and package.origin and os.stat(package.origin).st_mtime_ns}"
    with suppress(OSError, msgspec.DecodeError, UnicodeDecodeError):
        cached = msgspec.json.decode(file.read_bytes(), type=CatalogueEntry)
        if cached.source == source and time.time() < (cached.expires or math.inf):
            return cached
    listed = (ask and ask(model)) or Listing()
    info = _find(provider, model, listed.names)
    window = listed.window or (info and info.context_window)
    rates = listed.rates or tuple(_rates(info) if info else ())
    entry = CatalogueEntry(source, window, rates, time.time() + DAY if ask else None)
    if keep:
        with suppress(OSError):
            write_private(file, msgspec.json.encode(entry))
    return entry


def current_models(provider: str) -> list[str]:
    """The models that are not deprecated and have a window and a price for text, as chat models do."""
    models = [info for info in _providers()[provider].models if not re.search(_NOT_FOR_CHAT, info.id)]
    if provider == "google":  # its list also has other vendors' models, which only Vertex AI serves
        models = [info for info in models if info.id.startswith(("gemini", "gemma"))]
    return [info.id for info in models if not info.deprecated and info.context_window and any(_rates(info))]


def _find(provider: str, model: str, names: Sequence[str]) -> Any:
    """The catalogue's entry for a model, which its provider also knows by `names`."""
    everyone, own = list(_providers().values()), _providers()[provider]
    if provider == "mistral" and model.endswith("-latest"):  # under that name it has a model of years ago
        versions = [info for info in own.models if info.context_window and not info.deprecated]
        stem = model.removesuffix("latest")
        newest = [info for info in versions if info.id.startswith(stem) and not re.search(_NOT_FOR_CHAT, info.id)][-1:]
        named = [own.find_model(name) for name in names if not name.endswith("-latest")]
        return next((info for info in (*named, *newest) if info in versions), None) or own.find_model(model)
    found = [own.find_model(model, all_providers=everyone)]
    if provider == "openrouter" and not model.endswith(":free"):  # it charges what the model's maker does
        maker, _, name = model.partition(":")[0].partition("/")
        theirs = _providers().get(maker.replace("mistralai", "mistral"))
        found += [own.find_model(f"{maker}/{name}"), theirs and theirs.find_model(name)]
    return max(filter(None, found), key=lambda info: bool(info.context_window), default=None)


def _providers() -> dict[str, Any]:
    from genai_prices.data import providers  # noqa: PLC0415

    return {provider.id: provider for provider in providers}


def _rates(info: Any) -> Iterator[Rate]:
    """A model's rates, general before particular, as `rate_for` expects."""
    now = datetime.now(UTC)
    for period in info.prices if isinstance(info.prices, list) else [info]:
        when: dict[str, Any] = {}
        limit: Any = getattr(period, "constraint", None)
        if hasattr(limit, "start_date"):
            when["since"] = datetime.combine(limit.start_date, datetime.min.time(), UTC).timestamp()
        elif hasattr(limit, "start_time"):
            when["daily"] = tuple(at.hour * 3600 + at.minute * 60 for at in (limit.start_time, limit.end_time))
        during = dataclasses.replace(info, prices=period.prices)
        yield from _by_size(period.prices, when)
        for tier in _SERVICE_TIERS:
            if (prices := during.get_prices(now, {"service_tier": tier, "speed": tier})) != period.prices:
                yield from _by_size(prices, when | {"service_tier": tier})


def _by_size(prices: Any, when: dict[str, Any]) -> Iterator[Rate]:
    columns = [vars(prices).get(name) for name in _PRICES]
    for above in sorted({0, *(tier.start for price in columns for tier in getattr(price, "tiers", ()))}):
        given, made, cached, written, search = (_usd(price, above) for price in columns)
        if given is not None and made is not None:
            yield Rate(given, made, cached, written, above, search=search, **when)


def _usd(price: Any, above: int) -> float | None:
    if hasattr(price, "tiers"):
        price = [price.base, *(tier.price for tier in price.tiers if tier.start <= above)][-1]
    return None if price is None else float(price)
