"""The library for asyncio programs. It only moves the blocking calls off the event loop."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import aclosing
from functools import wraps
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

from treadle.api.agent import Agent
from treadle.api.thread import BaseThread, Images, Thread, log_warning
from treadle.kernel.bus import Subscription
from treadle.kernel.events import Event, TurnFinished
from treadle.kernel.turn import Turn

P = ParamSpec("P")
T = TypeVar("T")


def _off_loop(
    method: Callable[Concatenate[Thread, P], T],
) -> Callable[Concatenate[AsyncThread, P], Coroutine[Any, Any, T]]:
    """A blocking method of `Thread`, as an async one with the same signature."""

    @wraps(method)
    async def run(thread: AsyncThread, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await asyncio.to_thread(method, thread.sync, *args, **kwargs)

    return run


class AsyncSubscription:
    """Events in order, for `async for`. Waiting for one occupies no executor, so hundreds can wait at once."""

    def __init__(self, subscribe: Callable[[Callable[[], object]], Subscription]) -> None:
        loop, self._arrived = asyncio.get_running_loop(), asyncio.Event()
        self._events = subscribe(lambda: loop.is_closed() or loop.call_soon_threadsafe(self._arrived.set))
        self.close = self._events.close

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        while not (self._events.unread or self._events.closed):
            await self._arrived.wait()
            self._arrived.clear()
        if event := next(self._events, None):
            return event
        raise StopAsyncIteration

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncTurn(Generic[T]):
    """A turn that has been queued."""

    def __init__(self, turn: Turn[T]) -> None:
        self.sync, self.id, self.cancel = turn, turn.id, turn.cancel

    async def wait(self) -> TurnFinished[T]:
        return await asyncio.to_thread(self.sync.wait)


class AsyncThread(BaseThread):
    """A `Thread` whose blocking methods are async. `sync` is the same thread, blocking."""

    def __init__(self, thread: Thread) -> None:
        super().__init__(thread.agent, thread._context)
        self.sync = thread

    configure = _off_loop(Thread.configure)
    answer = _off_loop(Thread.answer)
    go_on = _off_loop(Thread.go_on)
    check = _off_loop(Thread.check)
    rename = _off_loop(Thread.rename)
    undo = _off_loop(Thread.undo)
    redo = _off_loop(Thread.redo)
    diff = _off_loop(Thread.diff)
    close = _off_loop(Thread.close)

    @overload
    async def run(self, prompt: str = "", *, images: Images = (), output: type[T]) -> TurnFinished[T]: ...

    @overload
    async def run(self, prompt: str = "", *, images: Images = (), output: Any = None) -> TurnFinished[Any]: ...

    async def run(self, prompt: str = "", *, images: Images = (), output: Any = None) -> TurnFinished:
        """Run a turn to its end. Cancelling the task cancels the turn."""
        async with aclosing(self.stream(prompt, images=images, output=output)) as events:
            async for event in events:
                log_warning(event)
        assert isinstance(event, TurnFinished)
        return event

    async def stream(self, prompt: str = "", *, images: Images = (), output: Any = None) -> AsyncGenerator[Event, None]:
        """Run a turn, and yield its events. Leaving early cancels it."""
        turn, finished = self.sync._turn(prompt, images, output), False
        with AsyncSubscription(lambda wake: self.sync._follow(turn, wake)) as events:
            try:
                while not finished:
                    finished = isinstance(event := await anext(events), TurnFinished)
                    yield event
            finally:
                if not finished:
                    events.close()
                    turn.cancel.cancel()
                    await asyncio.to_thread(turn.wait)

    def send(
        self,
        prompt: str = "",
        *,
        images: Images = (),
        output: type[T] | dict[str, Any] | None = None,
        interrupt: bool = False,
    ) -> AsyncTurn[T]:
        """Queue a turn, and return at once. With `interrupt`, the running turn ends after its current step."""
        return AsyncTurn(self.sync.send(prompt, images=images, output=output, interrupt=interrupt))

    def events(self) -> AsyncSubscription:
        """Every event from now on, across turns. Read it or close it: an unread backlog holds the model back."""
        return AsyncSubscription(self.sync.events)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _opening(
    method: Callable[Concatenate[Agent, P], Thread],
) -> Callable[Concatenate[AsyncAgent, P], Coroutine[Any, Any, AsyncThread]]:
    """A method of `Agent` that opens a thread, as an async one with the same signature."""

    @wraps(method)
    async def run(agent: AsyncAgent, /, *args: P.args, **kwargs: P.kwargs) -> AsyncThread:
        agent.sync.loop = asyncio.get_running_loop()
        return AsyncThread(await asyncio.to_thread(method, agent.sync, *args, **kwargs))

    return run


def _typed_as(_: Callable[Concatenate[Any, P], T]) -> Callable[[Any], Callable[Concatenate[Any, P], T]]:
    """A decorator that gives a method the signature of another."""
    return lambda method: method


class AsyncAgent:
    """An `Agent`, which `sync` holds, for asyncio. Async tools and callbacks run on the caller's loop."""

    @_typed_as(Agent.__init__)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.sync = Agent(*args, **kwargs)
        self.threads = self.sync.threads

    thread = _opening(Agent.thread)
    resume = _opening(Agent.resume)

    async def close(self) -> None:
        await asyncio.to_thread(self.sync.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
