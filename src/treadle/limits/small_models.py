"""Keeps a small model on its task. It acts only under a profile that is `brief`."""

import os
import re

from msgspec.structs import replace

from treadle.kernel.cancel import CancelToken
from treadle.kernel.messages import ToolCall
from treadle.kernel.provider import ArgumentsDelta, NextTextCall, ReplyEnd, Request, ToolSpec
from treadle.kernel.step import Step
from treadle.kernel.turn import Turn
from treadle.runtime.feature import Feature, Reply
from treadle.runtime.thread import ThreadContext
from treadle.runtime.tool import Traits
from treadle.runtime.toolbox import Toolbox

MAX_NAMES = 30
MAX_NUDGES = 2
ONLY_TOLD = (
    "Code in a reply is not saved, so no file has changed. To save it, reply with only this call:\n"
    '{"name": "write", "arguments": {"path": "...", "content": "..."}}'
)
QUOTED_CALL = r'\{\s*"name"\s*:\s*"\w+"\s*,\s*"arguments"'
ONLY_QUOTED = "That call was only text, so it did not run. Reply with just its JSON: no other words, and no code fence."
ANNOUNCEMENT = r"\b(I will|I'll|I need to|[Ll]et me(?! know)|[Ll]et's)\b"
ONLY_ANNOUNCED = "Do that now, with a tool call."
STILL_FAILING = "Your last call failed, so the task is not done. Correct that with a tool call."


class SmallModelSupport(Feature):
    def __init__(self, thread: ThreadContext, toolbox: Toolbox) -> None:
        super().__init__(thread)
        self._toolbox = toolbox
        self._nudges, self._changed, self._failed = 0, False, False

    def before_turn(self, turn: Turn) -> None:
        self._nudges, self._changed, self._failed = 0, False, False
        if self.thread.profile.brief and not turn.engine.state.messages and (names := self._names()):
            turn.note(f"Files here: {names}")

    def before_request(self, request: Request, cancel: CancelToken) -> Request:
        brief = self.thread.profile.brief
        return replace(request, tools=tuple(map(self._plainer, request.tools))) if brief else request

    def on_reply(self, request: Request, reply: Reply) -> Reply:
        return self._cut_short(reply) if self.thread.profile.brief else reply

    def after_step(self, turn: Turn, step: Step) -> None:
        if step.results:
            self._changed |= any(result.diffs for result in step.results)
            self._failed = step.results[-1].status == "error"

    def before_stop(self, turn: Turn, step: Step) -> str | None:
        if not self.thread.profile.brief or self.thread.read_only or step.end.stop == "refusal":
            return None
        self._nudges += bool(nudge := self._nudge(step.reply.text))
        return nudge if self._nudges <= MAX_NUDGES else None

    def _nudge(self, answer: str) -> str | None:
        if re.search(QUOTED_CALL, answer):
            return ONLY_QUOTED
        if "```" in answer and not self._changed:
            return ONLY_TOLD
        return ONLY_ANNOUNCED if re.search(ANNOUNCEMENT, answer) else STILL_FAILING if self._failed else None

    def _names(self) -> str:
        with os.scandir(self.thread.cwd) as entries:
            names = sorted(entry.name + "/" * entry.is_dir() for entry in entries if entry.name[0] not in "._")
        return ", ".join(names[:MAX_NAMES]) + ", ..." * (len(names) > MAX_NAMES)

    def _cut_short(self, reply: Reply) -> Reply:
        """The reply up to where it runs on blindly: into a repeat, a change to what it has yet to see, or more JSON."""
        made: list[tuple[str, str]] = []
        for chunk in reply:
            repeats = isinstance(chunk, ToolCall) and (chunk.name, chunk.arguments) in made
            edits = isinstance(chunk, ArgumentsDelta | ToolCall) and self._traits(chunk.name).kind == "edit"
            unseen = edits and any(self._traits(name).kind == "read" for name, _ in made)
            if repeats or unseen or isinstance(chunk, NextTextCall):
                yield ReplyEnd()
                return
            if isinstance(chunk, ToolCall):
                made.append((chunk.name, chunk.arguments))
            yield chunk

    def _plainer(self, spec: ToolSpec) -> ToolSpec:
        if not (hidden := self._traits(spec.name).advanced):
            return spec
        properties = {name: shape for name, shape in spec.schema["properties"].items() if name not in hidden}
        return replace(spec, schema=spec.schema | {"properties": properties})

    def _traits(self, name: str) -> Traits:
        return tool.traits if (tool := self._toolbox.find(name)) else Traits()
