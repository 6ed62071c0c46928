"""A model server behind a URL: a request and its streamed reply."""

import time
from collections.abc import Generator, Iterator, Mapping
from importlib import import_module
from typing import Any

import pycurl
from msgspec.structs import replace

from treadle.base.config.settings import ModelSettings
from treadle.base.http import Response, TransferFailed, Transport
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import InvalidRequest, ProviderError, RateLimited
from treadle.kernel.events import RateLimits
from treadle.kernel.provider import Chunk, ReplyEnd, Request, Sent
from treadle.models.accounts.account import Account, Headers
from treadle.models.accounts.clouds import AwsEventStream
from treadle.models.endpoint import Endpoint
from treadle.models.faults import broken, classify
from treadle.models.protocols.reader import ErrorBody, Json, Reader
from treadle.models.protocols.writer import Writer
from treadle.models.text_calls import TextCallExtractor

MAX_ERROR_BYTES = 1 << 16
MAX_STREAM_BYTES = 256 << 20
MIN_KEY_CHARS = 8
MAX_CONTINUATIONS = 16
DRAIN_SECONDS = 0.25
"""Seconds to wait for the end of a finished reply's body, without which its connection cannot be used again."""


class HttpProvider:
    """One model at one endpoint. Any number of threads may share it."""

    def __init__(self, account: Account, model: str, facts: ModelSettings, transport: Transport) -> None:
        endpoint = account.endpoint_for(model)
        protocol = import_module(f"treadle.models.protocols.{endpoint.preset.api}")
        self._writer: Writer = protocol.Writer(endpoint, model, facts)
        self._reader: type[Reader[Any]] = protocol.Reader
        self._endpoint, self._transport, self._account = endpoint, transport, account
        self.api = endpoint.preset.api

    def stream(self, request: Request, cancel: CancelToken) -> Generator[Chunk, None, None]:
        """One reply. A server may end a part of it with a token that asks for the rest, which is billed apart."""
        end, more = yield from self._part(request, {}, cancel)
        for _ in range(MAX_CONTINUATIONS):
            left = request.max_output and request.max_output - end.usage.output_tokens
            if not more or (left is not None and left <= 0):
                break
            yield replace(end, continues=True)
            end, more = yield from self._part(request := replace(request, max_output=left), more, cancel)
        yield end

    def _part(self, request: Request, more: Json, cancel: CancelToken) -> Generator[Chunk, None, tuple[ReplyEnd, Json]]:
        dropped = renewed = False
        while True:
            body = self._writer.write(request, **more)
            headers = self._account.headers(self._writer.url, body, cancel)
            try:
                return (yield from self._exchange(request, body, headers, cancel))
            except InvalidRequest as error:
                if more or not self._writer.drop_rejected_fields(request, body, str(error)):
                    if dropped:  # in vain: the complaint may only have quoted the request
                        self._writer.restore_dropped_fields()
                    raise
                dropped = True
            except ProviderError as error:
                if error.fault != "auth" or error.billed or renewed or not self._account.renew(headers):
                    raise
                renewed = True

    def _exchange(
        self, request: Request, body: bytes, own: Headers, cancel: CancelToken
    ) -> Generator[Chunk, None, tuple[ReplyEnd, Json]]:
        endpoint = self._endpoint
        headers = {"content-type": "application/json", **self._writer.headers(request), **own}
        reader = self._reader(endpoint.preset.dialect)
        reader.tools = request.tools
        extract = TextCallExtractor(request.tools).extract if endpoint.preset.dialect.text_calls else iter
        status, sent = 0, False
        try:
            with self._transport.open(
                self._writer.url,
                cancel,
                body=body,
                headers=headers,
                timeout=request.first_token_timeout,
                options=route_to(endpoint),
            ) as response:
                sent = response.wait_until_sent()
                yield Sent()
                if (status := response.status()) != 200:
                    raise ErrorBody(response.read(MAX_ERROR_BYTES))
                if "amazon.eventstream" in response.headers.get("content-type", ""):
                    reader.frames = AwsEventStream()
                for chunks in self._read(response, reader, request):
                    yield from extract(chunks)
        except ErrorBody as error:
            said = _without_keys(error.args[0], list(own.values()))
            failure = classify(endpoint, status, said, response.headers, len(body))
            failure.billed = status == 200 and failure.fault == "transient" and not isinstance(failure, RateLimited)
            raise failure from None
        except TransferFailed as error:
            failure = broken(endpoint, error)
            failure.billed = sent and status in (0, 200)
            raise failure from None
        except ProviderError as error:
            error.billed = error.fault != "rejected"
            raise
        reader.finish()
        tier = reader.tier if isinstance(reader.tier, str) else self._writer.tier(request) or "default"
        end = ReplyEnd(reader.stop, reader.usage, _limits(response.headers), tier, reader.explanation, reader.searches)
        yield from (chunk for chunk in extract([*reader.take(), end]) if chunk is not end)
        return end, reader.continuation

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
        kind = "" if began else response.headers.get("content-type", "").partition(";")[0]
        if kind in ("text/html", "application/json") and not opening.startswith((b"data:", b"event:")):
            raise ProviderError(f"{name} answered with {kind}, but no reply. Check its api and base_url.")
        raise ProviderError(f"The stream from {name} ended before the reply did.", "transient")


def route_to(endpoint: Endpoint) -> dict[int, object]:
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
