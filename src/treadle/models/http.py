"""A model server behind a URL: a request and its streamed reply, and what a local server says of its models."""

import re
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from importlib import import_module
from typing import Any

import msgspec
import pycurl

from treadle.base.config.settings import ModelSettings
from treadle.base.http import Response, TransferFailed, Transport
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import ProviderError
from treadle.kernel.events import RateLimits
from treadle.kernel.provider import Chunk, ReplyEnd, Request, Sent
from treadle.models.endpoint import PRESETS, Endpoint
from treadle.models.faults import broken, classify
from treadle.models.protocols.reader import ErrorBody, Reader, at, count
from treadle.models.protocols.writer import Body, Writer
from treadle.models.text_calls import TextCallExtractor

MAX_ERROR_BYTES = 1 << 16
MAX_STREAM_BYTES = 256 << 20
MIN_KEY_CHARS = 8
DRAIN_SECONDS = 0.25
"""Seconds to wait for the end of a finished reply's body, without which its connection cannot be used again."""
DISCOVERY_SECONDS = 2
MAX_PAGE_BYTES = 8 << 20


class _BadRequest(ProviderError):
    """A request that was rejected before any of a reply came, so a changed one can take its place."""


class HttpProvider:
    """One model at one endpoint. Any number of threads may share it."""

    def __init__(
        self, endpoint: Endpoint, model: str, facts: ModelSettings, transport: Transport, key: Callable[[], str] = str
    ) -> None:
        protocol = import_module(f"treadle.models.protocols.{endpoint.preset.api}")
        self._writer: Writer = protocol.Writer(endpoint, model, facts)
        self._reader: type[Reader[Any]] = protocol.Reader
        self._endpoint, self._transport, self._key = endpoint, transport, key

    def stream(self, request: Request, cancel: CancelToken) -> Generator[Chunk, None, None]:
        dropped = False
        while True:
            body = self._writer.write(request)
            try:
                return (yield from self._exchange(request, body, cancel))
            except _BadRequest as error:
                if not self._writer.drop_rejected_fields(request, body, str(error)):
                    if dropped:  # in vain: the complaint may only have quoted the request
                        self._writer.restore_dropped_fields()
                    raise
                dropped = True

    def _exchange(self, request: Request, body: Body, cancel: CancelToken) -> Generator[Chunk, None, None]:
        endpoint, key = self._endpoint, self._key()
        headers = {"Content-Type": "application/json", **self._writer.headers(key, request), **endpoint.headers}
        reader = self._reader(endpoint.preset.dialect)
        extract = TextCallExtractor(request.tools).extract if endpoint.preset.dialect.text_calls else iter
        try:
            with self._transport.open(
                self._writer.url,
                cancel,
                body=body,
                headers={name.lower(): value for name, value in headers.items()},
                timeout=request.first_token_timeout,
                options=_route_to(endpoint),
            ) as response:
                response.wait_until_sent()
                yield Sent()
                if (status := response.status()) != 200:
                    raise ErrorBody(response.read(MAX_ERROR_BYTES))
                for chunks in self._read(response, reader, request):
                    yield from extract(chunks)
        except ErrorBody as error:
            said = _without_keys(error.args[0], [key, *endpoint.headers.values()])
            failure = classify(endpoint, status, said, response.headers, sum(map(len, body)))
            if status != 200 and failure.fault == "rejected":
                raise _BadRequest(str(failure)) from None
            raise failure from None
        except TransferFailed as error:
            raise broken(endpoint, error) from None
        reader.finish()
        yield from extract([*reader.take(), ReplyEnd(reader.stop, reader.usage, _limits(response.headers))])

    def _read(self, response: Response, reader: Reader[Any], request: Request) -> Iterator[list[Chunk]]:
        name = self._endpoint.name
        opening, began, spoke, size = b"", False, 0.0, 0
        try:
            for data in response:
                if (size := size + len(data)) > MAX_STREAM_BYTES:
                    raise ProviderError(f"{name} sent a reply of more than {MAX_STREAM_BYTES >> 20} MiB.")
                opening = opening if began else (opening + data)[:MAX_ERROR_BYTES]
                reader.feed(data)
                yield (chunks := reader.take())
                silence = request.idle_timeout * reader.patience
                if chunks or reader.complete:
                    began, spoke = True, time.monotonic()
                    response.allow(DRAIN_SECONDS if reader.over else silence)
                elif began and time.monotonic() - spoke < request.first_token_timeout:
                    response.allow(silence)  # keep-alive bytes buy time, but not for ever
        except TransferFailed:
            if not reader.complete:
                raise
        reader.feed(b"")
        if reader.complete:
            return
        if opening.lstrip().startswith((b"{", b"[")) and b'"error"' in opening:
            raise ErrorBody(opening)
        kind = "" if began else response.headers.get("content-type", "").partition(";")[0]
        if kind in ("text/html", "application/json") and not opening.startswith((b"data:", b"event:")):
            raise ProviderError(f"{name} answered with {kind}, not a stream. Check its api and base_url.")
        raise ProviderError(f"The stream from {name} ended before the reply did.", "transient")


def _route_to(endpoint: Endpoint) -> dict[int, object]:
    """The options that reach a local server directly, since a proxy's `localhost` is not the user's."""
    return {pycurl.PROXY: ""} if endpoint.preset.local and endpoint.on_this_machine else {}


def _without_keys(said: bytes, values: list[str]) -> bytes:
    """An error's body without keys. Some servers repeat one that they reject, and any header may end in one."""
    for value in values:
        if len(key := value.rpartition(" ")[2]) >= MIN_KEY_CHARS:
            said = said.replace(key.encode(), b"[key]")
    return said


def _limits(headers: Mapping[str, str]) -> RateLimits | None:
    values = [
        headers.get(f"x-ratelimit-{measure}-{unit}") or headers.get(f"anthropic-ratelimit-{unit}-{measure}", "")
        for unit in ("requests", "tokens")
        for measure in ("remaining", "limit")
    ]
    return RateLimits(*(int(value) if value.isdecimal() else None for value in values)) if any(values) else None


class LocalServer:
    """A client for a server's own pages. It may be no model server at all, so an odd answer counts as none."""

    def __init__(self, endpoint: Endpoint, transport: Transport, key: str) -> None:
        self._endpoint, self._transport, self._route = endpoint, transport, _route_to(endpoint)
        self._headers = ({"Authorization": f"Bearer {key}"} if key else {}) | endpoint.headers

    def models(self) -> list[str]:
        if self._endpoint.preset.api == "ollama":
            names = [at(entry, "name") for entry in self._entries("/api/tags", "models")]
        else:
            names = [at(entry, "id") for entry in self._entries("/v1/models", "data")]
        return [name for name in names if isinstance(name, str) and "embed" not in name.lower()]

    def facts(self, model: str) -> ModelSettings:
        if self._endpoint.preset.api == "ollama":
            return self._ollama(model)
        listed = next((entry for entry in self._entries("/v1/models", "data") if at(entry, "id") == model), None)
        if window := count(listed, "max_model_len"):  # vLLM
            return ModelSettings(window)
        if window := count(page := self._ask("/props"), "default_generation_settings", "n_ctx"):  # llama.cpp
            return ModelSettings(window, images=_flag(page, "modalities", "vision"))
        if window := count(listed, "meta", "n_ctx"):  # llama.cpp as a router, once the model is loaded
            return ModelSettings(window)
        for entry in self._entries("/api/v1/models", "models"):  # LM Studio
            if model in (at(entry, "key"), at(entry, "loaded_instances", 0, "id")):
                window = count(entry, "loaded_instances", 0, "config", "context_length")
                return ModelSettings(window or None, images=_flag(entry, "capabilities", "vision"))
        return ModelSettings()

    def _ollama(self, model: str) -> ModelSettings:
        """An Ollama model's facts. Its window is the Modelfile's, or else as much as is cheap or already loaded."""
        shown = self._ask("/api/show", {"model": model})
        family = at(shown, "model_info", "general.architecture")
        if not (most := count(shown, "model_info", f"{family}.context_length")):
            return ModelSettings()
        running, names = self._entries("/api/ps", "models"), (model, f"{model}:latest")
        loaded = [count(each, "context_length") for each in running if at(each, "name") in names]
        chosen = re.search(r"^num_ctx\s+([1-9]\d*)", str(at(shown, "parameters")), re.MULTILINE)
        window = min(most, int(chosen[1]) if chosen else max([PRESETS["ollama"].window, *loaded]))
        if not isinstance(abilities := at(shown, "capabilities"), list):
            return ModelSettings(window)
        return ModelSettings(window, images="vision" in abilities, reasoning="thinking" in abilities)

    def _entries(self, path: str, key: str) -> list[Any]:
        return entries if isinstance(entries := at(self._ask(path), key), list) else []

    def _ask(self, path: str, question: object = None) -> Any:
        url, body = self._endpoint.under("") + path, [msgspec.json.encode(question)] if question else []
        try:
            with self._transport.open(
                url, CancelToken(), body=body, headers=self._headers, timeout=DISCOVERY_SECONDS, options=self._route
            ) as response:
                return msgspec.json.decode(response.read(MAX_PAGE_BYTES))
        except (TransferFailed, msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return None


def _flag(page: Any, *path: str) -> bool | None:
    return value if isinstance(value := at(page, *path), bool) else None
