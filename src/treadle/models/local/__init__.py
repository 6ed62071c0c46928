"""Runs an open model on this machine, with llama.cpp. Only the engine's process imports the `local` extra."""

from collections.abc import Iterator
from typing import Protocol

from treadle.kernel.cancel import CancelToken

NAME = "local"
DEFAULT_MODEL = "smollm3"
WINDOW = 8_192


class EngineProcess(Protocol):
    """The engine's running process, with a pipe to its input."""

    @property
    def alive(self) -> bool: ...

    def write(self, data: bytes) -> None: ...

    def output(self, cancel: CancelToken) -> Iterator[bytes]: ...

    def wait(self) -> int | None: ...

    def close(self) -> None: ...


class Spawn(Protocol):
    """Starts the engine's process, outside the sandbox."""

    def __call__(self, command: list[str], *, stdin: bool) -> EngineProcess: ...
