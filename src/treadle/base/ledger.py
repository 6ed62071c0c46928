"""An account with hard caps. Each request sets its worst case aside first, so parallel ones cannot overshoot."""

import math
import threading

from msgspec import Struct

from treadle.kernel.messages import Usage


class Claim(Struct, frozen=True):
    """An amount of each thing that can be capped."""

    tokens: int = 0
    cost: float = 0
    steps: int = 0

    @classmethod
    def of(cls, usage: Usage, steps: int) -> "Claim":
        return cls(usage.total_tokens, usage.cost or 0, steps)

    def __add__(self, other: "Claim") -> "Claim":
        return Claim(self.tokens + other.tokens, self.cost + other.cost, self.steps + other.steps)

    def __sub__(self, other: "Claim") -> "Claim":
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
