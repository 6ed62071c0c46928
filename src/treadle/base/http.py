"""HTTP on libcurl. A transfer runs on its caller's worker, sleeps in `poll`, and is woken at once by a cancel."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from select import POLLIN, POLLOUT, poll

import pycurl

from treadle.base.version import __version__
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import TreadleError

CONNECT_TIMEOUT = 30
MAX_IDLE_CACHES = 16
_INTEREST = {pycurl.POLL_IN: POLLIN, pycurl.POLL_OUT: POLLOUT, pycurl.POLL_INOUT: POLLIN | POLLOUT}


class TransferFailed(TreadleError):
    """A transfer that brought no whole response. `code` is libcurl's, such as `pycurl.E_COULDNT_CONNECT`."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


class Transport:
    """An HTTP client that keeps connections open between requests. Any number of workers may use it at once."""

    def __init__(self) -> None:
        self._idle: list[_ConnectionCache] = []
        self._closed = False

    @contextmanager
    def open(
        self,
        url: str,
        cancel: CancelToken,
        *,
        body: bytes = b"",
        headers: Mapping[str, str] | None = None,
        timeout: float = 30,
        options: Mapping[int, object] | None = None,
    ) -> Iterator["Response"]:
        """Start a GET, or a POST of `body`. Redirects are not followed, and leaving early closes the connection.

        `timeout` is the first `Response.allow`. `options` are libcurl's, and override Treadle's.
        """
        curl = _handle(url, body, headers or {}, options or {})
        try:
            cache = self._idle.pop()
        except IndexError:
            cache = _ConnectionCache()
        response = Response(cache, curl, cancel, len(body))
        response.allow(timeout)
        cache.multi.add_handle(curl)
        try:
            with cancel.on_cancel(cache.wake):
                yield response
        finally:
            cache.multi.remove_handle(curl)
            curl.close()
            if cancel.cancelled or self._closed or len(self._idle) >= MAX_IDLE_CACHES:
                cache.close()
            else:
                self._idle.append(cache)

    def close(self) -> None:
        self._closed = True
        with suppress(IndexError):
            while True:
                self._idle.pop().close()


class Response:
    """A response that is arriving. Each method may block, and may raise `TransferFailed` or `Cancelled`."""

    def __init__(self, cache: "_ConnectionCache", curl: pycurl.Curl, cancel: CancelToken, upload: int) -> None:
        self.headers: dict[str, str] = {}
        """The headers, by lower-case name. They are complete once `status` has returned."""
        self._cache, self._curl, self._cancel, self._upload = cache, curl, cancel, upload
        self._received: list[bytes] = []
        self._ended = False
        self._failure: TransferFailed | None = None
        self._allowed = self._deadline = 0.0
        curl.setopt(pycurl.WRITEFUNCTION, self._received.append)
        curl.setopt(pycurl.HEADERFUNCTION, self._header)

    def allow(self, seconds: float) -> None:
        """Fail if the transfer is still waited for `seconds` from now. Each call replaces the one before."""
        self._allowed, self._deadline = seconds, time.monotonic() + seconds

    def wait_until_sent(self) -> bool:
        """False if the transfer was answered, or failed, before all of the request had left."""
        while unsent := self._curl.getinfo(pycurl.SIZE_UPLOAD_T) < self._upload:
            if self._received or self._ended:
                break
            self._advance()
        return not unsent

    def status(self) -> int:
        while not (self._received or self._ended):
            self._advance()
        status = int(self._curl.getinfo(pycurl.RESPONSE_CODE))
        if self._failure and status < 200:
            raise self._failure
        return status

    def __iter__(self) -> Iterator[bytes]:
        """The body, decompressed, in as few pieces as the network allows."""
        while self._received or not self._ended:
            if self._received:
                data = b"".join(self._received)
                self._received.clear()
                yield data
            else:
                self._advance()
        if self._failure:
            raise self._failure

    def read(self, limit: int) -> bytes:
        """The body, or its first `limit` bytes."""
        body = bytearray()
        for data in self:
            body += data
            if len(body) >= limit:
                break
        return bytes(body[:limit])

    def _advance(self) -> None:
        self._cancel.check()
        if (left := self._deadline - time.monotonic()) <= 0:
            raise TransferFailed(pycurl.E_OPERATION_TIMEDOUT, f"Timed out after {self._allowed:g} s")
        self._cache.work(left)
        self._cancel.check()
        _, succeeded, failed = self._cache.multi.info_read()
        self._ended = bool(succeeded or failed)
        if failed:
            self._failure = TransferFailed(failed[0][1], failed[0][2])

    def _header(self, line: bytes) -> None:
        name, colon, value = line.decode("latin-1").partition(":")
        if name.startswith("HTTP/"):  # what came before was a proxy's, or an interim response's
            self.headers.clear()
        elif colon:
            self.headers[name.lower()] = value.strip()


class _ConnectionCache:
    """A libcurl connection cache and the sockets it waits on. It serves one transfer at a time."""

    def __init__(self) -> None:
        self._woken, self._waker = os.pipe()
        self._poll = poll()
        self._poll.register(self._woken, POLLIN)
        self.multi = pycurl.CurlMulti()
        self.multi.setopt(pycurl.M_SOCKETFUNCTION, self._watch)

    def wake(self) -> None:
        os.write(self._waker, b"!")

    def work(self, seconds: float) -> None:
        """Wait for a socket, one of libcurl's timers or `wake`, then let libcurl do what it can."""
        due, longest = self.multi.timeout(), min(seconds, 86_400) * 1000
        ready = self._poll.poll(longest if due < 0 else min(due, longest))
        for socket, _ in ready or [(pycurl.SOCKET_TIMEOUT, 0)]:
            if socket != self._woken:
                self.multi.socket_action(socket, 0)

    def close(self) -> None:
        self.multi.close()
        os.close(self._woken)
        os.close(self._waker)

    def _watch(self, interest: int, socket: int, *_: object) -> None:
        if interest in _INTEREST:
            self._poll.register(socket, _INTEREST[interest])
        else:
            with suppress(KeyError):
                self._poll.unregister(socket)


def _handle(url: str, body: bytes, headers: Mapping[str, str], options: Mapping[int, object]) -> pycurl.Curl:
    lines = [f"{name}: {value}" for name, value in headers.items()]
    if not all(map(str.isprintable, (url, *lines))):
        raise TransferFailed(pycurl.E_URL_MALFORMAT, "The URL or a header holds a control character")
    chosen: dict[int, object] = {
        pycurl.URL: url.encode(),
        pycurl.HTTPHEADER: [line.encode() for line in (*lines, "Expect:")],
        pycurl.USERAGENT: f"treadle/{__version__}",
        pycurl.PROTOCOLS: pycurl.PROTO_HTTP | pycurl.PROTO_HTTPS,
        pycurl.ACCEPT_ENCODING: "",
        pycurl.NOSIGNAL: 1,
        pycurl.TCP_KEEPALIVE: 1,
        pycurl.CONNECTTIMEOUT: CONNECT_TIMEOUT,
        pycurl.BUFFERSIZE: 1 << 18,
        pycurl.UPLOAD_BUFFERSIZE: 1 << 19,
        **({pycurl.POSTFIELDS: body} if body else {}),
        **_from_environment(url),
        **options,
    }
    curl = pycurl.Curl()
    for option, value in chosen.items():
        curl.setopt(option, value)
    return curl


def _from_environment(url: str) -> dict[int, object]:
    """The options for certificates and a proxy. libcurl reads the other proxy variables by itself."""
    variables = dict.fromkeys((pycurl.CAINFO, pycurl.PROXY_CAINFO), "SSL_CERT_FILE")
    variables |= dict.fromkeys((pycurl.CAPATH, pycurl.PROXY_CAPATH), "SSL_CERT_DIR")
    if url.startswith("http:") and "http_proxy" not in os.environ:
        variables[pycurl.PROXY] = "HTTP_PROXY"
    return {option: os.fsencode(value) for option, name in variables.items() if (value := os.environ.get(name))}
