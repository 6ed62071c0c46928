"""One thread's worker. Commands come in as method calls from any worker, and events go out on the bus."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from msgspec.structs import replace

from treadle.kernel.approvals import PendingAnswer, WorkClock
from treadle.kernel.bus import Bus
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import Cancelled, SteerRefused, ThreadBusy, TreadleError, TurnStopped
from treadle.kernel.events import Activity, Event, StatusChanged, TurnFinished, TurnStarted, Warned
from treadle.kernel.history import unanswered
from treadle.kernel.hooks import ThreadConfig
from treadle.kernel.messages import Message, Stop, new_id
from treadle.kernel.recovery import recovery_records
from treadle.kernel.state import Journal, Record, Snapshot, State, StateSet, TurnBegan, TurnEnded, UsageRecorded, apply
from treadle.kernel.turn import Turn

T = TypeVar("T")
MOST_QUEUED = 100


class Engine:
    """`_commands` guards only the queue. Nothing is emitted or written under it, so a listener may give any command."""

    def __init__(self, id: str, journal: Journal, state: State, outfit: ThreadConfig, clock: WorkClock) -> None:
        self.id = id
        self.state = state
        self.outfit = outfit
        self.clock = clock
        self.bus = Bus()
        self.emit = self.bus.emit
        self.turn: Turn | None = None
        self._activity: Activity = "idle"
        self._journal = journal
        self._journal_lock = threading.RLock()
        self._call_ids = _call_ids(state)
        self._queue: deque[Turn] = deque()
        self._changes: deque[Callable[[], None]] = deque()
        self._commands = threading.Condition()
        self._changing = threading.RLock()
        self._resting = False
        self._closed = self._warm = False
        self._worker = threading.Thread(target=self._serve, name=f"thread {id}", daemon=True)
        self._worker.start()

    # Commands

    def submit(self, turn: Turn) -> Turn:
        """Queue a turn."""
        with self._commands:
            self._require_open()
            if len(self._queue) >= MOST_QUEUED:
                raise ThreadBusy(f"{MOST_QUEUED} messages are already waiting on this thread.")
            self._queue.append(turn)
            self._commands.notify()
        return turn

    def steer(self, message: Message, turn_id: str | None = None) -> None:
        """Add input to the running turn, for its next step."""
        turn = self.current
        if not message.items:
            raise SteerRefused("empty", "There is nothing to add: the input is empty.")
        if turn and turn_id not in (None, turn.id):
            raise SteerRefused("other_turn", f"The running turn is {turn.id}, not {turn_id}.")
        if turn and turn.kind != "chat":
            raise SteerRefused("not_steerable", f"A {turn.kind} takes no input. Send it as the next message.")
        if turn and turn.waiting_input >= MOST_QUEUED:
            raise SteerRefused("full", f"{MOST_QUEUED} messages are already waiting for the next step.")
        if not turn or not turn.offer(message):
            raise SteerRefused("idle", "No turn is running. Send the input as a new message.")

    def cancel(self) -> None:
        """Cancel the running turn and those that wait. It returns at once."""
        for turn in filter(None, (*self._queue.copy(), self.turn)):
            turn.cancel.cancel()

    def change(self, action: Callable[[], None]) -> None:
        """Run `action` now if the thread is idle, and otherwise before its next step."""
        self._require_open()
        self._changes.append(action)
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
            yield
        finally:
            with self._commands:
                self._resting = False
                self._commands.notify()
            self._apply_if_idle()

    def shutdown(self) -> None:
        """Returns once all is closed, unless it is called on the thread's own worker, as by a listener."""
        with self._commands:
            self._closed = True
            self._commands.notify()
        self.cancel()
        if threading.current_thread() is not self._worker:
            self._worker.join()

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
    def status(self) -> Activity:
        return "waiting_for_user" if self.clock.open_prompts and self.turn else self._activity

    def show(self, activity: Activity) -> None:
        if activity != self._activity:
            self._activity = activity
            self.emit(StatusChanged(self.status))

    def record(self, record: Record, *, durable: bool = False) -> State:
        """The only way in which the state changes. What could not be written has not happened."""
        with self._journal_lock:
            self._journal.append(record, durable=durable)
            self.state = apply(self.state, record)
            if isinstance(record, UsageRecorded) and self.turn:
                self.turn.usage += record.usage
            elif isinstance(record, Snapshot):
                self._call_ids |= _call_ids(self.state)
            return self.state

    def remember(self, key: str, value: Any) -> None:
        """Keep a JSON value in `state.facts`."""
        self.record(StateSet(key=key, value=value))

    def rewrite(self, messages: Sequence[Message], reason: str) -> None:
        """Replace the history. The next request begins a new epoch."""
        with self._journal_lock:
            state = replace(self.state, messages=tuple(messages), epoch=None, context_tokens=0)
            self.record(Snapshot(reason=reason, state=state))

    def recover(self) -> None:
        """End a turn that a crash or a full disk left open."""
        for record in recovery_records(self.state):
            self.record(record)

    def ask(self, prompt: Event, reply: PendingAnswer[T], cancel: CancelToken) -> T:
        """Emit an approval or a question, and wait for its reply."""
        try:
            with self.clock.paused():
                self.emit(StatusChanged(self.status))
                self.emit(prompt)
                return reply.wait(cancel)
        finally:
            self.emit(StatusChanged(self.status))

    def claim_call_id(self, wanted: str) -> str:
        """Some servers leave ids out, or repeat them."""
        call_id = wanted if wanted and wanted not in self._call_ids else f"call_{new_id()}"
        self._call_ids.add(call_id)
        return call_id

    def apply_changes(self) -> None:
        with self._changing:
            while self._changes:
                self._changes.popleft()()

    def warm_up(self) -> None:
        def warm() -> None:
            for hooks in self.outfit.hooks:
                if not self._closed:
                    with suppress(Exception, Cancelled):  # the first real use meets the failure again, and reports it
                        hooks.warm_up()

        if not self._warm:
            self._warm = True
            threading.Thread(target=warm, name="warm-up", daemon=True).start()

    # The worker

    def _serve(self) -> None:
        while turn := self._next_turn():
            self.emit(TurnStarted(turn.id, turn.kind))
            result = self._conclude(turn, *self._attempt(turn))
            turn.crew.dismiss()
            self.turn = None
            with self._warning_of_failure():
                self._apply_if_idle()
            self.show("idle")
            self.emit(result)
            turn.result.send(result)
        for hooks in reversed(self.outfit.hooks):
            with self._warning_of_failure():
                hooks.close()
        with self._warning_of_failure(), self._journal_lock:  # a call that was left behind may be writing
            self._journal.close()
        self.show("closed")
        self.bus.close()

    def _next_turn(self) -> Turn | None:
        with self._commands:
            self._commands.wait_for(lambda: (self._queue or self._closed) and not self._resting)
            # It becomes the running turn before it leaves the queue, so that a cancel always finds it.
            self.turn = next(iter(self._queue), None)
            return self.turn and self._queue.popleft()

    def _attempt(self, turn: Turn) -> tuple[Stop, str]:
        try:
            turn.cancel.check()
            self.apply_changes()
            self.recover()
            self.record(TurnBegan(turn_id=turn.id, kind=turn.kind))
            for hooks in self.outfit.hooks:
                hooks.before_turn(turn)
            return turn.work(turn), ""
        except Cancelled:
            return "cancelled", ""
        except TurnStopped as error:
            return error.stop, str(error)
        except BaseException as error:  # even a hook's `sys.exit` must not leave the caller waiting
            return "error", _describe(error)

    def _conclude(self, turn: Turn, stop: Stop, error: str) -> TurnFinished:
        began = self.state.turn_id == turn.id
        # Input that came too late for a step stays in the history, so that the next turn sees it.
        while began and not turn.close_input():
            with self._warning_of_failure():
                turn.take_input()
        result = TurnFinished(turn.id, stop, turn.text, turn.usage, tuple(turn.denied), error=error)
        if not began:
            return result
        for hooks in self.outfit.hooks:
            with self._warning_of_failure():
                result = hooks.after_turn(turn, result)
        try:
            # If a result could not be written, recovery will supply it and end the turn.
            if not (self.state.running or (stop == "error" and any(unanswered(self.state.messages)))):
                self.record(TurnEnded(stop=result.stop, error=result.error), durable=True)
        except TreadleError as failure:
            return replace(result, stop="error", error=str(failure))
        return result

    @contextmanager
    def _warning_of_failure(self) -> Iterator[None]:
        """For clean-up, which must go on whatever fails."""
        try:
            yield
        except Cancelled:
            pass
        except BaseException as error:
            self.emit(Warned(_describe(error)))


def _call_ids(state: State) -> set[str]:
    return {call.id for message in state.messages for call in message.calls}


def _describe(error: BaseException) -> str:
    if isinstance(error, TreadleError | OSError):
        return str(error)
    import traceback

    return "Treadle failed unexpectedly. Please report this:\n" + "".join(traceback.format_exception(error))
