"""The wire between a thread and its clients: one connection a command, and one JSON object a line.

The client sends a `Request`. The thread sends any number of items, then a result or an error. Closing the connection
cancels the command. The two frames never change, so that any two versions can tell that they differ.
"""

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Self, get_origin

import msgspec
from msgspec import Raw, Struct

from treadle.base.version import __version__
from treadle.kernel.cancel import CancelToken, PendingAnswer
from treadle.kernel.errors import HostGone, TreadleError
from treadle.kernel.messages import encodable, map_strings

GONE = "The thread's process has ended. `treadle ps` shows the thread's state."


class Request(Struct, frozen=True):
    version: str
    command: str
    kwargs: dict[str, Any] = {}

    def require_same_version(self) -> None:
        if self.version != __version__:
            raise TreadleError(
                f"This thread runs in Treadle {__version__}, and this is Treadle {self.version}. Let the thread "
                "finish, or end it with `treadle stop`. It then goes on in this version."
            )


class Response(Struct, frozen=True):
    kind: Literal["item", "result", "error"]
    value: Raw


class Connection:
    """Either end of one command."""

    def __init__(self, connected: socket.socket) -> None:
        self._socket, self._lines = connected, connected.makefile("rb")

    def request(self, command: str, /, **kwargs: Any) -> None:
        line = _encode(map_strings(Request(__version__, command, kwargs), encodable))
        with suppress(ConnectionError):  # reading the response says so
            self._socket.sendall(line + b"\n")

    def call(self, command: str, /, **kwargs: Any) -> Any:
        self.request(command, **kwargs)
        return self.result()

    def items(self, kind: Any) -> Iterator[Any]:
        """The items, as values of `kind`."""
        decode = msgspec.json.Decoder(kind, dec_hook=_revive).decode
        while (response := self._response()).kind == "item":
            yield decode(response.value)

    def result(self, kind: Any = Any, show: Callable[[Any], object] = lambda _: None) -> Any:
        """The result, as a value of `kind`, after `show` has had each item."""
        while (response := self._response()).kind == "item":
            show(msgspec.json.decode(response.value))
        return msgspec.json.decode(response.value, type=kind, dec_hook=_revive)

    def receive(self) -> Request | None:
        """The request, or None from a caller that only wanted to know whether anyone listens."""
        return msgspec.json.decode(line, type=Request) if (line := self._line()) else None

    def send(self, kind: Literal["item", "result", "error"], *values: object) -> None:
        self._socket.sendall(b"".join(_encode(Response(kind, Raw(_encode(value)))) + b"\n" for value in values))

    def fail(self, error: Exception) -> None:
        """Send an error with its classes and attributes, so that the client raises the same."""
        said = str(error) if isinstance(error, TreadleError | OSError) else f"{type(error).__name__}: {error}"
        with suppress(OSError):
            self.send("error", ([kind.__name__ for kind in type(error).__mro__], encodable(said), vars(error)))

    def wait_until_closed(self, closed: CancelToken | None = None) -> None:
        with suppress(OSError):
            while self._socket.recv(4096):
                pass
        if closed:
            closed.cancel()

    @property
    def hung_up(self) -> bool:
        """Whether the other end has closed, though no worker may have noticed yet."""
        try:
            return not self._socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except OSError as error:
            return not isinstance(error, BlockingIOError)

    def hang_up(self) -> None:
        """End the connection from any worker, and wake whoever reads it."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.hang_up()
        self._lines.close()
        self._socket.close()

    def _response(self) -> Response:
        if not (line := self._line()):
            raise HostGone(GONE)
        if (response := msgspec.json.decode(line, type=Response)).kind == "error":
            raise _error_of(*msgspec.json.decode(response.value))
        return response

    def _line(self) -> bytes:
        with suppress(ConnectionError):
            if (line := self._lines.readline()).endswith(b"\n"):
                return line
        return b""


def converted(value: Any, kind: Any) -> Any:
    return msgspec.convert(value, kind, dec_hook=_revive)


def _encode(value: object) -> bytes:
    """What cannot travel, such as a pending answer, is null."""
    return msgspec.json.encode(value, enc_hook=lambda part: os.fspath(part) if isinstance(part, os.PathLike) else None)


def _revive(kind: Any, value: Any) -> object:
    return PendingAnswer() if (get_origin(kind) or kind) is PendingAnswer else Path(value)


def _error_of(names: list[str], message: str, attributes: dict[str, Any]) -> TreadleError:
    known = {kind.__name__: kind for kind in _kinds(TreadleError)}
    error = Exception.__new__(next((known[name] for name in names if name in known), TreadleError), message)
    vars(error).update(attributes)
    return error


def _kinds(base: type[TreadleError]) -> Iterator[type[TreadleError]]:
    yield base
    for kind in base.__subclasses__():
        yield from _kinds(kind)
