"""What a hook is told, and what it can answer."""

from typing import Any

from msgspec import Struct

from treadle.base.config.settings import HookEvent
from treadle.kernel.messages import ToolResult


class HookInput(Struct, frozen=True):
    event: HookEvent
    thread_id: str
    cwd: str
    tool: str = ""
    call_id: str = ""
    arguments: dict[str, Any] = {}
    paths: tuple[str, ...] = ()
    """The files that the call names."""
    result: ToolResult | None = None
    text: str = ""
    """The prompt, the final answer, or the focus of a compaction."""
    automatic: bool = False
    """Whether the user did not ask for the compaction or, at `stop`, a hook has already kept this turn going."""


class HookResult(Struct, frozen=True):
    block: str = ""
    """A reason to refuse the call, prompt or compaction, to fault the result, or to keep the model working."""
    ask: str = ""
    """A reason to ask the user before the call."""
    context: str = ""
    """More for the model to know."""
    arguments: dict[str, Any] | None = None
    """New arguments for the call."""
    text: str | None = None
    """New text for the prompt, or for the tool's output."""
    stop: str = ""
    """A reason to end the turn."""
    warning: str = ""
    """Words for the user alone."""
