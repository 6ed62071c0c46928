"""What the kernel needs from a model."""

from collections.abc import Generator, Sequence
from typing import Any, Literal, Protocol

from msgspec import Struct

from treadle.kernel.cancel import CancelToken
from treadle.kernel.events import Preparing, RateLimits, ReasoningDelta, TextDelta
from treadle.kernel.messages import CacheMiss, Message, Reasoning, Text, ToolCall, ToolSpec as ToolSpec, Usage


class Model(Struct, frozen=True):
    id: str
    """`provider/model`."""
    provider: "Provider"
    window: int = 128_000
    max_output: int | None = None
    images: bool = True
    patches: bool = False
    """Whether it was trained on `apply_patch`, which it is then offered in place of `edit`."""
    protocol: str = ""
    """What a reply leaves in `native` means something only over the protocol that it came by."""
    cache_seconds: float | None = None
    """How long its prompt cache lives after each use, if that is known."""
    long_cache_seconds: float | None = None
    """The longer life that a request can ask for, at twice the input price for each write."""
    price_step: int | None = None
    """The size of prompt above which its price rises."""
    searches: bool = False
    """Whether its provider can search the web for it."""

    @property
    def name(self) -> str:
        return self.id.partition("/")[2]


class Request(Struct, frozen=True):
    model: Model
    system: str
    messages: Sequence[Message]
    tools: Sequence[ToolSpec] = ()
    purpose: str = "step"
    """`step`, or the reason for a request on the side: `summary`, `title`, `approval`, `warming`."""
    cache_key: str = ""
    """The thread's id, if it begins as that thread's steps do."""
    effort: str | None = None
    service_tier: str | None = None
    max_output: int | None = None
    output_schema: dict[str, Any] | None = None
    first_token_timeout: float = 600
    idle_timeout: float = 120
    long_cache: bool = False
    web_search: bool = False
    """Whether to offer the provider's own search in place of `tools`."""


class Sent(Struct, frozen=True):
    """The request has left, so other work can no longer delay it."""


class ArgumentsDelta(Struct, frozen=True):
    """More of the arguments of a call that is not yet complete."""

    id: str
    name: str
    text: str


class NextTextCall(Struct, frozen=True):
    """A notice that a call which the model wrote as bare JSON has run straight on into another."""


class ReplyEnd(Struct, frozen=True):
    """The last chunk. A reply with calls is answered whatever its `stop`."""

    stop: Literal["end_turn", "max_tokens", "refusal"] = "end_turn"
    usage: Usage = Usage()
    limits: RateLimits | None = None
    service_tier: str | None = None
    """The tier that served it, if the provider can tell."""
    explanation: str = ""
    """The provider's reason for a refusal."""
    searches: int = 0
    continues: bool = False
    """Set on one that is not the last: the provider has billed a part, and goes on with another request."""
    miss: CacheMiss | None = None


Delta = TextDelta | ReasoningDelta | ArgumentsDelta
Chunk = Preparing | Sent | Delta | Text | Reasoning | ToolCall | NextTextCall | ReplyEnd


class Provider(Protocol):
    def stream(self, request: Request, cancel: CancelToken) -> Generator[Chunk, None, None]:
        """Yield one reply, or raise `ProviderError` or `Cancelled`. Closing the generator closes the connection.

        Deltas become items by themselves. To attach a signature, follow them with the whole `Text` or `Reasoning`,
        which takes their place. Yield each `ToolCall` as soon as it is complete, because it starts at once, and one
        that was cut off as it is: broken JSON never runs.
        """
