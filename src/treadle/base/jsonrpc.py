"""One end of a JSON-RPC 2.0 conversation, for editors and language servers. Its owner frames and carries the bytes."""

import re
import threading
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from queue import Empty, SimpleQueue
from typing import Any

import msgspec
from msgspec import UNSET, Struct, UnsetType

from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import TreadleError

PARSE_ERROR, INVALID_REQUEST, METHOD_NOT_FOUND, INVALID_PARAMS, INTERNAL_ERROR = -32700, -32600, -32601, -32602, -32603
Id = int | str | None


class RpcError(TreadleError):
    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


class _Error(Struct):
    code: int = INTERNAL_ERROR
    message: str = "No reason was given."


class Frame(Struct):
    """A request, a notification (which has no `id`) or a response (which has no `method`)."""

    id: Id | UnsetType = UNSET
    method: str | None = None
    params: Any = None
    result: Any = UNSET
    error: _Error | None = None


def whole_characters(json: bytes) -> bytes:
    """The JSON with lone surrogates replaced. JavaScript can cut an emoji in two, which strict parsers refuse."""
    escapes = rb"(?i)\\(?:\\|ud[89ab]..\\ud[c-f]..|(ud[89a-f]..))"
    return re.sub(escapes, lambda found: rb"\ufffd" if found[1] else found[0], json)


class Peer:
    """One end of a conversation. Any worker may send. One worker passes what arrives to `receive`.

    `withdraw` is given the id of a request that nothing waits for any longer. Each protocol says that in its own way.
    """

    def __init__(self, send: Callable[[bytes], object], withdraw: Callable[[int], object] = lambda _: None) -> None:
        self._send_bytes, self._withdraw = send, withdraw
        self._sending = threading.Lock()
        self._ids = count(1)
        self._waiting: dict[Id | UnsetType, Callable[[Frame], object]] = {}
        self._closed = False

    def notify(self, method: str, params: object) -> None:
        self._send(method=method, params=params)

    def respond(self, id: Id, result: object) -> None:
        """Answer a request. `result` may be an `RpcError`."""
        if isinstance(result, RpcError):
            self._send(id=id, error=_Error(result.code, str(result)))
        else:
            self._send(id=id, result=result)

    def ask(self, method: str, params: object, on_response: Callable[[Frame], object]) -> int:
        """Send a request without waiting. If the other end goes away, the response is an error."""
        self._waiting[id := next(self._ids)] = on_response
        self._send(id=id, method=method, params=params)
        if self._closed:
            self.close()
        return id

    def request(self, method: str, params: object, cancel: CancelToken, seconds: float | None = None) -> Any:
        """The result of a request, or `RpcError`."""
        responses = SimpleQueue[Frame]()
        id = self.ask(method, params, responses.put)
        try:
            with cancel.on_cancel(lambda: responses.put(Frame())):
                response = responses.get(timeout=seconds)
        except Empty:
            raise RpcError(INTERNAL_ERROR, f"No answer to {method} came within {seconds:g} s.") from None
        finally:
            self.abandon(id)
        cancel.check()
        if error := response.error:
            raise RpcError(error.code, error.message)
        return response.result

    def abandon(self, id: int) -> None:
        if self._waiting.pop(id, None):
            self._withdraw(id)

    def receive(self, data: bytes) -> Frame | None:
        """Take in one message. Returns it if it is a request or notification, which the owner must serve."""
        try:
            frame = msgspec.json.decode(whole_characters(data), type=Frame)
        except msgspec.ValidationError as error:
            self.respond(None, RpcError(INVALID_REQUEST, f"Not a JSON-RPC message: {error}"))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            self.respond(None, RpcError(PARSE_ERROR, f"Not JSON: {error}"))
        else:
            if frame.method is not None:
                return frame
            if frame.result is UNSET and not frame.error:
                id = None if isinstance(frame.id, UnsetType) else frame.id
                self.respond(id, RpcError(INVALID_REQUEST, "No method is named."))
            elif on_response := self._waiting.pop(frame.id, None):
                on_response(frame)
        return None

    def close(self) -> None:
        """Fail every open request, since the other end has gone."""
        self._closed = True
        with suppress(KeyError):
            while True:
                self._waiting.popitem()[1](Frame(error=_Error(INTERNAL_ERROR, "The connection is closed.")))

    def _send(self, **fields: object) -> None:
        data = msgspec.json.encode({"jsonrpc": "2.0", **fields})
        try:
            with self._sending:
                self._send_bytes(data)
        except OSError:
            self.close()
