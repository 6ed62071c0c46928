"""What is tried when a request fails or a reply cannot be used."""

import math
import os

from msgspec.structs import replace

from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import ConfigError, RateLimited, TurnStopped, Unreachable
from treadle.kernel.events import MessageRemoved, Retrying, TurnFinished
from treadle.kernel.history import prepare, without_images
from treadle.kernel.hooks import Failure
from treadle.kernel.messages import Stop, note
from treadle.kernel.provider import Request
from treadle.kernel.state import Removed
from treadle.kernel.step import Step
from treadle.kernel.turn import Turn
from treadle.runtime.feature import Feature
from treadle.runtime.repair import last_reply
from treadle.runtime.terms import CHOICES
from treadle.runtime.thread import ThreadContext

FIRST_WAIT, MAX_BACKOFF_SECONDS, MAX_WAIT_SECONDS = 0.5, 30, 300
RETRIES_BEFORE_FALLBACK = 2
RETRIES_IF_NEVER_REACHED = 4
MAX_BROKEN_REPLIES = 3
MAX_EXPLANATION_CHARS = 600
EMPTY_REPLY = "Your reply was empty. Go on with the work, or give your answer if it is done."
FASTER_TIERS = ("priority", "fast", "ultrafast")


class Recovery(Feature):
    def __init__(self, thread: ThreadContext) -> None:
        super().__init__(thread)
        self._size = 0
        """An estimate of the latest step's prompt, in tokens."""
        self._reached: set[str] = set()
        """The models that have answered."""
        self._truncating: set[str] = set()
        """Those whose server has been reported to cut prompts."""
        self._broken_replies = 0
        self._down: str | None = None
        """The model that an outage took away for this turn."""
        self._failed_before_fallback = 0

    def warm_up(self) -> None:
        """An outage, with nobody watching, is too late to learn that the fallback cannot be used."""
        if not self.thread.parent and (name := self._fallback()):
            self.thread.models.reconsider(name)  # its server may be down now, and up when it is needed

    def before_turn(self, turn: Turn) -> None:
        self._broken_replies = 0

    def before_request(self, request: Request, cancel: CancelToken) -> Request:
        settings = self.thread.settings
        if request.purpose == "step":
            self._size = self.thread.tokens.read(self.thread.engine.state)
        elif request.model.id == self._down:  # a request on the side keeps the model that it was made with
            model = self.thread.models.resolve(settings.fallback_model)
            request = replace(request, model=model, messages=prepare(request.messages, model.id, images=model.images))
        if request.purpose != "title" and (seconds := self.thread.own.cooldown.left(request.model.id)):
            seconds *= _jitter(1, 1.25)
            self.thread.emit(Retrying(1, round(seconds, 2), f"Waiting for the rate limit of {request.model.id}."))
            cancel.sleep(seconds)
        return replace(request, first_token_timeout=settings.first_token_timeout, idle_timeout=settings.idle_timeout)

    def recover(self, failure: Failure) -> bool:
        error, turn = failure.error, self.thread.engine.turn
        if failure.request.purpose == "title":  # nobody is waiting for it
            return False
        if error.fault in ("transient", "quota"):
            return self._outlast(failure)
        if failure.request.purpose != "step" or not turn:
            return False
        if error.fault == "refusal":
            self._after_refusal(failure.request, str(error))
            return True
        if error.fault == "malformed_call":
            self._count_broken_reply("error", "tool calls were unusable", str(error))
            turn.note(f"Your last tool call was rejected, and did not run. {error}\nSend it again, corrected.")
            return True
        return False

    def after_step(self, turn: Turn, step: Step) -> None:
        self._reached.add(model := step.request.model.id)
        self._failed_before_fallback = 0
        self._notice_truncation(step)
        if (tier := step.request.service_tier) in FASTER_TIERS and step.end.service_tier not in (None, *FASTER_TIERS):
            self.thread.warn_once(f"{model} did not serve the tier `{tier}`, so it runs at its usual speed and price.")
        if step.end.stop == "refusal":
            why = " ".join(step.end.explanation.split())[:MAX_EXPLANATION_CHARS].rstrip(".")
            self._after_refusal(step.request, f"{model} refused to go on{why and ': ' + why}.", step)
            turn.offer(note("Go on with the request above."))
        elif step.results and all(result.malformed for result in step.results):
            stop: Stop = "max_tokens" if step.end.stop == "max_tokens" else "error"
            self._count_broken_reply(stop, "tool calls were unusable", "They were cut off, or were not JSON.")
        elif step.end.stop == "end_turn" and not (step.results or step.reply.text.strip()):
            self._count_broken_reply("error", "reply was empty", "Continue the thread, perhaps with another --model.")
            self.thread.emit(Retrying(self._broken_replies, 0, f"The reply of {model} was empty."))
            turn.offer(note(EMPTY_REPLY))
        else:
            self._broken_replies = 0

    def after_turn(self, turn: Turn, result: TurnFinished) -> TurnFinished:
        self._down, self._failed_before_fallback = None, 0
        self.thread.fall_back(None)
        return result

    def _outlast(self, failure: Failure) -> bool:
        """Wait and retry, or else fall back for the rest of the turn."""
        error, model = failure.error, failure.request.model.id
        attempt, asked = failure.attempt - self._failed_before_fallback, error.retry_after or 0
        can_fall_back = not self._down and model == self.thread.model.id and self._fallback() not in (None, model)
        retries = min(self.thread.settings.max_retries, RETRIES_BEFORE_FALLBACK if can_fall_back else math.inf)
        if isinstance(error, Unreachable) and model not in self._reached:  # more a mistake than an outage
            retries = min(retries, RETRIES_IF_NEVER_REACHED)
            self.thread.models.reconsider(model)
        if error.fault == "transient" and attempt <= retries and asked <= MAX_WAIT_SECONDS:
            self._back_off(failure, attempt)
            return True
        if can_fall_back:
            self._down, self._failed_before_fallback = model, failure.attempt
            if not (self.thread.settings.model or self.thread.profile.model):  # else a resume takes the last one used
                self.thread.set(CHOICES, self.thread.get(CHOICES) | {"model": model})
            self.thread.fall_back(self._announce_fallback(str(error)))
            return True
        return False

    def _back_off(self, failure: Failure, attempt: int) -> None:
        error, asked = failure.error, failure.error.retry_after
        backoff = min(MAX_BACKOFF_SECONDS, FIRST_WAIT * 2 ** min(attempt - 1, 16)) * _jitter(0.5, 1)
        seconds = backoff if asked is None else asked + min(asked, backoff) / 4
        self.thread.emit(Retrying(attempt, round(seconds, 2), str(error)))
        if asked or isinstance(error, RateLimited):
            self.thread.own.cooldown.hold(failure.request.model.id, seconds)
        failure.cancel.sleep(seconds)

    def _fallback(self) -> str | None:
        name = self.thread.settings.fallback_model
        try:
            return self.thread.models.resolve(name).id if name else None
        except ConfigError as error:
            self.thread.warn(f"The fallback model cannot be used. {error}")
            return None

    def _announce_fallback(self, reason: str) -> str | None:
        name = self.thread.settings.fallback_model
        self.thread.warn(f"{reason} Going on with {name}.")
        return name

    def _after_refusal(self, request: Request, reason: str, step: Step | None = None) -> None:
        """Return if another model takes over. Otherwise take the turn back, or every later one would be refused too."""
        messages = self.thread.engine.state.messages
        if self._fallback() not in (None, request.model.id):
            if step and not step.results:
                self._remove([step.reply.id])
            self.thread.configure({"model": self._announce_fallback(reason)})
            return
        prompts = [at for at, message in enumerate(messages) if (message.role, message.kind) == ("user", "said")]
        start = prompts[-1] if prompts else last_reply(messages)  # a summary may have taken the prompt's place
        gone = [message for message in messages[start:] if message.kind in ("said", "steer")]
        self._remove([message.id for message in gone])
        if (turn := self.thread.engine.turn) and any(result.ran for message in gone for result in message.results):
            turn.note("A refused request was removed here. Tools had already run for it, so files may have changed.")
        raise TurnStopped(f"{reason} The prompt was removed from the thread.", "refusal")

    def _remove(self, ids: list[str]) -> None:
        self.thread.engine.record(Removed(message_ids=tuple(ids)))
        for id in ids:
            self.thread.emit(MessageRemoved(id))

    def _count_broken_reply(self, stop: Stop, problem: str, cause: str) -> None:
        self._broken_replies += 1
        if self._broken_replies > MAX_BROKEN_REPLIES:
            raise TurnStopped(f"The model's {problem} {self._broken_replies} times in a row. {cause}", stop)

    def _notice_truncation(self, step: Step) -> None:
        """A count far below the prompt's size, yet as large as a window, means that the server dropped the rest."""
        model, usage = step.request.model.id, step.end.usage
        if usage.cached_tokens or not 500 <= usage.input_tokens < self._size * 0.4 or model in self._truncating:
            return
        if all(without_images(message) is message for message in step.request.messages):  # their size is a guess
            self._truncating.add(model)
            self.thread.warn(
                f"{model} read {usage.input_tokens:,} tokens of a prompt of about {self._size:,}, so its server seems "
                'to truncate silently. Raise its context window: for Ollama, use api = "ollama" or set '
                "OLLAMA_CONTEXT_LENGTH; for llama.cpp, pass --ctx-size. Or set this model's context_window to match."
            )


def _jitter(least: float, most: float) -> float:
    return least + (most - least) * os.urandom(1)[0] / 255
