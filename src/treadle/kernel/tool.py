"""What the kernel needs from a tool, and what a running tool gets from the kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from msgspec import Struct

from treadle.kernel.cancel import CancelToken
from treadle.kernel.events import ToolKind, ToolUpdated
from treadle.kernel.messages import Diff, Image, Status, ToolResult, encodable, subject_of
from treadle.kernel.provider import ToolSpec

if TYPE_CHECKING:
    from treadle.kernel.turn import Turn

Arguments = dict[str, Any]


def _path_argument(arguments: Arguments) -> Sequence[str]:
    return [path] if isinstance(path := arguments.get("path"), str) else []


class Traits(Struct, frozen=True):
    """What the scheduler, the policy and the faces know about a tool without running it."""

    kind: ToolKind = "other"
    read_only: bool = False
    parallel: bool = False
    """It runs beside other calls though it may write. Read-only tools always do."""
    needs_approval: bool = False
    safe: bool = False
    """It stays available in restricted mode."""
    deferred: bool = False
    """It is left out of requests, and found with `find_tools`."""
    paths: Callable[[Arguments], Sequence[str]] = _path_argument
    """The files that a call names. It must not raise."""
    propose: Callable[[Call], Sequence[Diff]] | None = None
    """The changes that a call would make, for an approval prompt."""
    preview: Callable[[Call], None] | None = None
    """Opts in to partial arguments. It changes nothing, and may raise `ToolError` to end the stream early."""


class Tool(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def spec(self) -> ToolSpec: ...

    @property
    def traits(self) -> Traits: ...

    def validate(self, arguments: Arguments) -> Arguments:
        """The arguments that `run` will get, or a `ToolError` that says how to fix them."""

    def run(self, call: Call) -> ToolResult:
        """Block until the call is done. Raise `ToolError` if it cannot be, and `Cancelled` when `call.cancel` flips."""


class Call:
    """One use of a tool, on its way through the hooks."""

    def __init__(self, turn: Turn, id: str, tool: Tool, arguments: Arguments) -> None:
        self.turn = turn
        self.engine = turn.engine
        self.cancel: CancelToken = turn.cancel
        self.id = id
        self.tool = tool
        self.arguments = arguments
        self.began = False
        self.finished = False
        self.update: Callable[[str], None] = self._update
        """Shows more live output. A hook may wrap it."""
        self.attached: dict[type, Any] = {}
        """What features keep with the call, by its type."""

    @property
    def paths(self) -> tuple[str, ...]:
        return tuple(self.tool.traits.paths(self.arguments))

    @property
    def title(self) -> str:
        if self.tool.traits.kind == "edit":
            return ", ".join(self.paths)
        return subject_of(self.arguments)

    def _update(self, text: str) -> None:
        """A call that has its result falls silent, so that it cannot disturb a later turn."""
        if not self.finished:
            self.engine.emit(ToolUpdated(self.id, text))

    def result(
        self, output: str, status: Status = "success", *, images: Sequence[Image] = (), diffs: Sequence[Diff] = ()
    ) -> ToolResult:
        return ToolResult(self.id, status, encodable(output), tuple(images), tuple(diffs), ran=self.began)
