"""What a tool, a feature or a provider of your own is written with."""

from treadle.integrations.hooks.feature import HookInput, HookResult
from treadle.kernel.cancel import CancelToken
from treadle.kernel.hooks import Failure
from treadle.kernel.provider import ArgumentsDelta, Chunk, Model, Provider, ReplyEnd, Request, Sent, ToolSpec
from treadle.kernel.state import Slot, State
from treadle.kernel.step import Step
from treadle.kernel.turn import Turn
from treadle.runtime.feature import Feature
from treadle.runtime.function import FunctionTool, tool
from treadle.runtime.thread import ThreadContext
from treadle.runtime.tool import Call, Effects, Outcome, Proceed, Tool, Traits

__all__ = [
    "ArgumentsDelta", "Call", "CancelToken", "Chunk", "Effects", "Failure", "Feature", "FunctionTool", "HookInput",
    "HookResult", "Model", "Outcome", "Proceed", "Provider", "ReplyEnd", "Request", "Sent", "Slot", "State", "Step",
    "ThreadContext", "Tool", "ToolSpec", "Traits", "Turn", "tool",
]  # fmt: skip
