"""Serves a thread's connections, each on a worker of its own, and knows when a host is no longer needed."""

import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, get_type_hints

from msgspec import ValidationError

from treadle.api.serving.commands import TABLE, Commands, ThreadSnapshot
from treadle.api.serving.feed import Feed, Moment
from treadle.api.serving.protocol import Connection, Request, converted
from treadle.api.thread import Thread
from treadle.journal.status import AWAITED
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import Cancelled, ConfigError, JournalError
from treadle.kernel.events import ReasoningDelta, TextDelta, ToolStarted
from treadle.kernel.state import Slot, State
from treadle.runtime.thread import ThreadContext

SNAPSHOT_MESSAGES = 100
GATHER_SECONDS, FLOOD = 0.025, 64
"""Streamed text is gathered for a moment, since waking a client for each word costs more than all else. A flood of
this many events at once is not, or the client would fall behind."""
DELTAS = TextDelta, ReasoningDelta
SEEN = Slot[tuple[int, float]]("seen", tuple[int, float], (0, 0), survives_undo=True)


class Server:
    """Besides the `Commands`, it serves three requests that are about the connection: `attach`, `watch` and `wait`."""

    def __init__(self, thread: Thread, context: ThreadContext) -> None:
        self._thread, self._context, self._engine = thread, context, context.engine
        self._feed = thread.feature(Feed)
        self._commands = {owner: Commands(thread, owner=owner or context.agent.hosted) for owner in (False, True)}
        self._clients: set[Connection] = set()

    def serve(self, descriptor: int, *, owner: bool = False) -> None:
        """Serve a connection, and return at once. The `owner` is the process that opened the thread."""
        connection, commands = Connection(socket.socket(fileno=descriptor)), self._commands[owner]
        threading.Thread(target=self._serve, args=(connection, commands), name="client", daemon=True).start()

    def attach(self, connection: Connection) -> None:
        """Say the thread's id, and keep its host for as long as the connection lasts."""
        with self._counted(connection), suppress(OSError):
            connection.send("result", self._thread.id)
            connection.wait_until_closed()

    def wait_until_unneeded(self) -> None:
        """Block until no client is attached, nothing runs, and any turn only waits for a person."""
        while True:
            self._wait_for(lambda: not self._clients and (self._idle or (self._asking and self._engine.only_waits)))
            if not (workers := self._engine.lasting_workers()):
                return
            workers[0].join()

    def release(self) -> bool:
        """Close the thread if it is still unneeded, and leave its prompts open."""
        if self._clients or self._engine.lasting_workers() or not (self._idle or self._engine.suspend()):
            return False
        self._thread.close()
        return True

    def wait_until_closed(self) -> None:
        self._wait_for(lambda: False)

    def _serve(self, connection: Connection, commands: Commands) -> None:
        with connection:
            try:
                if not (request := connection.receive()):
                    return
                if request.command != "stop":  # which is the remedy
                    request.require_same_version()
                match request.command:
                    case "attach":
                        self.attach(connection)
                    case "wait":
                        self._reply(connection, self._wait(_cancelled_by(connection)))
                    case "watch":
                        with self._counted(connection):
                            self._watch(connection)
                    case _:
                        with self._counted(connection):
                            self._reply(connection, _run(commands, request, connection))
            except Cancelled:
                pass
            except Exception as error:
                connection.fail(error)

    def _reply(self, connection: Connection, result: object) -> None:
        """A host whose thread has closed answers by exiting, so that whoever stops or awaits it finds it gone."""
        if self._feed.closed and self._context.agent.hosted:
            threading.Event().wait()
        connection.send("result", result)

    def _watch(self, connection: Connection) -> None:
        seen = None
        try:
            for update in self._feed.follow(cancel := _cancelled_by(connection)):
                state = self._thread.state
                if isinstance(update, Moment):
                    connection.send("item", (update.number, self._snapshot(update)))
                    self._context.announce()
                else:
                    connection.send("item", *update)
                seen = state  # only what reached the client, since its leaving may be noticed a step later
                if not isinstance(update, Moment) and len(update) < FLOOD and isinstance(update[-1][1], DELTAS):
                    cancel.sleep(GATHER_SECONDS)
        finally:
            self._mark_seen(seen)
        connection.send("result", None)

    def _snapshot(self, moment: Moment) -> ThreadSnapshot:
        earlier = max(0, len(moment.messages) - SNAPSHOT_MESSAGES)
        while earlier and moment.messages[earlier].role == "tool":  # a result needs its call
            earlier -= 1
        history = tuple(self._thread.recall(moment.messages[earlier:]))
        known = {event.id for event in history if isinstance(event, ToolStarted)}  # those that a new host carries on
        step = tuple(event for event in moment.step if not (isinstance(event, ToolStarted) and event.id in known))
        view, queued = self._commands[True].view(), self._thread.state.queued
        seen, began = self._context.get(SEEN), self._feed.began
        return ThreadSnapshot(view, moment.turn, earlier, history, step, moment.prompts, queued, seen, began)

    def _wait(self, cancel: CancelToken) -> bool:
        """Block until the thread is idle or needs a person, and say whether it is idle. Or until its host leaves."""

        def settled() -> bool:
            attached = any(not client.hung_up for client in self._clients)
            stays = attached or self._engine.lasting_workers() or not self._context.agent.hosted
            busy = self._asking and not self._engine.state.rests_on_prompts
            return bool(busy or (stays and (self._asking or (self._idle and not self._context.get(AWAITED)))))

        self._wait_for(settled, cancel)
        return self._idle

    @property
    def _idle(self) -> bool:
        return not (self._feed.turn or self._engine.current)

    @property
    def _asking(self) -> bool:
        """Whether a prompt is open, and every listener has heard of each."""
        prompts = self._engine.prompts.open()
        return bool(prompts) and all(prompt.prompt_id in self._feed.prompts for prompt in prompts)

    def _wait_for(self, condition: Callable[[], object], cancel: CancelToken | None = None) -> None:
        cancel = cancel or CancelToken()
        with cancel.holding(self._feed.changed):
            self._feed.changed.wait_for(lambda: self._feed.closed or cancel.cancelled or condition())
        cancel.check()

    def _mark_seen(self, state: State | None) -> None:
        if state and state.steps and self._context.agent.hosted and not self._feed.closed:
            with suppress(JournalError):
                self._context.set(SEEN, (state.steps, state.usage.cost or 0))

    @contextmanager
    def _counted(self, client: Connection) -> Iterator[None]:
        self._count(self._clients.add, client)
        try:
            with self._engine.awake():
                yield
        finally:
            self._count(self._clients.remove, client)

    def _count(self, change: Callable[[Connection], None], client: Connection) -> None:
        with self._feed.changed:
            change(client)
            self._feed.changed.notify_all()


def _run(commands: Commands, request: Request, connection: Connection) -> Any:
    if request.command not in TABLE:
        raise ConfigError(f"A thread has no command `{request.command}`.")
    types = get_type_hints(TABLE[request.command][0])
    try:
        arguments = {name: converted(value, types.get(name, Any)) for name, value in request.kwargs.items()}
    except ValidationError as error:
        raise ConfigError(f"An argument of `{request.command}` is wrong: {error}") from None
    if "cancel" in types:
        arguments["cancel"] = _cancelled_by(connection)
    if "show" in types:
        arguments["show"] = partial(_show, connection)
    return commands._call(request.command, arguments)


def _show(connection: Connection, text: str) -> None:
    with suppress(OSError):  # the command is being cancelled
        connection.send("item", text)


def _cancelled_by(connection: Connection) -> CancelToken:
    cancel = CancelToken()
    threading.Thread(target=connection.wait_until_closed, args=(cancel,), name="client's end", daemon=True).start()
    return cancel
