"""The stage that holds a thread, its sub-agents and its requests on the side to the caps on cost, tokens and steps."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from treadle.base.tokens import BYTES_A_TOKEN, byte_length, text_tokens, tokens
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import ConfigError, JournalError, ProviderError, TurnStopped
from treadle.kernel.events import ReasoningDelta, TextDelta, UsageUpdated
from treadle.kernel.hooks import TurnHooks
from treadle.kernel.messages import Image, Message, ToolCall, ToolResult, Usage
from treadle.kernel.provider import ArgumentsDelta, Chunk, Model, ReplyEnd, Request, ToolSpec
from treadle.kernel.state import Slot, UsageRecorded
from treadle.kernel.step import Step
from treadle.kernel.turn import Turn
from treadle.models.catalogue import FREE, Rate, most_image_tokens, rate_for
from treadle.models.registry import Models
from treadle.runtime.thread import ThreadContext

SEARCH_TOKENS = 30_000
"""What is set aside for the pages that a provider's own search adds to a prompt."""
FRAMING = 64
"""What a chat template may put around an item or a tool."""


class TokenUpperBound:
    """The bound for one thread. What its provider has counted stands at that count, the rest at its size in bytes."""

    def __init__(self, uncounted_replies: int) -> None:
        self._uncounted_replies = uncounted_replies
        self._counted_tools: Sequence[ToolSpec] | None = None

    def of(self, request: Request, counted: int) -> int:
        """The bound for a request. `counted` is the provider's last count of this thread's prompt and reply, or 0."""
        fresh = self._since_count(request.messages) if counted else request.messages
        system = "" if counted else request.system
        tools = () if counted and self._counted_tools in (None, request.tools) else request.tools
        parts = [system, request.output_schema, *tools, *(item for message in fresh for item in message.items)]
        return (
            counted
            + (SEARCH_TOKENS if request.web_search else 0)
            + sum(FRAMING + _most(part, request.model) for part in parts if part)
        )

    def replied(self, request: Request, *, counted: bool) -> None:
        """Call it for each step that got a reply, or a part of one."""
        if counted:
            self._uncounted_replies, self._counted_tools = 0, request.tools
        else:
            self._uncounted_replies += 1

    def _since_count(self, messages: Sequence[Message]) -> Sequence[Message]:
        replies = 0
        for at in reversed(range(len(messages))):
            replies += messages[at].role == "assistant"
            if replies > self._uncounted_replies:
                return messages[at + 1 :]
        return messages


def _most(part: object, model: Model) -> int:
    """Text is measured as JSON, since some templates show a model that, escapes and all."""
    if isinstance(part, Image):
        return most_image_tokens(model.name)
    if isinstance(part, ToolResult):
        return _most((part.call_id, part.output, *part.tools), model) + most_image_tokens(model.name) * len(part.images)
    return len(msgspec.json.encode(part))


class Claim(Struct, frozen=True):
    """An amount of each thing that can be capped."""

    tokens: int = 0
    cost: float = 0
    steps: int = 0

    @classmethod
    def of(cls, usage: Usage, steps: int) -> Claim:
        return cls(usage.total_tokens, usage.cost or 0, steps)

    def __str__(self) -> str:
        return f"Used so far: {self.tokens:,} tokens{f' and ${self.cost:.4f}' if self.cost else ''}."

    def __add__(self, other: Claim) -> Claim:
        return Claim(self.tokens + other.tokens, self.cost + other.cost, self.steps + other.steps)

    def __sub__(self, other: Claim) -> Claim:
        return Claim(self.tokens - other.tokens, self.cost - other.cost, self.steps - other.steps)


class Ledger:
    """What has been spent under some caps. To put several threads under one, give it to each one's `Budget.join`."""

    changed = threading.Condition()
    """Guards every ledger, since one request may draw on several."""

    def __init__(self, max_cost: float | None = None, max_tokens: int | None = None, max_steps: int | None = None):
        self.max_cost, self.max_tokens, self.max_steps = max_cost, max_tokens, max_steps
        self.spent = Claim()
        self.held: list[Claim] = []
        """For requests in flight."""
        self.stopped = False
        """Whether it has turned a request down, or cut a reply short."""

    def output_left(self, prompt: Claim, token_price: float) -> tuple[float, str]:
        """How many output tokens a request with this prompt may have, and the cap that says so."""
        taken = sum(self.held, self.spent + prompt)
        bounds = [(math.inf, "")]
        if self.max_steps is not None and taken.steps > self.max_steps:
            bounds.append((0, f"--max-steps {self.max_steps}"))
        if self.max_tokens is not None:
            bounds.append((self.max_tokens - taken.tokens, f"--max-tokens {self.max_tokens}"))
        if self.max_cost is not None:
            left = self.max_cost - taken.cost
            tokens = left / token_price if token_price else math.copysign(math.inf, left)
            bounds.append((tokens, f"--max-cost {self.max_cost:g}"))
        return min(bounds)


BASELINE = Slot[Claim | None]("budget", Claim | None, None)
"""What the thread had used when the budget of its latest turn began to count. Kept only under a cap."""
STEPS = ("step", "summary")
MIN_OUTPUT = 16
AMPLE_OUTPUT = 4096
"""With room for less, a request waits for those in flight, which usually give back most of what they hold."""
UNKNOWN_OUTPUT = 16_384
SHARED_OUTPUT = 32_000
"""Beyond this, a request takes at most a quarter of what is left, so that others can run beside it."""


def known_rate(models: Models, model: Model, size: int = 0, service_tier: str | None = None) -> Rate:
    if rate := rate_for(models.rates(model.id), size, service_tier):
        return rate
    table = f'[providers.{model.id.partition("/")[0]}.models."{model.name}"]'
    raise ConfigError(
        f"--max-cost needs the price of {model.id}, which is unknown. Use --max-tokens, or set input_price and "
        f"output_price (USD for a million tokens) under {table}."
    )


class Budget(TurnHooks):
    """A thread's caps. Cost and tokens count for as long as the thread is open, and steps for one turn."""

    def __init__(self, thread: ThreadContext, parent: Budget | None) -> None:
        self._thread = thread
        self._upper_bound = TokenUpperBound(thread.state.uncounted_replies)
        self.ledger = Ledger()
        self._outer: list[Ledger] = parent.ledgers if parent else []
        self._clamped_by: tuple[Ledger, str] | None = None
        """The ledger and the cap that lowered the output limit of the latest step."""

    @property
    def ledgers(self) -> list[Ledger]:
        return [*self._outer, self.ledger]

    def join(self, ledger: Ledger) -> None:
        """Also draw on a budget that other threads share."""
        self._outer.append(ledger)

    def check(self) -> None:
        """Raise `ConfigError` if a cap cannot be kept with the thread's model, as its first request would."""
        self._read_caps()
        self._rate(self._thread.model)

    def before_turn(self, turn: Turn) -> None:
        """Start to count steps. A turn that was interrupted, though not by a cap, goes on with what it had left."""
        thread, settings, state = self._thread, self._thread.settings, self._thread.state
        used, baseline = Claim.of(state.usage, state.requests), thread.get(BASELINE)
        with Ledger.changed:
            spent = replace(self.ledger.spent, steps=0)
            goes_on = turn.continues and (turn.inherited or state.last_stop != "limit")
            if baseline and (goes_on or thread.agent.hosted):  # a new host is no reason for a new budget
                since = used - baseline
                spent = Claim(
                    max(spent.tokens, since.tokens), max(spent.cost, since.cost), since.steps if goes_on else 0
                )
            self.ledger.spent = spent
        if turn.kind == "chat":
            capped = settings.max_cost or settings.max_tokens or settings.max_steps
            thread.set(BASELINE, used - spent if capped else None)

    def after_step(self, turn: Turn, step: Step) -> None:
        if self._clamped_by and step.end.stop == "max_tokens":
            ledger, cap = self._clamped_by
            ledger.stopped = True
            raise TurnStopped(f"The reply was cut short to stay within {cap}.")

    @contextmanager
    def reserved(self, request: Request, cancel: CancelToken) -> Iterator[Meter]:
        """Set the request's worst case aside for the block, or stop the turn. Afterwards, book what it really took."""
        self._read_caps()
        likely, most = self._prompt_size(request)
        rate = self._rate(request.model, most, request.service_tier).with_cache(long=request.long_cache)
        request, held = self._reserve(request, likely, most, rate, cancel)
        meter, billed, answered = Meter(self._thread, request, partial(self._book_part, rate)), True, True
        try:
            yield meter
        except ProviderError as error:
            answered, billed = bool(meter.size), bool(meter.size) or error.billed
            raise
        finally:
            usage = meter.end.usage if meter.end else Usage()
            if answered and request.purpose == "step":
                self._upper_bound.replied(request, counted=bool(usage.input_tokens))
            if billed and not usage.total_tokens:  # it broke off, or the server does not count
                usage = Usage(most, min(meter.size, held.tokens - most), cost=usage.cost)
            self._settle(held, Claim.of(_priced(usage, rate), held.steps if answered else 0))
            if (meter.size or (billed and not answered)) and not meter.end:
                meter.record_interrupted(likely)
            if meter.end and meter.end.usage.total_tokens:
                self._report_passed_caps()

    def _book_part(self, rate: Rate, usage: Usage) -> bool:
        """Book a part of a reply, if that leaves what is held for the next, which is billed the prompt again."""
        part = Claim.of(_priced(usage, rate), 0)
        with Ledger.changed:
            for ledger in self.ledgers:
                left, cap = ledger.output_left(part, rate.output / 1e6)
                if left < 0:
                    self._clamped_by = ledger, cap
                    return False
            for ledger in self.ledgers:
                ledger.spent += part
        return True

    def _report_passed_caps(self) -> None:
        for ledger in self.ledgers:
            spent = ledger.spent
            for flag, cap, used in (("cost", ledger.max_cost, spent.cost), ("tokens", ledger.max_tokens, spent.tokens)):
                if cap is not None and used > cap * (1 + 1e-9):
                    self._thread.warn(f"The provider billed more than expected, and passed --max-{flag} {cap}. {spent}")

    def _read_caps(self) -> None:
        settings, own = self._thread.settings, self.ledger
        own.max_cost, own.max_tokens, own.max_steps = settings.max_cost, settings.max_tokens, settings.max_steps

    @property
    def _capped(self) -> bool:
        """Whether the size of a request matters to any ledger."""
        return any(ledger.max_cost is not None or ledger.max_tokens is not None for ledger in self.ledgers)

    def _prompt_size(self, request: Request) -> tuple[int, int]:
        """The likely size, and under a cap the largest that it can be."""
        state = self._thread.engine.state
        if request.purpose == "step":
            likely, counted = self._thread.tokens.read(state), state.context_tokens
        else:
            likely = text_tokens(request.system) + tokens(request.messages)
            counted = state.context_tokens if request.cache_key else 0
        return likely, max(likely, self._upper_bound.of(request, counted)) if self._capped else likely

    def _rate(self, model: Model, size: int = 0, service_tier: str | None = None) -> Rate:
        if all(ledger.max_cost is None for ledger in self.ledgers):
            return FREE
        return known_rate(self._thread.models, model, size, service_tier)

    def _reserve(
        self, request: Request, likely: int, size: int, rate: Rate, cancel: CancelToken
    ) -> tuple[Request, Claim]:
        """Set aside a prompt of `size` and as long a reply as fits. Returns the request, limited to that."""
        model, price = request.model, rate.output / 1e6
        prompt = Claim(size, size * max(rate.input, rate.writing) / 1e6, int(request.purpose in STEPS))
        # Some servers reject a request whose prompt, by their own count, and output limit together pass the window.
        room = max(MIN_OUTPUT, model.window // 8, model.window - likely * 5 // 4)
        # Where a reply cannot be limited, only room for the longest keeps the cap.
        fixed = self._thread.models.fixed_output(model.id) if self._capped else 0
        wanted = fixed or request.max_output or min(model.max_output or UNKNOWN_OUTPUT, room)
        with cancel.holding(Ledger.changed):
            while True:
                cancel.check()
                ledger = min(self.ledgers, key=lambda each: each.output_left(prompt, price))
                left, cap = ledger.output_left(prompt, price)
                if left >= (fixed or min(wanted, AMPLE_OUTPUT)) or not ledger.held:
                    break
                Ledger.changed.wait()
            if left < (fixed or min(wanted, MIN_OUTPUT)):
                ledger.stopped |= request.purpose != "warming"
                reply = f", and its reply {fixed:,}, since this provider takes no limit" if fixed else ""
                why = "" if cap.startswith("--max-steps") else f" Its prompt may take up to {size:,} tokens{reply}."
                raise TurnStopped(f"Stopped before a request that could pass {cap}.{why} {ledger.spent}")
            output = fixed or int(min(wanted, left, max(SHARED_OUTPUT, left / 4)))
            held = prompt + Claim(output, output * price)
            for each in self.ledgers:
                each.held.append(held)
        if request.purpose == "step":
            self._clamped_by = (ledger, cap) if output < wanted else None
        return replace(request, max_output=output) if cap or output < (model.max_output or 0) else request, held

    def _settle(self, held: Claim, spent: Claim) -> None:
        with Ledger.changed:
            for ledger in self.ledgers:
                if held in ledger.held:
                    ledger.held.remove(held)
                ledger.spent += spent
            Ledger.changed.notify_all()


def _priced(usage: Usage, rate: Rate) -> Usage:
    return replace(usage, cost=rate.cost(usage)) if usage.cost is None else usage


class Meter:
    """One request as the budget lets it go, and how much of its reply has come, for when the provider never says."""

    def __init__(self, thread: ThreadContext, request: Request, book_part: Callable[[Usage], bool]) -> None:
        self.request = request
        self._thread, self._book_part, self._began = thread, book_part, time.monotonic()
        self.end: ReplyEnd | None = None
        self._written = self._drafted = 0

    @property
    def size(self) -> int:
        """The bytes of the reply so far."""
        return self._written + self._drafted

    def counted(self, reply: Iterator[Chunk]) -> Iterator[Chunk]:
        """The reply. One in several parts ends with the last that the caps allow."""
        for chunk in reply:
            if isinstance(chunk, ReplyEnd) and chunk.continues and not self._book_part(chunk.usage):
                yield self._count(replace(chunk, continues=False))
                return
            yield self._count(chunk)

    def _count(self, chunk: Chunk) -> Chunk:
        match chunk:
            case TextDelta() | ReasoningDelta():
                self._written += byte_length(chunk.text)
            case ArgumentsDelta():
                self._drafted += byte_length(chunk.text)
            case ToolCall():
                self._written, self._drafted = self._written + byte_length(chunk.arguments), 0
            case ReplyEnd(continues=True):
                self._record("continued", chunk)
            case ReplyEnd():
                self.end = chunk
                self._record(self.request.purpose, chunk)
        return chunk

    def record_interrupted(self, prompt_tokens: int) -> None:
        """A reply that broke off is billed, though its provider never says for what."""
        request, estimate = self.request, Usage(prompt_tokens, self.size // BYTES_A_TOKEN)
        rate = rate_for(self._thread.models.rates(request.model.id), prompt_tokens, request.service_tier)
        with suppress(JournalError):
            self._record("interrupted", ReplyEnd(usage=replace(estimate, cost=rate and rate.cost(estimate))))

    def _record(self, purpose: str, end: ReplyEnd) -> None:
        engine, model, seconds = self._thread.engine, self.request.model, round(time.monotonic() - self._began, 3)
        spent = UsageRecorded(model=model.id, purpose=purpose, usage=end.usage, seconds=seconds, miss=end.miss)
        state = engine.record(spent)
        window = model.window if purpose == "step" else self._thread.model.window
        engine.emit(UsageUpdated(model.id, end.usage, state.usage, state.context_tokens, window, end.limits, end.miss))
