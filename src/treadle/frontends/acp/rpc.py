"""Carries JSON-RPC to and from the client, and runs its requests."""

import threading
import time
import traceback
from collections.abc import Callable, Mapping
from queue import Queue
from typing import Any, BinaryIO, TypeVar

import msgspec

from treadle import CancelToken, ConfigError, TreadleError
from treadle.base import jsonrpc
from treadle.base.jsonrpc import INTERNAL_ERROR, INVALID_PARAMS, INVALID_REQUEST, METHOD_NOT_FOUND, RpcError
from treadle.errors import Cancelled

T = TypeVar("T")
AUTH_REQUIRED, NOT_FOUND, REQUEST_CANCELLED = -32000, -32002, -32800
MAX_MESSAGE_BYTES = 100 << 20
MAX_OPEN_REQUESTS = 2_000
CLOSING_SECONDS = 2.0
"""Seconds in which open requests may still be answered, once the client's input has ended."""


class ClientPeer(jsonrpc.Peer):
    """The JSON-RPC peer. Sending never waits, so a client that has stopped reading cannot hold up a cancel."""

    def __init__(self, stream: BinaryIO, on_broken: Callable[[], object]) -> None:
        self._unsent = Queue[bytes]()
        super().__init__(self._unsent.put, lambda id: self.notify("$/cancel_request", {"requestId": id}))
        threading.Thread(target=self._write, args=(stream, on_broken), name="acp writer", daemon=True).start()

    def drain(self) -> None:
        """Wait until every message so far has been written."""
        self._unsent.join()

    def _write(self, stream: BinaryIO, on_broken: Callable[[], object]) -> None:
        while message := self._unsent.get():
            try:
                stream.write(message + b"\n")
                if self._unsent.empty():
                    stream.flush()
            except OSError:
                on_broken()
            self._unsent.task_done()


class RpcRequest:
    def __init__(self, id: jsonrpc.Id, method: str, params: Any) -> None:
        self.id, self.method, self._params = id, method, params
        self.session_id = params.get("sessionId") if isinstance(params, dict) else None
        self.cancel = CancelToken()
        self.earlier: list[RpcRequest] = []
        """The requests that were open when it came, and that it must not overtake."""
        self.under_way = threading.Event()
        """Set when later requests may go ahead. A long request sets it before it is done."""
        self.done = threading.Event()
        self.afterwards: Callable[[], object] = lambda: None
        """The function to call once the response is sent."""

    def params(self, kind: type[T]) -> T:
        return self._convert(self._params, kind, f"The parameters of {self.method} are")

    def param(self, name: str, kind: type[T], default: T | None = None) -> T:
        """One parameter, which is required unless it has a `default`."""
        value = self._params.get(name) if isinstance(self._params, dict) else None
        return self._convert(default if value is None else value, kind, f"The parameter {name} of {self.method} is")

    def _convert(self, value: object, kind: type[T], subject: str) -> T:
        try:
            return msgspec.convert(value, kind)
        except msgspec.ValidationError as error:
            raise RpcError(INVALID_PARAMS, f"{subject} wrong: {error}") from None

    def end_earlier(self) -> None:
        for earlier in reversed(self.earlier):
            earlier.cancel.cancel()
        for earlier in self.earlier:
            earlier.done.wait()


Method = Callable[[RpcRequest], object]


class Dispatcher:
    """Gives each request a worker. Those about one session take effect in the order they came; a cancel never waits."""

    def __init__(self, peer: jsonrpc.Peer, methods: Mapping[str, Method]) -> None:
        self._peer, self._methods = peer, methods
        self._open: dict[RpcRequest, None] = {}
        """The open requests, oldest first. Other workers remove from it, so it is copied before it is read."""

    def read(self, incoming: BinaryIO) -> None:
        """Take one message a line, until the input ends."""
        while line := incoming.readline(MAX_MESSAGE_BYTES + 1):
            if len(line) > MAX_MESSAGE_BYTES:
                self._peer.respond(None, RpcError(INVALID_REQUEST, f"A message may hold {MAX_MESSAGE_BYTES >> 20} MB."))
                while line and not line.endswith(b"\n"):
                    line = incoming.readline(1 << 20)
            elif not line.isspace() and (frame := self._peer.receive(line.removeprefix(b"\xef\xbb\xbf"))):
                self._take(frame)

    def _take(self, frame: jsonrpc.Frame) -> None:
        request = RpcRequest(None if frame.id is msgspec.UNSET else frame.id, frame.method or "", frame.params)
        if request.method in ("session/cancel", "session/close", "session/delete"):
            self._cancel(lambda each: (each.session_id, each.method) == (request.session_id, "session/prompt"))
        if frame.id is msgspec.UNSET:
            if request.method == "$/cancel_request":
                self._cancel(lambda each: each.id == request.param("requestId", object))
        elif request.method not in self._methods:
            self._peer.respond(frame.id, RpcError(METHOD_NOT_FOUND, f"There is no method {frame.method!r:.100}."))
        elif len(self._open) >= MAX_OPEN_REQUESTS:
            self._peer.respond(frame.id, RpcError(INVALID_REQUEST, f"{MAX_OPEN_REQUESTS:,} requests are open already."))
        else:
            self._start(request)

    def close(self) -> None:
        requests, deadline = self._open.copy(), time.monotonic() + CLOSING_SECONDS
        self._cancel(lambda _: True)
        for request in requests:
            request.done.wait(deadline - time.monotonic())

    def _cancel(self, chosen: Callable[[RpcRequest], bool]) -> None:
        """The latest first, or a queued turn could begin as the running one ends."""
        for request in filter(chosen, reversed(self._open.copy())):
            request.cancel.cancel()

    def _start(self, request: RpcRequest) -> None:
        request.earlier = [
            other
            for other in self._open.copy()
            if other.method == "initialize" or (request.session_id and other.session_id == request.session_id)
        ]
        self._open[request] = None
        threading.Thread(target=self._serve, args=(request,), name=request.method, daemon=True).start()

    def _serve(self, request: RpcRequest) -> None:
        try:
            for earlier in request.earlier:
                earlier.under_way.wait()
            self._peer.respond(request.id, self._outcome(request))
            request.afterwards()
        finally:
            del self._open[request]
            request.earlier = []
            request.under_way.set()
            request.done.set()

    def _outcome(self, request: RpcRequest) -> object:
        try:
            return self._methods[request.method](request) or {}
        except RpcError as error:
            return error
        except Cancelled:
            return RpcError(REQUEST_CANCELLED, "The request was cancelled.")
        except (TreadleError, OSError) as error:
            return RpcError(INVALID_PARAMS if isinstance(error, ConfigError) else INTERNAL_ERROR, str(error))
        except Exception as error:
            traceback.print_exc()
            return RpcError(INTERNAL_ERROR, f"Treadle failed unexpectedly: {error!r}. Please report its stderr.")
