"""What Treadle and the engine's process say to each other, as lines of JSON over pipes."""

from msgspec import Struct

from treadle.kernel.errors import Fault
from treadle.kernel.events import Preparing, TextDelta
from treadle.kernel.messages import Message
from treadle.kernel.provider import ReplyEnd, ToolSpec


class EngineOptions(Struct, frozen=True):
    """The engine's one argument."""

    sources: tuple[str, ...]
    store: str
    window: int


class EngineRequest(Struct, frozen=True):
    """A request for one reply. Any further input, an empty line too, ends the reply early."""

    system: str
    messages: tuple[Message, ...]
    tools: tuple[ToolSpec, ...]
    max_output: int
    thinking: bool = False
    wants_json: bool = False


class Ready(Struct, frozen=True, tag=True):
    """The report that the model is loaded."""


class Done(Struct, frozen=True, tag=True):
    end: ReplyEnd


class Failed(Struct, frozen=True, tag=True):
    message: str
    fault: Fault = "rejected"


EngineReport = Preparing | Ready | TextDelta | Done | Failed
"""What the engine sends. Each `EngineRequest` gets exactly one `Done` or `Failed`."""
