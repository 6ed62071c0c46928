"""The library for asyncio programs. It only moves the blocking calls off the event loop."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from functools import partial
from typing import Any, Self

from treadle.api.agent import Agent
from treadle.api.thread import Images, Thread, log_warning
from treadle.kernel.events import Event, TurnFinished


class AsyncThread:
    """`sync` is the same thread. Call what never blocks on it directly, and the rest through `asyncio.to_thread`."""

    def __init__(self, thread: Thread) -> None:
        self.sync = thread
        self.id = thread.id
        self.steer = thread.steer
        self.cancel = thread.cancel

    async def run(self, prompt: str = "", *, images: Images = (), output: Any = None) -> TurnFinished:
        """Run a turn to its end. Cancelling the task cancels the turn."""
        async with aclosing(self.stream(prompt, images=images, output=output)) as events:
            async for event in events:
                log_warning(event)
        assert isinstance(event, TurnFinished)
        return event

    async def stream(self, prompt: str = "", *, images: Images = (), output: Any = None) -> AsyncGenerator[Event, None]:
        """Run a turn, and yield its events. A waiting turn occupies no executor, so hundreds can run at once."""
        loop, arrived = asyncio.get_running_loop(), asyncio.Event()
        turn, events = self.sync.follow(prompt, images, output, wake=lambda: loop.call_soon_threadsafe(arrived.set))
        finished = False
        try:
            with events:
                while not finished:
                    if events.unread:
                        finished = isinstance(event := next(events), TurnFinished)
                        yield event
                    else:
                        await arrived.wait()
                        arrived.clear()
        finally:
            if not finished:
                turn.cancel.cancel()
                await asyncio.to_thread(turn.wait)


class AsyncAgent:
    """Takes the arguments of `Agent`, which `sync` holds. Async tools and callbacks run on the caller's loop."""

    def __init__(self, *args: Any, **options: Any) -> None:
        self.sync = Agent(*args, **options)

    async def thread(self, **options: Any) -> AsyncThread:
        return await self._open(partial(self.sync.thread, **options))

    async def resume(self, thread_id: str | None = None, **options: Any) -> AsyncThread:
        return await self._open(partial(self.sync.resume, thread_id, **options))

    async def close(self) -> None:
        await asyncio.to_thread(self.sync.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _open(self, opener: Callable[[], Thread]) -> AsyncThread:
        self.sync.loop = asyncio.get_running_loop()
        return AsyncThread(await asyncio.to_thread(opener))
