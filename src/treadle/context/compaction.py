"""Decides when the history must shrink, and keeps what the user has pinned."""

import time
from collections.abc import Callable

from msgspec import Struct

from treadle.base.tokens import BYTES_A_TOKEN, TokenCounter, byte_length, epoch_tokens, tokens
from treadle.context.cache import PromptCache
from treadle.context.cache_policy import COLD_SHARE, Pause, working_window
from treadle.context.compaction_plan import CompactionFailed, CompactionPlan, Summary, Trigger
from treadle.context.section import PromptSection
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import ConfigError, ProviderError
from treadle.kernel.events import Compacted
from treadle.kernel.hooks import Failure
from treadle.kernel.messages import Stop
from treadle.kernel.state import Slot
from treadle.kernel.turn import Turn
from treadle.runtime.thread import ThreadContext

PINS = Slot[tuple[str, ...]]("pins", tuple[str, ...], (), survives_undo=True)
PINS_SHARE = 0.1
MAX_OVERFLOWS = 10
Restart = Callable[[Turn, str], None]
Consult = Callable[[CancelToken, str, bool], tuple[str, str]]


class ContextUsage(Struct, frozen=True):
    """What fills the window, in tokens. The parts are estimates, scaled to add up to about `tokens`."""

    window: int
    tokens: int
    compact_at: int
    parts: dict[str, int]


class Compaction(PromptSection):
    def __init__(self, thread: ThreadContext, cache: PromptCache, consult: Consult, restart: Restart) -> None:
        """`consult` gets the focus and whether nobody asked, and gives a reason not to compact, and more focus."""
        super().__init__(thread)
        self._cache, self._consult, self._restart = cache, consult, restart
        self._ahead: Summary | None = None
        cache.summarise_ahead = self._summarise_ahead
        self._last_attempt = ("", 0)
        self._announced_pins = self.pins

    def compact(self, focus: str = "") -> Turn:
        """Queue a turn that summarises the history, with attention to `focus`. It returns at once."""

        def work(turn: Turn) -> Stop:
            if not self._compact(turn, "manual", focus):
                self.thread.warn("There is nothing to compact yet.")
            return "end_turn"

        return self.thread.engine.submit(Turn(self.thread.engine, kind="compaction", work=work))

    @property
    def summary(self) -> str:
        """What stands in for the compacted history, as the model sees it. Empty if nothing does."""
        return next((message.text for message in self.thread.engine.state.messages if message.kind == "summary"), "")

    @property
    def pins(self) -> tuple[str, ...]:
        return self.thread.get(PINS)

    def pin(self, text: str) -> None:
        """Keep `text` before the model, word for word, for the rest of the thread."""
        if not text.strip():
            raise ConfigError("There is nothing to pin: the note is empty.")
        most = int(self.thread.model.window * PINS_SHARE) * BYTES_A_TOKEN
        if sum(map(byte_length, (*self.pins, text))) > most:
            raise ConfigError(f"Pinned notes may hold {most:,} bytes with this model. Shorten this one, or unpin one.")
        self.thread.set(PINS, tuple(dict.fromkeys((*self.pins, text.strip()))))

    def unpin(self, text: str) -> None:
        """Remove one of `pins`."""
        if text not in self.pins:
            raise ConfigError("No such note is pinned.")
        self.thread.set(PINS, tuple(pin for pin in self.pins if pin != text))

    def usage(self) -> ContextUsage:
        state, window = self.thread.engine.state, self.thread.model.window
        system, tools = epoch_tokens(state.epoch) if state.epoch else (self.thread.tokens.fixed, 0)
        parts = {"instructions": system, "tools": tools, "summary": 0, "your messages": 0, "replies": 0}
        for message in state.messages:
            by_role = {"user": "your messages", "assistant": "replies", "tool": "tool output"}[message.role]
            part = {"summary": "summary", "note": "notes"}.get(message.kind, by_role)
            parts[part] = parts.get(part, 0) + tokens([message])
        estimate = sum(parts.values())
        total = max(estimate, TokenCounter().read(state))
        scaled = {part: size * total // estimate for part, size in parts.items() if size}
        return ContextUsage(window, total, int(self._limit), scaled)

    def sections(self) -> dict[str, str]:
        return {"Notes that the user pinned": "\n".join(f"- {pin}" for pin in self.pins)}

    def before_step(self, turn: Turn) -> None:
        if (pins := self.pins) != self._announced_pins:
            self._announced_pins = pins
            self.announce(turn)
        model, size = self.thread.model, self.thread.tokens.read(turn.engine.state)
        policy, limit = self._cache.policy, self._limit
        if not (policy.compacts(time.time(), size, limit, self._cache.reusable) if policy else size >= limit):
            return
        # When little could be dropped, trying again at every step would only cost requests and disk.
        last_model, last_size = self._last_attempt
        if model.id == last_model and size < last_size + limit / self.thread.settings.compact_at / 10:
            return
        try:
            compacted = self._compact(turn, "auto" if size >= limit else "cold")
        except (CompactionFailed, ProviderError) as error:
            compacted = None
            self.thread.warn(f"Could not compact the context, so the history was kept. {error}")
        if compacted or size >= limit:
            self._last_attempt = (model.id, compacted.tokens_after if compacted else size)

    def recover(self, failure: Failure) -> bool:
        turn = self.thread.engine.turn
        if failure.error.fault != "overflow" or failure.request.purpose != "step" or not turn:
            return False
        compacted = self._compact(turn, "overflow") if failure.attempt <= MAX_OVERFLOWS else None
        if compacted and (compacted.tokens_after < compacted.tokens_before or failure.attempt == 1):
            return True
        self.thread.warn(
            "The request, instructions and pinned notes alone are too large for this model. "
            "Send a shorter message, or choose a model with a larger window."
        )
        return False

    @property
    def _limit(self) -> float:
        settings = self.thread.settings
        return working_window(self.thread.model, settings.working_window) * settings.compact_at

    def _plan(self, trigger: Trigger, size: int) -> CompactionPlan:
        limit, policy = self._limit * (COLD_SHARE if trigger == "cold" else 1), self._cache.policy
        if trigger == "overflow":  # the window is smaller than the request, whatever the catalogue says
            limit = min(limit, size * self.thread.settings.compact_at)
        warm = policy.is_warm(time.time()) if policy else self.thread.state.usage.cached_tokens
        cached = bool(warm and self._cache.reusable) and trigger != "overflow"
        return CompactionPlan(self.thread, trigger, size, limit, cached=cached)

    def _summarise_ahead(self, pause: Pause, cancel: CancelToken) -> bool:
        """Write a summary in place of a refresh. It is used only if a compaction follows."""
        policy, size = self._cache.policy, self.thread.state.context_tokens
        if policy and policy.summarises_ahead(self._limit, pause) and not self.thread.settings.summary_model:
            self._ahead = self._plan("cold", size).summary_ahead(cancel)
            return self._ahead is not None
        return False

    def _compact(self, turn: Turn, trigger: Trigger, focus: str = "") -> Compacted | None:
        engine = self.thread.engine
        size = self.thread.tokens.read(engine.state)
        plan = self._plan(trigger, size)
        if not plan.possible:
            return None
        engine.show("thinking")
        objection, more = self._consult(turn.cancel, focus, trigger != "manual")
        if objection:
            raise CompactionFailed(f"A hook blocked the compaction: {objection}")
        messages, summary = plan.run(f"{focus}\n{more}".strip(), turn.cancel, self._ahead)
        engine.rewrite(messages, "compaction")
        self._ahead, self._cache.rewritten = None, "compaction"
        engine.emit(event := Compacted(size, plan.size_of(messages), summary))
        self._restart(turn, "compact")
        return event
