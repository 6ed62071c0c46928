"""Runs a program's async tools and callbacks for the workers that wait for them."""

import asyncio
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import Cancelled

T = TypeVar("T")


class Coroutines:
    """One event loop for them all, the program's if it has one, so that they can share clients, locks and queues."""

    def __init__(self, loop: asyncio.AbstractEventLoop | None) -> None:
        self._loop = loop or asyncio.new_event_loop()
        self._closed = asyncio.Event()
        self._ours = not loop
        if self._ours:
            threading.Thread(target=self._serve, name="event loop", daemon=True).start()

    def run(self, coroutine: Coroutine[Any, Any, T], cancel: CancelToken) -> T:
        async def cancellable() -> T:
            task = asyncio.current_task()
            assert task
            try:
                with cancel.on_cancel(lambda: task.get_loop().call_soon_threadsafe(task.cancel)):
                    return await coroutine
            except asyncio.CancelledError:
                raise Cancelled from None
            except SystemExit as error:  # it would stop the loop
                raise RuntimeError(f"It called sys.exit({error.code!r}).") from None

        return asyncio.run_coroutine_threadsafe(cancellable(), self._loop).result()

    def close(self) -> None:
        if self._ours:
            self._loop.call_soon_threadsafe(self._closed.set)

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._closed.wait())
