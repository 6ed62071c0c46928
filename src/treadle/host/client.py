"""A thread's client. It is the same whether the thread runs in a host, in an `exec`, or in this very process."""

import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Self, get_type_hints

from msgspec.structs import replace

from treadle.api.serving.commands import TABLE, Commands, ThreadSnapshot
from treadle.api.serving.listener import Listener
from treadle.api.serving.protocol import Connection
from treadle.api.thread import Thread
from treadle.kernel.cancel import CancelToken, PendingAnswer
from treadle.kernel.errors import HostGone, PromptClosedError
from treadle.kernel.events import ApprovalRequested, Event, Prompt, PromptClosed, QuestionAsked

Update = tuple[int, ThreadSnapshot | Event]


class ThreadClient(Commands):
    """One thread's commands and events, for any worker. Its host stays until the client is closed.

    A command raises what it raised in the thread, or `HostGone`.
    """

    def __init__(self, id: str, connect: Callable[[], Connection], held: ExitStack) -> None:
        self.id, self._connect, self._held = id, connect, held
        self._closed = CancelToken()

    @classmethod
    def of(cls, thread: Thread) -> Self:
        """A client of a thread of this process, which may be ephemeral."""
        server = thread.feature(Listener).server

        def connect() -> Connection:
            near, far = socket.socketpair()
            server.serve(far.detach(), owner=True)
            return Connection(near)

        return cls(thread.id, connect, ExitStack())

    def watch(self, cancel: CancelToken | None = None) -> Iterator[Update]:
        """A snapshot, then each event after it with its number, until the thread or the client closes, or a cancel.

        A reader that falls behind gets a new snapshot in place of what it missed, and so does every one after an undo.
        """
        prompts: dict[str, Prompt] = {}

        def answerable(prompt: Prompt) -> Prompt:
            return prompts.setdefault(prompt.prompt_id, replace(prompt, reply=_RemoteAnswer(self, prompt.prompt_id)))

        with self._connection(cancel := cancel or CancelToken()) as connection:
            connection.request("watch")
            try:
                for number, update in connection.items(Update):
                    match update:
                        case ThreadSnapshot():
                            update = replace(update, prompts=tuple(map(answerable, update.prompts)))
                            for missed in prompts.keys() - {prompt.prompt_id for prompt in update.prompts}:
                                prompts.pop(missed).reply.close()
                        case ApprovalRequested() | QuestionAsked():
                            update = answerable(update)
                        case PromptClosed() if update.prompt_id in prompts:
                            prompts.pop(update.prompt_id).reply.close()
                    yield number, update
            except HostGone:
                if not (cancel.cancelled or self._closed.cancelled):
                    raise

    def close(self) -> None:
        """Detach. The thread goes on."""
        self._closed.cancel()
        self._held.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, name: str, arguments: dict[str, Any]) -> Any:
        cancel, show = arguments.pop("cancel", None) or CancelToken(), arguments.pop("show", None)
        with self._connection(cancel) as connection:
            connection.request(name, **arguments)
            try:
                return connection.result(get_type_hints(TABLE[name][0])["return"], show or (lambda _: None))
            except HostGone:
                cancel.check()
                if name != "stop":  # a host may be gone before it can say that it is going
                    raise

    @contextmanager
    def _connection(self, cancel: CancelToken) -> Iterator[Connection]:
        with self._connect() as made, cancel.on_cancel(made.hang_up), self._closed.on_cancel(made.hang_up):
            yield made


class _RemoteAnswer(PendingAnswer[Any]):
    """The `reply` of a prompt that a client has received. It closes when anyone answers."""

    def __init__(self, client: ThreadClient, prompt_id: str) -> None:
        super().__init__()
        self._client, self._prompt_id = client, prompt_id

    def send(self, answer: Any) -> bool:
        first = False
        with suppress(PromptClosedError):
            self._client.answer(self._prompt_id, answer)
            first = True
        self.close()
        return first
