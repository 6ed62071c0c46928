"""Treadle's side of the engine. The model lives in a process of its own, where a crash costs only a request."""

import sys
import threading
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec

import msgspec

from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import ConfigError, ProviderError
from treadle.kernel.events import Preparing, TextDelta
from treadle.kernel.provider import Chunk, Request, Sent
from treadle.models.local import EngineProcess, Spawn
from treadle.models.local.link import Done, EngineOptions, EngineReport, EngineRequest, Failed, Ready
from treadle.models.text_calls import TextCallExtractor

ENGINE = (sys.executable, "-P", "-m", "treadle.models.local.engine")
"""The engine's command. `-P` keeps the project's files from being imported, since it runs outside the sandbox."""
MAX_LOG_BYTES = 500


def require_extra() -> None:
    if not all(map(find_spec, ("llama_cpp", "gguf", "huggingface_hub"))):
        raise ConfigError("A local model needs Treadle's `local` extra. In its checkout: pip install '.[local]'")


class LocalProvider:
    """One model, which answers one request at a time."""

    def __init__(self, start: EngineOptions, spawn: Spawn) -> None:
        self._start, self._spawn = start, spawn
        self._engine: _Engine | None = None
        self._busy = False
        self._freed = threading.Condition()

    def stream(self, request: Request, cancel: CancelToken) -> Generator[Chunk, None, None]:
        limit = request.max_output or request.model.max_output or self._start.window
        thinking = request.effort not in (None, "none", "minimal")
        ask = EngineRequest(
            request.system, tuple(request.messages), tuple(request.tools), limit, thinking, bool(request.output_schema)
        )
        extractor = TextCallExtractor(request.tools)
        with self._exclusively(cancel):
            engine = self._engine if self._engine and self._engine.process.alive else (yield from self._load(cancel))
            try:
                engine.ask(ask, cancel)
                yield Sent()
                while isinstance(report := engine.report(cancel), TextDelta):
                    yield from extractor.extract([report])
            finally:
                engine.interrupt()
        if isinstance(report, Failed):
            raise ProviderError(report.message, report.fault)
        assert isinstance(report, Done)
        yield from extractor.extract([report.end])

    def _load(self, cancel: CancelToken) -> Generator[Chunk, None, "_Engine"]:
        if self._engine:
            self._engine.process.close()
        self._engine = None
        engine = _Engine(self._spawn([*ENGINE, msgspec.json.encode(self._start).decode()], stdin=True))
        try:
            while not isinstance(report := engine.report(cancel), Ready):
                if isinstance(report, Failed):
                    raise ProviderError(report.message)
                if isinstance(report, Preparing):
                    yield report
        except BaseException:
            engine.process.close()
            raise
        self._engine = engine
        return engine

    @contextmanager
    def _exclusively(self, cancel: CancelToken) -> Iterator[None]:
        """Hold the engine. The wait for it can be cancelled."""
        with cancel.holding(self._freed):
            self._freed.wait_for(lambda: cancel.cancelled or not self._busy)
            cancel.check()
            self._busy = True
        try:
            yield
        finally:
            with self._freed:
                self._busy = False
                self._freed.notify_all()


class _Engine:
    """The requests to one engine's process, and its reports."""

    def __init__(self, process: EngineProcess) -> None:
        self.process = process
        self._unread = b""
        self._logged = b""
        self._answering = False

    def ask(self, ask: EngineRequest, cancel: CancelToken) -> None:
        while self._answering:  # what is left of an interrupted reply
            self.report(cancel)
        self._answering = True
        with suppress(BrokenPipeError):  # the next report says why
            self.process.write(msgspec.json.encode(ask) + b"\n")

    def interrupt(self) -> None:
        if self._answering:
            with suppress(OSError):
                self.process.write(b"\n")

    def report(self, cancel: CancelToken) -> EngineReport:
        while True:
            line = self._line(cancel)
            try:
                report: EngineReport = msgspec.json.decode(line, type=EngineReport)
            except (msgspec.DecodeError, UnicodeDecodeError):  # a library's own words
                self._logged = (self._logged.rstrip() + b"\n" + line)[-MAX_LOG_BYTES:]
            else:
                self._answering &= not isinstance(report, Done | Failed)
                return report

    def _line(self, cancel: CancelToken) -> bytes:
        while b"\n" not in self._unread:
            if not (data := next(self.process.output(cancel), b"")):
                said = (self._logged + self._unread).decode(errors="replace").rstrip()
                raise ProviderError(f"The local model's engine ended with code {self.process.wait()}.{said}")
            self._unread += data
        line, _, self._unread = self._unread.partition(b"\n")
        return line
