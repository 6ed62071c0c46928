"""The base class of everything optional that joins a thread."""

from collections.abc import Generator, Iterable, Sequence
from functools import cached_property

from treadle.kernel.cancel import CancelToken
from treadle.kernel.hooks import TurnHooks
from treadle.kernel.messages import ToolResult
from treadle.kernel.provider import Chunk, Request
from treadle.runtime.function import FunctionTool
from treadle.runtime.thread import ThreadContext
from treadle.runtime.tool import Call, Proceed, Tool

Reply = Generator[Chunk, None, None]


class Feature(TurnHooks):
    """One capability of one thread. Constructing it must be cheap, since that delays the first request.

    Besides the moments of a turn, it can join the two pipelines, but only outside their fixed stages.
    """

    def __init__(self, thread: ThreadContext) -> None:
        self.thread = thread

    def instructions(self) -> str:
        """Its part of the system prompt, read when an epoch begins. What changes later goes in a note."""
        return ""

    def tools(self) -> Iterable[Tool]:
        """Its tools, asked for before each step. By default, its methods that are marked `@tool`."""
        return self._marked

    def unlisted(self, offered: Sequence[Tool]) -> Iterable[Tool]:
        """Those of its tools that a request need not offer beside the others. They can still be called."""
        return ()

    def late_tools(self, name: str = "") -> Iterable[Tool]:
        """Tools that are known only while running, and so are never listed: all, or at least the one with `name`."""
        return ()

    def before_request(self, request: Request, cancel: CancelToken) -> Request:
        """The request to send in place of this one. It sees every request, those on the side too."""
        return request

    def on_reply(self, request: Request, reply: Reply) -> Reply:
        """The chunks to pass on in place of the provider's."""
        return reply

    @property
    def wraps_calls(self) -> bool:
        """Whether the next step's calls pass through `around_call`."""
        return type(self).around_call is not Feature.around_call

    def around_call(self, call: Call, proceed: Proceed) -> ToolResult:
        """Wrap a call, on its own worker. The first feature is the outermost, and `proceed` never raises."""
        return proceed(call)

    @cached_property
    def _marked(self) -> list[Tool]:
        members = {name: member for kind in reversed(type(self).__mro__) for name, member in vars(kind).items()}
        return [getattr(self, name) for name, member in members.items() if isinstance(member, FunctionTool)]
