"""A model behind a URL: one request out, and its reply read as it comes."""

from collections.abc import Callable, Generator, Iterator, Mapping
from importlib import import_module

import pycurl

from treadle.config.settings import ModelSettings
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import ProviderError
from treadle.kernel.events import RateLimits
from treadle.kernel.provider import Chunk, ReplyEnd, Request, Sent
from treadle.providers.endpoint import Endpoint
from treadle.providers.protocols.reader import ErrorInStream, Reader
from treadle.providers.protocols.writer import Writer
from treadle.providers.transport import Response, TransferFailed, Transport

LONGEST_ERROR = 1 << 16
LAST_BYTES = 0.25
"""Seconds to wait for the end of a finished reply's body, without which its connection cannot be used again."""


class HttpProvider:
    """One model at one endpoint. Any number of threads may share it."""

    def __init__(
        self, endpoint: Endpoint, model: str, facts: ModelSettings, transport: Transport, key: Callable[[], str] = str
    ) -> None:
        protocol = import_module(f"treadle.providers.protocols.{endpoint.preset.api}")
        self._writer: Writer = protocol.Writer(endpoint, model, facts)
        self._reader: type[Reader] = protocol.Reader
        self._endpoint, self._transport, self._key = endpoint, transport, key

    def stream(self, request: Request, cancel: CancelToken) -> Generator[Chunk, None, None]:
        endpoint, key = self._endpoint, self._key()
        reader = self._reader(request, endpoint.preset.dialect)
        headers = {"Content-Type": "application/json", **self._writer.headers(key), **endpoint.headers}
        try:
            with self._transport.open(
                self._writer.url,
                cancel,
                body=self._writer.write(request),
                headers={name.lower(): value for name, value in headers.items()},
                timeout=getattr(request, "first_token_timeout", 600),
                options=route_to(endpoint),
            ) as response:
                response.wait_until_sent()
                yield Sent()
                if (status := response.status()) != 200:
                    raise self._failure(status, response.read(LONGEST_ERROR), response, key)
                try:
                    yield from self._read(response, reader, getattr(request, "idle_timeout", 120))
                except ErrorInStream as error:
                    raise self._failure(200, error.args[0], response, key) from None
        except TransferFailed as failure:
            from treadle.providers.faults import unreachable

            raise unreachable(endpoint.name, failure) from None
        reader.finish()
        yield from reader.take()
        yield ReplyEnd(reader.stop, reader.usage, _limits(response.headers))

    def _read(self, response: Response, reader: Reader, idle_timeout: float) -> Iterator[Chunk]:
        opening, began = b"", False
        try:
            for data in response:
                opening = opening if began else (opening + data)[:LONGEST_ERROR]
                reader.feed(data)
                chunks = reader.take()
                yield from chunks
                # Until the first token, keep-alive bytes do not put the limit off.
                if began := began or bool(chunks) or reader.complete:
                    response.allow(LAST_BYTES if reader.over else idle_timeout)
        except TransferFailed:
            if not reader.complete:
                raise
        reader.feed(b"")
        if reader.complete:
            return
        if opening.lstrip().startswith((b"{", b"[")) and b'"error"' in opening:
            raise ErrorInStream(opening)
        if not began and "html" in response.headers.get("content-type", ""):
            raise ProviderError(f"{self._endpoint.name} answered with a web page. Check its base_url.")
        raise ProviderError(f"The stream from {self._endpoint.name} ended before the reply did.", "transient")

    def _failure(self, status: int, body: bytes, response: Response, key: str) -> ProviderError:
        from treadle.providers.faults import classify

        if len(key) >= 8:  # some servers repeat a key that they reject
            body = body.replace(key.encode(), b"[key]")
        return classify(self._endpoint.name, status, body, response.headers)


def route_to(endpoint: Endpoint) -> dict[int, object]:
    """A proxy's `localhost` is not the user's, so a local server is reached directly."""
    host = endpoint.preset.url.partition("://")[2]
    here = host.startswith(("localhost", "127.", "[::1]", "0.0.0.0"))
    return {pycurl.PROXY: ""} if endpoint.preset.local and here else {}


def _limits(headers: Mapping[str, str]) -> RateLimits | None:
    values = [
        headers.get(f"x-ratelimit-{measure}-{unit}") or headers.get(f"anthropic-ratelimit-{unit}-{measure}", "")
        for unit in ("requests", "tokens")
        for measure in ("remaining", "limit")
    ]
    return RateLimits(*(int(value) if value.isdecimal() else None for value in values)) if any(values) else None
