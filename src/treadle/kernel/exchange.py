"""The path of every model request, a step's or one on the side: hooks, the provider, then the account."""

from __future__ import annotations

import time
from collections.abc import Generator
from contextlib import closing
from itertools import count
from typing import TYPE_CHECKING

from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import ProviderError
from treadle.kernel.events import Preparing, TextDelta, UsageUpdated
from treadle.kernel.hooks import Failure
from treadle.kernel.provider import Chunk, ReplyEnd, Request
from treadle.kernel.state import UsageRecorded

if TYPE_CHECKING:
    from treadle.kernel.engine import Engine


def exchange(engine: Engine, request: Request, cancel: CancelToken) -> Generator[Chunk, None, None]:
    for hooks in engine.outfit.hooks:
        request = hooks.before_request(request, cancel)
    cancel.check()
    began = time.monotonic()
    with closing(request.model.provider.stream(request, cancel)) as chunks:
        for chunk in chunks:
            engine.warm_up()
            if isinstance(chunk, Preparing):
                engine.emit(chunk)
            elif isinstance(chunk, ReplyEnd):
                record_usage(engine, request, chunk, time.monotonic() - began)
            cancel.check()
            yield chunk


def record_usage(engine: Engine, request: Request, end: ReplyEnd, seconds: float) -> None:
    """Journal and announce what a request took."""
    model = request.model
    state = engine.record(
        UsageRecorded(model=model.id, purpose=request.purpose, usage=end.usage, seconds=round(seconds, 3))
    )
    window = model.window if request.purpose == "step" else engine.outfit.setup().model.window
    engine.emit(UsageUpdated(model.id, end.usage, state.usage, state.context_tokens, window, end.limits))


def recover(engine: Engine, failure: Failure) -> None:
    """Return once a hook has made another attempt worthwhile. Otherwise raise the failure's error."""
    if not any(hooks.recover(failure) for hooks in engine.outfit.hooks):
        raise failure.error


def side_request(engine: Engine, request: Request, cancel: CancelToken) -> str:
    """Ask a model something on the side. It is budgeted and retried like a step, but leaves the history alone."""
    attempts = count(1)
    while True:
        try:
            return "".join(chunk.text for chunk in exchange(engine, request, cancel) if isinstance(chunk, TextDelta))
        except ProviderError as error:
            recover(engine, Failure(request, error, next(attempts), cancel))
