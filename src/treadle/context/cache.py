"""Keeps the provider's prompt cache warm while a thread waits, and says why it was missed."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from treadle.context import cache_policy
from treadle.context.cache_policy import CachePolicy, Pause
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import Cancelled, TreadleError
from treadle.kernel.events import TurnFinished
from treadle.kernel.messages import CacheMiss, Usage
from treadle.kernel.provider import ReplyEnd, Request
from treadle.kernel.state import State
from treadle.kernel.turn import Turn
from treadle.models.catalogue import Rate, rate_for
from treadle.runtime.feature import Feature, Reply
from treadle.runtime.thread import ThreadContext

USUAL_LIFETIME = 300
MIN_MISSED_TOKENS = 2_048
"""Providers cache in blocks, so the last few tokens of a prompt are always read again."""


class PromptCache(Feature):
    """It comes first among the features, so that what it sends again is a request as the kernel built it."""

    def __init__(self, thread: ThreadContext) -> None:
        super().__init__(thread)
        self.policy: CachePolicy | None = None
        """None unless the model's prices and its cache's lifetime are known."""
        self.summarise_ahead: Callable[[Pause, CancelToken], bool] = lambda *_: False
        """May use a refresh to write a summary, and says whether it did."""
        self.rewritten = ""
        """Why the history was rewritten since the last step, if that is known."""
        self._before = thread.state
        """The thread as of the last step, whose request was `_request`."""
        self._request: Request | None = None
        self._built: Request
        """The latest step's request, before any feature changed it."""
        self._paused, self._closing = CancelToken(), CancelToken()
        self._worker: threading.Thread | None = None
        self._warmable = True

    @property
    def reusable(self) -> int:
        """The tokens that the next request shares with the last."""
        epoch = self.thread.state.epoch
        return self.thread.state.context_tokens if epoch and epoch.model == self.thread.model.id else 0

    def before_step(self, turn: Turn) -> None:
        self._paused.cancel()
        model, state = self.thread.model, self.thread.state
        if self._request and self._request.model.id != model.id:
            self.policy, self._warmable = None, True
        if state.steps:  # the first request must not wait for the catalogue's prices
            self._read_prices(state.cached_at if self.reusable else 0)

    def before_request(self, request: Request, cancel: CancelToken) -> Request:
        if request.purpose == "step":
            self._built = request
            if self.policy:
                self.policy.stepped(time.time(), self.thread.tokens.read(self.thread.state), self.reusable)
        return replace(request, long_cache=True) if self.policy and self.policy.long and request.cache_key else request

    def on_reply(self, request: Request, reply: Reply) -> Reply:
        return self._watched(request, reply) if request.purpose == "step" else reply

    def after_undo(self, before: State) -> None:
        self._paused.cancel()
        self.rewritten = "undo"

    def after_turn(self, turn: Turn, result: TurnFinished) -> TurnFinished:
        if result.stop in ("limit", "error", "refusal") or turn.kind == "compaction":
            self._paused.cancel()
        return result

    def close(self) -> None:
        self._paused.cancel()
        self._closing.cancel()
        if self._worker:
            self._worker.join(1)

    def _rate(self, size: int) -> Rate | None:
        return rate_for(self.thread.models.rates(self.thread.model.id), size, self.thread.settings.service_tier)

    def _read_prices(self, used_at: float) -> None:
        model, bound = self.thread.model, self.thread.settings.keep_warm_seconds
        rate = self._rate(self.thread.state.context_tokens) if model.cache_seconds else None
        if rate and rate.reading < rate.writing:
            self.policy = self.policy or CachePolicy(model, rate, bound, used_at)
            self.policy.rate, self.policy.max_warm_seconds = rate, bound

    def _watched(self, request: Request, reply: Reply) -> Reply:
        began = time.time()
        for chunk in reply:
            if isinstance(chunk, ReplyEnd) and not chunk.continues:
                chunk = replace(chunk, miss=self._miss(request, chunk.usage, began))
                self._keep_warm(chunk.usage, began)
            yield chunk

    def _miss(self, request: Request, usage: Usage, began: float) -> CacheMiss | None:
        """What a step read again that the one before had left in the cache, and why."""
        before, last, rewritten = self._before, self._request, self.rewritten
        self._request, self.rewritten = request, ""
        old, new = before.epoch, self.thread.state.epoch
        self._before = replace(self.thread.state, context_tokens=usage.input_tokens or before.context_tokens)
        missed = min(before.context_tokens, usage.input_tokens) - usage.cached_tokens
        counts_hits = usage.cached_tokens or usage.cache_write_tokens or before.usage.cached_tokens
        if not (old and new and counts_hits) or missed < max(MIN_MISSED_TOKENS, usage.input_tokens // 20):
            return None
        long_lifetime = last and last.long_cache and last.model.long_cache_seconds
        lifetime = long_lifetime or request.model.cache_seconds or USUAL_LIFETIME
        causes = {
            "model changed": old.model != new.model,
            rewritten: rewritten,
            "tools changed": old.tools != new.tools,
            "instructions changed": old.system != new.system,
            "history rewritten": old != new,
            "expired": began - self.thread.state.cached_at > lifetime,
            "effort changed": last and last.effort != request.effort,
            "service tier changed": last and last.service_tier != request.service_tier,
        }
        cost = None
        if rate := self._rate(usage.input_tokens):
            paid = rate.with_cache(long=request.long_cache).writing if usage.cache_write_tokens else rate.input
            cost = missed * (paid - rate.reading) / 1e6
        return CacheMiss(next((cause for cause, holds in causes.items() if holds), "unknown"), missed, cost)

    def _keep_warm(self, usage: Usage, began: float) -> None:
        if not self.policy:
            self._read_prices(0)
            if self.policy:
                self.policy.stepped(began, usage.input_tokens, 0)
        if self.policy and self.policy.max_warm_seconds and self._warmable:
            self._paused.cancel()
            self._paused = CancelToken()
            given = self.policy, self._built, self._paused
            self._worker = threading.Thread(target=self._refresh, args=given, name="cache", daemon=True)
            self._worker.start()

    def _refresh(self, policy: CachePolicy, request: Request, paused: CancelToken) -> None:
        """Send the step's request again before each expiry, for as long as that pays. A failure only ends that."""
        engine, epoch = self.thread.engine, self.thread.state.epoch
        again = replace(request, purpose="warming", max_output=cache_policy.REFRESH_OUTPUT)
        with suppress(TreadleError, OSError, Cancelled):
            while self._warmable:
                paused.sleep(policy.refresh_at - time.time())
                pause: Pause = "prompt" if engine.clock.open_prompts else "work" if engine.turn else "idle"
                stale = engine.state.epoch != epoch or self.thread.model.id != request.model.id
                policy.max_warm_seconds = self.thread.settings.keep_warm_seconds
                if stale or not policy.wants_refresh(now := time.time(), pause):
                    return
                summarised = self.summarise_ahead(pause, self._closing)
                chunks = [] if summarised else [*engine.send_request(again, self._closing)]
                paused.check()  # a step that has begun meanwhile is the later use
                policy.refreshed(now, summarised=summarised)
                end, spent = chunks[-1] if chunks else None, engine.state.usage
                # If a server that counts hits counted none, refreshes only add to the bill.
                if isinstance(end, ReplyEnd) and (spent.cached_tokens or spent.cache_write_tokens):
                    self._warmable = end.usage.cached_tokens >= end.usage.input_tokens / 2
