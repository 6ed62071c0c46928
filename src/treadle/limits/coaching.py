"""Keeps a small model on its task. It acts only under a profile that is `brief`."""

import os

from msgspec.structs import replace

from treadle.kernel.cancel import CancelToken
from treadle.kernel.hooks import Proceed
from treadle.kernel.messages import ToolResult
from treadle.kernel.provider import Request, ToolSpec
from treadle.kernel.step import Step
from treadle.kernel.tool import Call
from treadle.kernel.turn import Turn
from treadle.scope import Feature, Scope

MOST_NAMES = 30
MOST_NUDGES = 2
RARELY_NEEDED = {"shell": ("timeout", "tty", "workdir", "escalate"), "read": ("limit",), "edit": ("replace_all",)}
"""A small model fills in every argument that it is shown."""
ONLY_TOLD = "Nothing has been changed yet. If the task needs a change, make it yourself now, with a tool call."
STILL_FAILING = "Your last call failed, so the task is not done. Correct that with a tool call."


class Coaching(Feature):
    def __init__(self, scope: Scope) -> None:
        super().__init__(scope)
        self._nudges = 0
        self._changed = False
        self._failed = False

    def before_turn(self, turn: Turn) -> None:
        self._nudges, self._changed, self._failed = 0, False, False
        if self.scope.profile.brief and not turn.engine.state.messages and (names := self._names()):
            turn.note(f"Files here: {names}")

    def before_request(self, request: Request, cancel: CancelToken) -> Request:
        return replace(request, tools=tuple(map(_plainer, request.tools))) if self.scope.profile.brief else request

    def around_call(self, call: Call, proceed: Proceed) -> ToolResult:
        name = call.tool.name
        if name not in ("write", "edit") or name in self.scope.toolbox.own or not self.scope.profile.brief:
            return proceed(call)
        from treadle.limits.slips import watched

        return watched(call, proceed)

    def after_step(self, turn: Turn, step: Step) -> None:
        if step.results:
            self._changed |= any(result.diffs for result in step.results)
            self._failed = step.results[-1].status == "error"

    def before_stop(self, turn: Turn, step: Step) -> str | None:
        if not self.scope.profile.brief or self.scope.read_only or self._nudges == MOST_NUDGES:
            return None
        only_told = not self._changed and "```" in step.reply.text
        nudge = STILL_FAILING if self._failed else ONLY_TOLD if only_told else None
        self._nudges += bool(nudge)
        return nudge

    def _names(self) -> str:
        with os.scandir(self.scope.cwd) as entries:
            names = sorted(entry.name + "/" * entry.is_dir() for entry in entries if entry.name[0] not in "._")
        return ", ".join(names[:MOST_NAMES]) + ", ..." * (len(names) > MOST_NAMES)


def _plainer(tool: ToolSpec) -> ToolSpec:
    if not (hidden := set(RARELY_NEEDED.get(tool.name, ())) - set(tool.schema.get("required", ()))):
        return tool
    properties = {name: shape for name, shape in tool.schema.get("properties", {}).items() if name not in hidden}
    return replace(tool, schema=tool.schema | {"properties": properties})
