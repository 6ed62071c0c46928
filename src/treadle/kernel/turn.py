"""The turn loop: from a user's message to the final answer."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from itertools import count
from typing import TYPE_CHECKING, Any, Generic

from msgspec import to_builtins
from msgspec.structs import replace

from treadle.kernel.cancel import CancelToken, PendingAnswer
from treadle.kernel.errors import Cancelled, ProviderError, TreadleError, TurnStopped, described
from treadle.kernel.events import Denial, Output, TurnFinished
from treadle.kernel.history import Preparer, unanswered
from treadle.kernel.hooks import Failure, StepConfig
from treadle.kernel.messages import Message, Stop, Usage, map_strings, new_id, note
from treadle.kernel.provider import Request
from treadle.kernel.scheduler import finish_inherited_step
from treadle.kernel.state import Epoch, Resumed, TurnBegan, TurnEnded, TurnKind
from treadle.kernel.step import Step

if TYPE_CHECKING:
    from treadle.kernel.engine import Engine


class Turn(Generic[Output]):
    """One turn, from the moment it is queued.

    `work` takes the place of the loop, as for a compaction. `output` is the shape that the answer must have.
    A turn that `continues` an interrupted one keeps that one's goal, shape and budget.
    """

    def __init__(
        self,
        engine: Engine,
        prompt: Sequence[Message] = (),
        kind: TurnKind = "chat",
        work: Callable[[Turn], Stop] | None = None,
        output: Any = None,
        *,
        continues: bool = False,
    ) -> None:
        self.output, self.continues = output, continues
        self.engine = engine
        self.id = prompt[0].id if prompt else new_id()
        self.kind = kind
        self.work = work or Turn.loop
        self.cancel = CancelToken()
        self.text = ""
        """The answer so far."""
        self.usage = Usage()
        self.denied: list[Denial] = []
        self.value: Any = None
        """The answer as the type that was asked for."""
        self.failure: TreadleError | None = None
        """What ends the turn once the calls that are running have."""
        self.yielding = False
        """Set to end the turn after its current step."""
        self.result = PendingAnswer[TurnFinished[Output]]()
        self.prompt = tuple(prompt)
        self._input: list[Message] | None = list(prompt)
        self._input_lock = threading.Lock()
        self._preparer = Preparer()
        self._taken: list[str] = []
        """The ids of its input so far, whether or not a hook let that in."""
        self.news = threading.Event()
        """Set by each `offer`, to wake a hook that holds the turn open."""
        self.inherited = False
        """Whether it began in another process."""
        self.unrecorded = False
        """Whether one of its records could not be written."""

    @classmethod
    def left_waiting(cls, engine: Engine, output: Any) -> Turn:
        """The turn that the last writer left at a prompt, to go on from that very call."""
        turn, state = cls(engine, work=cls._carry_on, output=output, continues=True), engine.state
        turn.id, turn.inherited = state.turn_id or turn.id, True
        for prompt in (*(opened for opened, _ in state.answers), *state.waiting):
            if prompt.so_far:
                turn.usage, turn.denied = prompt.so_far[0], list(prompt.so_far[1])
        return turn

    def run(self) -> TurnFinished[Output]:
        """Begin, work and end, on the thread's own worker. This never raises."""
        engine = self.engine
        try:
            engine.apply_changes()
            if self.inherited:
                engine.record(Resumed())
            else:
                self.cancel.check()
                engine.recover()
                engine.record(TurnBegan(turn_id=self.id, kind=self.kind))
            for hooks in engine.config.hooks:
                hooks.before_turn(self)
            stop, error = self.work(self), ""
        except Cancelled:
            stop, error = "cancelled", ""
        except TurnStopped as stopped:
            stop, error = stopped.stop, str(stopped)
        except BaseException as failure:  # even a hook's `sys.exit` must not leave the caller waiting
            stop, error = "error", described(failure)
        return TurnFinished(self.id, "cancelled", self.text, self.usage) if engine.suspended else self._end(stop, error)

    def _end(self, stop: Stop, error: str) -> TurnFinished[Output]:
        engine = self.engine
        began = engine.state.turn_id == self.id
        # Input that came too late for a step stays in the history, so that the next turn sees it.
        while began and not self.close_input():
            with engine.warning_of_failure():
                self.take_input()
        with engine.warning_of_failure():
            if not self.unrecorded:  # a message that did not fit on the disk waits for the next turn
                engine.unqueue(self.id, *self._taken)
        result = TurnFinished[Any](self.id, stop, self.text, self.usage, tuple(self.denied), error=error)
        if not began:
            return map_strings(result, engine.redact)
        if stop == "end_turn":
            result = replace(result, value=self.value)
        for hooks in engine.config.hooks:
            with engine.warning_of_failure():
                result = hooks.after_turn(self, result)
        result = map_strings(result, engine.redact)
        try:
            # If a result could not be written, recovery will supply it and end the turn.
            if not (engine.state.running or (stop == "error" and unanswered(engine.state.messages))):
                value = to_builtins(result.value, enc_hook=lambda _: None)
                ended = TurnEnded(stop=result.stop, error=result.error, denied=result.denied, value=value)
                engine.record(replace(ended, changed=len(result.changes)), durable=True)
        except TreadleError as failure:
            return replace(result, stop="error", error=str(failure))
        return result

    def _carry_on(self) -> Stop:
        self.engine.warm_up()
        finish_inherited_step(self, parallel=self.engine.config.step_config().parallel_tools)
        return self.loop()

    def loop(self) -> Stop:
        while True:
            step = self._step()
            for hooks in self.engine.config.hooks:
                hooks.after_step(self, step)
            if self.yielding:
                return "end_turn"
            if step.results or self.waiting_input:
                continue
            if objection := self._objection(step):
                self.note(objection)
            elif self.close_input():
                return step.end.stop

    def _step(self) -> Step:
        attempts = count(1)
        while True:
            self.cancel.check()
            self.engine.apply_changes()
            self.take_input()
            for hooks in self.engine.config.hooks:
                hooks.before_step(self)
            config = self.engine.config.step_config()
            step = Step(self, self._request(config), parallel=config.parallel_tools)
            try:
                self.engine.show("thinking")
                step.run()
            except ProviderError as error:
                self.engine.retry(Failure(step.request, error, next(attempts), self.cancel))
            else:
                self.cancel.check()
                return step
            finally:
                self.text = step.reply.text

    def _request(self, config: StepConfig) -> Request:
        engine, model = self.engine, config.model
        epoch = engine.state.epoch
        wanted = model.id, model.protocol, config.variant, config.tools
        if not epoch or (epoch.model, epoch.protocol, epoch.variant, epoch.tools) != wanted:
            epoch = Epoch(
                model=model.id,
                protocol=model.protocol,
                variant=config.variant,
                system=config.system(),
                tools=config.tools,
            )
            engine.record(epoch)
        messages = self._preparer.prepare(engine.state.messages, model.id, images=model.images)
        return Request(
            model, epoch.system, messages, epoch.tools, "step", engine.id, config.effort, config.service_tier
        )

    def _objection(self, step: Step) -> str | None:
        return next(filter(None, (hooks.before_stop(self, step) for hooks in self.engine.config.hooks)), None)

    def wait(self) -> TurnFinished[Output]:
        """Block until the turn has finished."""
        return self.result.wait(CancelToken())

    def note(self, text: str) -> None:
        """Tell the model something. During a call, the note reaches it after the step's results."""
        self._admit(note(text))

    def offer(self, message: Message) -> bool:
        """Add input for the next step, from any worker. False if the turn is already past taking any."""
        with self._input_lock:
            if self._input is not None:
                self._input.append(message)
                self.news.set()
            return self._input is not None

    @property
    def waiting_input(self) -> int:
        return len(self._input or ())

    def take_input(self) -> None:
        while True:
            with self._input_lock:
                if not self._input:
                    return
                self._taken.append((message := self._input.pop(0)).id)
            self._admit(message)

    def drop_steers(self) -> None:
        """Forget the steers that no step has taken. They leave the journal's queue when the turn ends."""
        with self._input_lock:
            if self._input:
                self._taken += (message.id for message in self._input if message.kind == "steer")
                self._input = [message for message in self._input if message.kind != "steer"]

    def close_input(self) -> bool:
        """Take no more input. False if some is waiting, which must be taken first."""
        with self._input_lock:
            self._input = self._input or None
            return self._input is None

    def _admit(self, message: Message) -> None:
        """The hooks see the message redacted, and whatever they put in its place is redacted too."""
        message = clean = map_strings(message, self.engine.redact)
        for hooks in self.engine.config.hooks:
            message = hooks.on_input(self, message)
        self.engine.add(replace(message, id=clean.id), redacted=message is clean)
