"""What a tool is, what it declares, and what a running tool is given."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from treadle.base.access import NOTHING, Access, Blocked, CallResources
from treadle.base.secrets import RedactedStream
from treadle.base.shell.script import Script, path_of
from treadle.kernel.errors import ConfigError
from treadle.kernel.events import ToolKind, ToolStarted, ToolUpdated
from treadle.kernel.messages import Arguments, CallDetails, Diff, ToolResult, map_strings, subject_of
from treadle.kernel.provider import ToolSpec
from treadle.kernel.scheduler import ScheduledCall
from treadle.kernel.turn import Turn
from treadle.runtime.thread import ThreadContext

T = TypeVar("T")
Reach = Literal["thread", "paths", "sandbox", "anywhere"]
"""Where a tool acts: only on Treadle's own state; on the paths that it names, through the sandbox; wherever the sandbox
lets it; or outside the sandbox."""


class Effects(Struct, frozen=True):
    """What one call will do, as its tool declares before it runs. Rules, checkpoints and instructions all read it."""

    paths: tuple[str, ...] = ()
    """The files that it names, as the model wrote them. A tool of the kind `edit` writes them."""
    title: str = ""
    """What a person is shown. By default its paths, or its first argument."""
    script: Script | None = None
    """The command line that it runs."""
    workdir: str = ""
    escalation: object = None
    """What the model asks for beyond the sandbox."""
    held: Access | None = None
    """Set if it acts on a process that is running already: the access that this has. The call is given no other."""


def path_argument(call: Call) -> Effects:
    """The effects of a call that names at most one file, in its argument `path`."""
    return Effects((path,) if isinstance(path := call.arguments.get("path"), str) else ())


class Traits(Struct, frozen=True):
    """What Treadle knows about a tool without running it. The defaults assume the worst."""

    kind: ToolKind = "other"
    reach: Reach = "anywhere"
    read_only: bool = False
    parallel: bool = False
    """It runs beside other calls though it may write. Read-only tools always do."""
    needs_approval: bool = False
    safe: bool = False
    """It stays available in restricted mode."""
    deferred: bool = False
    """It is left out of requests, and found with `find_tools`."""
    grammar: str = ""
    """See `ToolSpec.grammar`."""
    advanced: tuple[str, ...] = ()
    """The parameters that a small model is not shown, since it would fill in every one."""
    effects: Callable[[Call], Effects] = path_argument
    """It must not raise."""
    propose: Callable[[Call], Sequence[Diff]] | None = None
    """The changes that a call would make, for an approval prompt."""
    preview: Callable[[Call], None] | None = None
    """Opts in to partial arguments. It changes nothing, and may raise `ToolError` to end the stream early."""
    forward: Callable[[Arguments], tuple[str, Arguments]] | None = None
    """Set if a call only stands for another: it gives that one's tool and arguments."""
    adapt: Callable[[Arguments], Arguments] | None = None
    """Turns arguments in a form that a model learnt elsewhere into the tool's own, before anything judges them."""
    redirect: Callable[[Arguments], tuple[str, Arguments] | None] | None = None
    """Like `forward`, for a tool of which only some calls stand for another."""


class Outcome(NamedTuple):
    """A result, and why the sandbox stopped a part of the work. Unless that is final, the user is offered a retry."""

    result: ToolResult
    blocked: Blocked | None = None


class Tool(Protocol):
    """Something that a model can call. `@tool` makes one of a function."""

    @property
    def name(self) -> str: ...

    @property
    def spec(self) -> ToolSpec: ...

    @property
    def traits(self) -> Traits: ...

    def validate(self, arguments: Arguments) -> Arguments:
        """The arguments that `run` will get, or a `ToolError` that says how to fix them."""

    def run(self, call: Call) -> ToolResult | Outcome:
        """Block until the call is done. Raise `ToolError` if it cannot be, and `Cancelled` when `call.cancel` flips."""


Proceed = Callable[["Call"], ToolResult]


class Call(ScheduledCall):
    """One use of a tool, on its way through the pipeline."""

    def __init__(
        self,
        thread: ThreadContext,
        turn: Turn,
        id: str,
        tool: Tool,
        arguments: Arguments,
        given: Arguments,
        run: Proceed,
    ) -> None:
        traits = tool.traits
        super().__init__(
            turn, id, tool.name, "reads" if traits.read_only else "parallel" if traits.parallel else "alone"
        )
        self.thread, self.tool, self.arguments = thread, tool, arguments
        self.access = NOTHING
        """What it has been granted beyond the sandbox's base policy."""
        self.resources = CallResources()
        self.details: dict[str, Any] = {}
        """The fields of its `CallDetails`, as its tool and the stages learn them."""
        self._given, self._run, self._began_at = given, run, 0.0
        self._live = RedactedStream(thread.secrets.redactor)

    @property
    def effects(self) -> Effects:
        return self.tool.traits.effects(self)

    @property
    def paths(self) -> tuple[str, ...]:
        return self.effects.paths

    @property
    def title(self) -> str:
        if (effects := self.effects).title:
            return effects.title
        if self.tool.traits.kind == "edit":
            return ", ".join(effects.paths)
        return subject_of(self.arguments)

    @property
    def repeatable(self) -> bool:
        """Whether another process could make this call from the journal. That has no secrets, and no running parent."""
        return not (self.thread.parent or self.finished or "[redacted:" in repr(self._given))

    def context(self, kind: type[T]) -> T:
        """The `context` that the program gave this thread, or the one above it. It must be a `kind`."""
        if not isinstance(given := self.thread.own.context, kind):
            raise ConfigError(f"The thread needs a context of the type {kind.__name__}, not {type(given).__name__}.")
        return given

    def places(self, effects: Effects) -> tuple[Path, tuple[Path, ...]]:
        """The absolute forms of the folder in which it works, and of the files that it names."""
        cwd = path_of(effects.workdir, self.thread.cwd) if effects.workdir else self.thread.cwd
        return cwd, tuple(cwd / os.path.expanduser(path.replace("\0", "")) for path in effects.paths)

    def update(self, text: str) -> None:
        """Show more live output. What may be the start of a secret waits for the rest."""
        self._live.redactor = self.thread.secrets.redactor
        self._show(self._live.feed(text))

    def announcement(self) -> ToolStarted:
        title, paths = map_strings((self.title, self.paths), self.thread.redact)
        return ToolStarted(self.id, self.tool.name, self._given, self.tool.traits.kind, title, paths)

    def begin(self) -> None:
        super().begin()
        self._began_at = self.turn.engine.clock.now()

    def run(self) -> ToolResult:
        result = self._run(self)
        self._show(self._live.end())
        if self._began_at and (seconds := int(self.turn.engine.clock.now() - self._began_at)):
            self.details["seconds"] = seconds
        if not self.details:
            return result
        return replace(result, details=map_strings(CallDetails(**self.details), self.thread.redact))

    def _show(self, text: str) -> None:
        """A call that has its result falls silent, so that it cannot disturb a later turn."""
        if text and not self.finished:
            self.turn.engine.emit(ToolUpdated(self.id, text))
