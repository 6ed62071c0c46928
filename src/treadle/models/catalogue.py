"""Windows and prices from genai-prices. Importing it takes longer than a launch, so each answer is kept on disk."""

import os
import re
import threading
import zlib
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec

from treadle.base.config.folders import write_private
from treadle.models.prices import Rate

VERSION = 1
_PRICES = ("input_mtok", "output_mtok", "cache_read_mtok", "cache_write_mtok")
_NOT_FOR_CHAT = "embed|tts|transcribe|realtime|-live|audio|orpheus|image|ocr|-guard|:batch"
_SERVICE_TIERS = ("flex", "priority", "fast", "ultrafast")


class Entry(msgspec.Struct, frozen=True):
    source: str
    """Names the model and the edition of the catalogue, so that an upgrade is noticed."""
    window: int | None = None
    rates: tuple[Rate, ...] = ()


class Listing:
    """One model's entry. `entry` is there at once if it was cached, and otherwise once `wait` has returned."""

    def __init__(self, cache: Path, provider: str, model: str) -> None:
        self._provider, self._model = provider, model
        self._file = cache / "models" / f"{provider}-{zlib.crc32(model.encode()):08x}.json"
        package = find_spec("genai_prices")
        self._source = f"{VERSION} {model} {package and package.origin and os.stat(package.origin).st_mtime_ns}"
        self._lock = threading.Lock()
        self._started = False
        self.entry: Entry | None = None
        with suppress(OSError, msgspec.DecodeError, UnicodeDecodeError):
            cached = msgspec.json.decode(self._file.read_bytes(), type=Entry)
            self.entry = cached if cached.source == self._source else None

    def start(self) -> None:
        """Look it up in the background, while the model is thinking."""
        if not (self.entry or self._started):
            self._started = True
            threading.Thread(target=self.wait, name="catalogue", daemon=True).start()

    def wait(self, *, keep: bool = True) -> Entry:
        with self._lock:
            if not self.entry:
                info = _provider(self._provider).find_model(self._model)
                entry = Entry(self._source, info.context_window, tuple(_rates(info))) if info else Entry(self._source)
                with suppress(OSError):
                    if keep:
                        write_private(self._file, msgspec.json.encode(entry))
                self.entry = entry
            return self.entry


def current_models(provider: str) -> list[str]:
    """Those that are not deprecated and have a window and a price for text, as chat models do."""
    models = [info for info in _provider(provider).models if not re.search(_NOT_FOR_CHAT, info.id)]
    if provider == "google":  # its list also has other vendors' models, which only Vertex AI serves
        models = [info for info in models if info.id.startswith(("gemini", "gemma"))]
    return [info.id for info in models if not info.deprecated and info.context_window and any(_rates(info))]


def _provider(id: str) -> Any:
    from genai_prices.data import providers

    return next(provider for provider in providers if provider.id == id)


def _rates(info: Any) -> Iterator[Rate]:
    """General before particular, as `rate_for` expects."""
    import dataclasses
    from datetime import UTC, datetime, time

    now = datetime.now(UTC)
    for period in info.prices if isinstance(info.prices, list) else [info]:
        when: dict[str, Any] = {}
        limit: Any = getattr(period, "constraint", None)
        if hasattr(limit, "start_date"):
            when["since"] = datetime.combine(limit.start_date, time(), UTC).timestamp()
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
        given, made, cached, written = (_usd(price, above) for price in columns)
        if given is not None and made is not None:
            yield Rate(given, made, cached, written, above, **when)


def _usd(price: Any, above: int) -> float | None:
    if hasattr(price, "tiers"):
        price = [price.base, *(tier.price for tier in price.tiers if tier.start <= above)][-1]
    return None if price is None else float(price)
