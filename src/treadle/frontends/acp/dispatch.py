"""Gives each request a worker. Those about one session take effect in the order they came; a cancel never waits."""

import threading
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import msgspec

from treadle import Cancelled, CancelToken, ConfigError, TreadleError
from treadle.base.jsonrpc import (
    INTERNAL_ERROR,
    INVALID_PARAMS,
    INVALID_REQUEST,
    METHOD_NOT_FOUND,
    Frame,
    Id,
    Peer,
    RpcError,
)
from treadle.frontends.acp.inbound import AboutRequest, AboutSession

T = TypeVar("T")
AUTH_REQUIRED, NOT_FOUND, REQUEST_CANCELLED = -32000, -32002, -32800
MOST_OPEN = 2_000
LAST_WORDS = 2.0
"""Seconds in which open requests may still be answered, once the client's input has ended."""


class Request:
    def __init__(self, id: Id, method: str, params: Any) -> None:
        self.id, self.method, self._params = id, method, params
        self.session_id = params.get("sessionId") if isinstance(params, dict) else None
        self.cancel = CancelToken()
        self.earlier: list[Request] = []
        """The requests that were open when it came, and that it must not overtake."""
        self.under_way = threading.Event()
        """Lets later requests go ahead. A long request sets it before it is done."""
        self.done = threading.Event()
        self.afterwards: Callable[[], object] = lambda: None
        """Called once the response is sent."""

    def params(self, kind: type[T]) -> T:
        try:
            return msgspec.convert({} if self._params is None else self._params, kind)
        except msgspec.ValidationError as error:
            raise RpcError(INVALID_PARAMS, f"The parameters of {self.method} are wrong: {error}") from None

    def end_earlier(self) -> None:
        for earlier in reversed(self.earlier):
            earlier.cancel.cancel()
        for earlier in self.earlier:
            earlier.done.wait()


Method = Callable[[Request], object]


class Dispatcher:
    def __init__(self, peer: Peer, methods: Mapping[str, Method]) -> None:
        self._peer, self._methods = peer, methods
        self._open: dict[Request, None] = {}
        """Oldest first. Other workers remove from it, so it is copied before it is read."""

    def take(self, frame: Frame) -> None:
        if frame.id is msgspec.UNSET:
            with suppress(RpcError):  # a notification cannot be answered
                self._notice(Request(None, frame.method or "", frame.params))
        elif not frame.method or frame.method not in self._methods:
            self._peer.respond(frame.id, RpcError(METHOD_NOT_FOUND, f"There is no method {frame.method!r:.100}."))
        elif len(self._open) >= MOST_OPEN:
            self._peer.respond(frame.id, RpcError(INVALID_REQUEST, f"{MOST_OPEN:,} requests are open already."))
        else:
            self._start(Request(frame.id, frame.method, frame.params))

    def close(self) -> None:
        requests, deadline = self._open.copy(), time.monotonic() + LAST_WORDS
        for request in reversed(requests):
            request.cancel.cancel()
        for request in requests:
            request.done.wait(deadline - time.monotonic())

    def _notice(self, notification: Request) -> None:
        if notification.method == "session/cancel":
            self._cancel_prompts(notification.params(AboutSession).session_id)
        elif notification.method == "$/cancel_request":
            id = notification.params(AboutRequest).request_id
            for request in self._open.copy():
                if request.id == id:
                    request.cancel.cancel()

    def _cancel_prompts(self, session_id: object) -> None:
        """The latest first, or a queued turn could begin as the running one ends."""
        for request in reversed(self._open.copy()):
            if request.session_id == session_id and request.method == "session/prompt":
                request.cancel.cancel()

    def _start(self, request: Request) -> None:
        if request.method in ("session/close", "session/delete"):
            self._cancel_prompts(request.session_id)
        request.earlier = [
            other
            for other in self._open.copy()
            if other.method == "initialize" or (request.session_id and other.session_id == request.session_id)
        ]
        self._open[request] = None
        threading.Thread(target=self._serve, args=(request,), name=request.method, daemon=True).start()

    def _serve(self, request: Request) -> None:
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

    def _outcome(self, request: Request) -> object:
        try:
            return self._methods[request.method](request)
        except RpcError as error:
            return error
        except Cancelled:
            return RpcError(REQUEST_CANCELLED, "The request was cancelled.")
        except (TreadleError, OSError) as error:
            return RpcError(INVALID_PARAMS if isinstance(error, ConfigError) else INTERNAL_ERROR, str(error))
        except Exception as error:
            traceback.print_exc()
            return RpcError(INTERNAL_ERROR, f"Treadle failed unexpectedly: {error!r}. Please report its stderr.")
