"""One thread's worker. Commands come in as method calls from any worker, and events go out on the bus."""

import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import count

from treadle.kernel import events
from treadle.kernel.bus import Subscription
from treadle.kernel.cancel import CancelToken, WorkClock
from treadle.kernel.errors import Cancelled, ProviderError, SteerRefused, ThreadBusy, TreadleError
from treadle.kernel.hooks import Failure, ThreadConfig
from treadle.kernel.messages import Message
from treadle.kernel.prompts import Prompts
from treadle.kernel.provider import Chunk, Request
from treadle.kernel.recording import RecordedState
from treadle.kernel.state import Journal, State, recovery_records
from treadle.kernel.turn import Turn

MAX_QUEUED_MESSAGES = 100


class Engine(RecordedState):
    """One thread's worker, and its queue of turns. It does nothing until it is started.

    `_commands` guards only the queue. Nothing is emitted or written under it, so a listener may give any command.
    """

    config: ThreadConfig

    def __init__(self, id: str, journal: Journal, state: State, redact: Callable[[str], str], clock: WorkClock) -> None:
        super().__init__(journal, state, redact)
        self.id = id
        self.clock = clock
        self.prompts = Prompts(self)
        self.change_waits = threading.Event()
        """Set while a change waits for the next step."""
        self._activity: events.Activity = "idle"
        self._queue: deque[Turn] = deque()
        self._changes: deque[Callable[[], None]] = deque()
        self._commands = threading.Condition()
        self._changing = threading.RLock()
        self._resting = False
        self._closed = self._warm = False
        self.dormant = False
        """Whether it has given back its worker and descriptors, or is about to. Any use wakes it."""
        self.last_used, self._users = 0.0, 0
        self._worker: threading.Thread | None = None

    def start(self, config: ThreadConfig, on_use: Callable[[], object]) -> None:
        """`on_use` is called when it wakes, and when a turn has ended."""
        self.config, self._on_use, self.dormant = config, on_use, True
        self.wake()

    # Commands

    def submit(self, turn: Turn) -> Turn:
        """Queue a turn."""
        with self._commands:
            self._require_open()
            if len(self._queue) >= MAX_QUEUED_MESSAGES:
                raise ThreadBusy(f"{MAX_QUEUED_MESSAGES} messages are already waiting on this thread.")
            self._queue.append(turn)
            self._commands.notify()
        self.wake()
        return turn

    def subscribe_to(self, turn: Turn, wake: Callable[[], object] | None) -> Subscription:
        """The events of one turn alone, from before it is queued."""

        def is_its(event: events.Event) -> bool:
            return event.turn_id == turn.id if isinstance(event, events.TurnFinished) else self.turn in (None, turn)

        return self.bus.subscribe(is_its, wake)

    def withdraw(self, turn_id: str) -> bool:
        """Take back a turn that is still queued, and say whether it was."""
        with self._commands:
            if turn := next((turn for turn in self._queue if turn.id == turn_id), None):
                self._queue.remove(turn)
        if turn:
            self.unqueue(turn.id)
            turn.result.send(events.TurnFinished(turn.id, "cancelled"))
        return bool(turn)

    @property
    def only_waits(self) -> bool:
        """Whether the turn can only wait for a person, and the journal holds all that another process would need."""
        kept = {message.id for message in self.state.queued}
        return (
            self._activity == "running_tools"
            and self.state.rests_on_prompts
            and not self._changes
            and all(turn.id in kept and not turn.output for turn in self._queue.copy())
        )

    def suspend(self, *, regardless: bool = False) -> bool:
        """If the turn `only_waits`, or `regardless`, write nothing more, so that closing leaves its prompts open."""
        with self._journal_lock:
            self.suspended = self.suspended or regardless or self.only_waits
            return self.suspended

    def steer(self, message: Message, turn_id: str | None = None) -> None:
        """Add input to the running turn, for its next step."""
        turn = self.current
        if not message.items:
            raise SteerRefused("empty", "There is nothing to add: the input is empty.")
        if turn and turn_id not in (None, turn.id):
            raise SteerRefused("other_turn", f"The running turn is {turn.id}, not {turn_id}.")
        if turn and turn.kind != "chat":
            raise SteerRefused("not_steerable", f"A {turn.kind} takes no input. Send it as the next message.")
        if turn and turn.waiting_input >= MAX_QUEUED_MESSAGES:
            raise SteerRefused("full", f"{MAX_QUEUED_MESSAGES} messages are already waiting for the next step.")
        if not turn or not turn.offer(message):
            raise SteerRefused("idle", "No turn is running. Send the input as a new message.")

    def cancel(self, turn_id: str | None = None) -> bool:
        """Cancel the running turn and those that wait, or the one named. It says at once whether there was any."""
        turns = [turn for turn in (*self._queue.copy(), self.turn) if turn and turn_id in (None, turn.id)]
        for turn in turns:
            turn.cancel.cancel()
        return bool(turns)

    def change(self, action: Callable[[], None]) -> None:
        """Run `action` now if the thread is idle, and otherwise before its next step."""
        self._require_open()
        self._changes.append(action)
        self.change_waits.set()
        self._apply_if_idle()

    @contextmanager
    def at_rest(self) -> Iterator[None]:
        """Keep any turn from starting, and any setting from changing, during the block, as an undo needs."""
        with self._changing, self._commands:
            self._require_open()
            if self.current:
                raise ThreadBusy("A turn is running. Wait for it, or cancel it first.")
            if self._resting:
                raise ThreadBusy("An undo or another change to the files is under way. Wait for it.")
            self._resting = True
        try:
            self.hold_journal()
            yield
        finally:
            with self._commands:
                self._resting = False
                self._commands.notify()
            self._apply_if_idle()

    def shutdown(self) -> None:
        """Returns once all is closed, unless it is called on the thread's own worker, as by a listener."""
        with self._commands:
            first, self._closed = not self._closed, True
            self._commands.notify()
        self.cancel()
        if first and not self._worker:  # none can be started while the interpreter exits
            self._serve()
        elif self._worker and self._worker is not threading.current_thread():
            self._worker.join()

    @property
    def in_use(self) -> bool:
        return bool(self.current or self._resting or self._users or self._closed)

    def lasting_workers(self) -> list[threading.Thread]:
        return [worker for hooks in self.config.hooks for worker in hooks.lasting_workers() if worker.is_alive()]

    def release(self) -> None:
        """Go dormant, unless it is in use. Its own worker does that, so that no turn can begin halfway."""
        with self._commands:
            self.dormant |= not self.in_use
            self._commands.notify()

    def wake(self) -> None:
        with self._commands:
            if self._closed or not self.dormant:
                return
            if not self._worker:
                (worker := threading.Thread(target=self._serve, name=f"thread {self.id}", daemon=True)).start()
                self._worker = worker
            self.dormant, self.last_used = False, time.monotonic()
        self._on_use()

    @contextmanager
    def awake(self) -> Iterator[None]:
        """Keep the thread from going dormant during the block, which is work outside any turn."""
        with self._changing:
            self._users += 1
        try:
            self.wake()
            yield
        finally:
            with self._changing:
                self._users -= 1

    def _require_open(self) -> None:
        if self._closed:
            raise TreadleError("This thread is closed.")

    def _apply_if_idle(self) -> None:
        with self._changing:
            if not (self.turn or self._resting):
                self.apply_changes()

    # What turns, tools and hooks use

    @property
    def current(self) -> Turn | None:
        """The turn that runs, or is about to."""
        with self._commands:
            return self.turn or next(iter(self._queue), None)

    @property
    def status(self) -> events.Activity:
        return "waiting_for_user" if self.clock.open_prompts and self.turn else self._activity

    def show(self, activity: events.Activity) -> None:
        if activity != self._activity:
            self._activity = activity
            self.emit(events.StatusChanged(self.status))

    def send_request(self, request: Request, cancel: CancelToken) -> Generator[Chunk, None, None]:
        """The reply to a request, a step's or one on the side."""
        with closing(self.config.send_request(request, cancel)) as chunks:
            for chunk in chunks:
                self.warm_up()
                if isinstance(chunk, events.Preparing):
                    self.emit(chunk)
                cancel.check()
                yield chunk

    def side_request(self, request: Request, cancel: CancelToken) -> str:
        """Ask a model something on the side. It is budgeted and retried like a step, but leaves the history alone."""
        attempts = count(1)
        while True:
            try:
                return "".join(c.text for c in self.send_request(request, cancel) if isinstance(c, events.TextDelta))
            except ProviderError as error:
                self.retry(Failure(request, error, next(attempts), cancel))

    def retry(self, failure: Failure) -> None:
        """Return once a hook has made another attempt worthwhile. Otherwise raise the failure's error."""
        if not any(hooks.recover(failure) for hooks in self.config.hooks):
            raise failure.error

    def recover(self) -> None:
        """End a turn that a crash or a full disk left open."""
        if self.state.suspended:
            for prompt in self.prompts.forget_inherited():
                self.warn(f"The thread was waiting for an answer, and goes on without one: {prompt.subject}")
        for record in recovery_records(self.state):
            self.record(record)

    def apply_changes(self) -> None:
        with self._changing:
            self.change_waits.clear()
            while self._changes:
                self._changes.popleft()()

    def warm_up(self) -> None:
        def warm() -> None:
            for hooks in self.config.hooks:
                if not self._closed:
                    with suppress(Exception, Cancelled):  # the first real use meets the failure again, and reports it
                        hooks.warm_up()

        if not self._warm:
            self._warm = True
            threading.Thread(target=warm, name="warm-up", daemon=True).start()

    # The worker

    def _serve(self) -> None:
        while (turn := self._next_turn()) or not self._closed or self._queue:
            if not turn:
                if self._went_dormant():
                    return
                continue
            self.emit(events.TurnStarted(turn.id, turn.kind))
            result = turn.run()
            self.turn, self.last_used = None, time.monotonic()
            with self.warning_of_failure():
                self._apply_if_idle()
            self.show("idle")
            self.emit(result)
            turn.result.send(result)
            self._on_use()
        for hooks in reversed(self.config.hooks):
            with self.warning_of_failure():
                hooks.close()
        with self.warning_of_failure(), self._journal_lock:  # a call that was left behind may be writing
            self._journal_released = False
            self._journal.close()
        self.show("closed")
        self.bus.close()

    def _went_dormant(self) -> bool:
        """Give everything back, and say whether the worker may go too: the thread may have been woken meanwhile."""
        with self._changing:
            if self.dormant and not self.in_use:
                for hooks in reversed(self.config.hooks):
                    with self.warning_of_failure():
                        hooks.release()
                with self._journal_lock:
                    self._journal.close()
                    self._journal_released, self._warm = True, False
        with self._commands:
            if self.dormant and not (self._closed or self._queue):
                self._worker = None
            return not self._worker

    def _next_turn(self) -> Turn | None:
        with self._commands:
            self._commands.wait_for(lambda: (self._queue or self._closed or self.dormant) and not self._resting)
            # It becomes the running turn before it leaves the queue, so that a cancel always finds it.
            self.turn = next(iter(self._queue), None)
            return self.turn and self._queue.popleft()
