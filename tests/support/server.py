"""A scripted model over HTTP, as strict as the real ones, for tests that run the real command.

    server.replies(shell("ls"), "done")
    project.treadle("exec", "look around")
    assert "a.py" in server.results[-1]

A reply is one part, several, or a function that makes them from the `Received` request. The parts are those of
`treadle.testing` (text, `call`, `shell`, `ReasoningDelta`, `ReplyEnd`, a `threading.Event` that holds the stream, a
`ProviderError`), and also `Status`, `HANG_UP`, and bytes, which are sent as they are and get no closing events.
"""

import json
import os
import select
import socket
import threading
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from pathlib import Path

from benchmarks.harness.loopback import LoopbackServer, QuietHandler
from treadle.kernel.errors import ProviderError
from treadle.kernel.messages import Usage
from treadle.kernel.provider import ReplyEnd

from support.wire import Refused, wire_for

HANG_UP = Enum("Connection", "HANG_UP").HANG_UP
FAULTS = {
    "transient": (503, "server_error"),
    "overflow": (400, "context_length_exceeded"),
    "quota": (429, "insufficient_quota"),
    "auth": (401, "invalid_api_key"),
    "image": (400, "image_parse_error"),
    "malformed_call": (400, "tool_use_failed"),
    "refusal": (400, "content_filter"),
    "rejected": (404, "not_found_error"),
}


@dataclass
class Status:
    """An HTTP error. After other parts, its body is sent inside the stream. With 200, it only adds its headers."""

    code: int
    body: object = ""
    headers: dict = field(default_factory=dict)

    @classmethod
    def of(cls, error):
        code, kind = FAULTS[error.fault]
        headers = {} if error.retry_after is None else {"Retry-After": str(error.retry_after)}
        return cls(code, {"error": {"message": str(error), "code": kind}}, headers)


@dataclass
class Received:
    path: str
    headers: dict
    raw: bytes
    port: int
    """The client's, which tells one connection from another."""
    abandoned: threading.Event = field(default_factory=threading.Event)
    """Set when the client closes the connection before the reply has ended."""

    @cached_property
    def body(self):
        return json.loads(self.raw)

    @property
    def text(self):
        return self.raw.decode()

    @property
    def messages(self):
        return self.body[wire_for(self.path).history]

    @property
    def results(self):
        """The text of each tool result, oldest first."""
        return wire_for(self.path).results(self.messages)


class Server(LoopbackServer):
    def __init__(self):
        super().__init__(_Handler)
        self.root = f"http://127.0.0.1:{self.server_port}"
        self.url = f"{self.root}/v1"
        self.window = 128_000
        self.requests = []
        self.refused = []
        """Why each request that broke a rule got a 400."""
        self.pages = {}
        """By path, for what is not a request to the model: JSON, or a function from the request to a `Status`."""
        self.script = None
        """Makes a reply from the request, once `replies` has run out."""
        self._replies = deque()
        self._arrived = threading.Condition()
        self._connections = []
        self._closed = False

    def config(self, api="chat", model=""):
        """Top-level TOML that makes this the model `test/m`. `model` adds to that model's settings."""
        return (
            f'model = "test/m"\nproviders.test.api = "{api}"\nproviders.test.base_url = "{self.url}"\n'
            f"providers.test.models.m = {{context_window = {self.window}{model and ', ' + model}}}\n"
        )

    def configure(self, toml="", *, api="chat", window=None, model=""):
        """Write the user's `config.toml`: this model, then `toml`."""
        self.window = window or self.window
        home = Path(os.environ["TREADLE_HOME"])
        home.mkdir(parents=True, exist_ok=True)
        (home / "config.toml").write_text(self.config(api, model) + toml)

    def replies(self, *replies):
        self._replies.extend(replies)

    @property
    def results(self):
        """The text of each tool result in the latest request, oldest first."""
        return self.requests[-1].results

    def wait_for(self, count):
        """Block until `count` requests have come, and return the last of them."""
        with self._arrived:
            assert self._arrived.wait_for(lambda: len(self.requests) >= count, 60), f"request {count} never came"
        return self.requests[count - 1]

    def answer(self, request):
        with self._arrived:
            self.requests.append(request)
            self._arrived.notify_all()
            try:
                wire_for(request.path).check(request.body)
            except Refused as problem:
                self.refused.append(str(problem))
                return [Status(400, {"error": {"message": str(problem), "type": "invalid_request_error"}})]
            if len(request.raw) // 4 > self.window:
                self.refused.append(f"This model's maximum context length is {self.window} tokens.")
                return [ProviderError(self.refused[-1], "overflow")]
            spent = ProviderError(f"The scripted model has no reply left for request {len(self.requests)}.")
            reply = self._replies.popleft() if self._replies else self.script or spent
        reply = reply(request) if callable(reply) else reply
        return reply if isinstance(reply, Iterable) and not isinstance(reply, str | bytes) else [reply]

    def __enter__(self):
        threading.Thread(target=self._accept, name="scripted model", daemon=True).start()
        return self

    def __exit__(self, *_):
        self._closed = True
        socket.create_connection(("127.0.0.1", self.server_port)).close()
        for connection in self._connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with self.socket:
            while True:
                with suppress(OSError):
                    connection, address = self.get_request()
                    if not self._closed:
                        self._connections.append(connection)
                        self.process_request(connection, address)
                        continue
                    connection.close()
                if self._closed:
                    return


class _Handler(QuietHandler):
    def do_GET(self):
        self._page(self._received(b""))

    def _received(self, raw):
        headers = {name.lower(): value for name, value in self.headers.items()}
        return Received(self.path, headers, raw, self.client_address[1])

    def _page(self, request):
        page = self.server.pages.get(self.path, self.server.pages.get(self.path.partition("?")[0]))
        found = page(request) if callable(page) else Status(200, page)
        self._send(Status(404, {"error": "no such page"}) if page is None else found)

    def do_POST(self):
        request = self._received(self.rfile.read(int(self.headers["Content-Length"])))
        if not (kind := wire_for(self.path)):
            return self._page(request)
        try:
            return self._reply(request, kind())
        except ConnectionError:
            return request.abandoned.set()

    def _reply(self, request, wire):
        self._streaming, self._more_headers = False, {"Content-Type": wire.content_type}
        end = ReplyEnd()
        for part in self.server.answer(request):
            part = Status.of(part) if isinstance(part, ProviderError) else part
            if isinstance(part, Status) and part.code == 200 and not part.body:
                self._more_headers |= part.headers
            elif isinstance(part, Status):
                return self._stream(wire.error(part.body), last=True) if self._streaming else self._send(part)
            elif part is HANG_UP or (isinstance(part, threading.Event) and not self._hold(part, request)):
                self.close_connection = True
                return None
            elif isinstance(part, ReplyEnd):
                end = part
            elif isinstance(part, bytes):
                end = None
                self._stream(part)
            elif not isinstance(part, threading.Event):
                self._stream(wire.part(part))
        usage = end and (end.usage if end.usage.total_tokens else Usage(len(request.raw) // 4, 10))
        return self._stream(wire.end(end.stop, usage) if end else b"", last=True)

    def _hold(self, event, request):
        """Wait for the event, and say whether the client is still there."""
        while not event.wait(0.005):
            if select.select([self.connection], [], [], 0)[0]:
                request.abandoned.set()
                return False
        return True

    def _stream(self, data, last=False):
        if not self._streaming:
            self._streaming = True
            self._head(200, {"Transfer-Encoding": "chunked", **self._more_headers})
        self.wfile.write((b"%x\r\n%s\r\n" % (len(data), data) if data else b"") + (b"0\r\n\r\n" if last else b""))

    def _send(self, status):
        data = (status.body if isinstance(status.body, str) else json.dumps(status.body)).encode()
        self._head(status.code, {"Content-Type": "application/json", "Content-Length": len(data), **status.headers})
        self.wfile.write(data)

    def _head(self, code, headers):
        self.send_response(code)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
