"""Keeps a small model on its task. It acts only under a profile that is `brief`."""

import os
import re
from collections.abc import Generator
from contextlib import closing

from msgspec.structs import replace

from treadle.base.config.profiles import SMALL_WINDOW
from treadle.kernel.cancel import CancelToken
from treadle.kernel.hooks import Proceed
from treadle.kernel.messages import ToolCall, ToolResult
from treadle.kernel.provider import ArgumentsDelta, Chunk, NextTextCall, Provider, ReplyEnd, Request, ToolSpec
from treadle.kernel.step import Step
from treadle.kernel.tool import Call
from treadle.kernel.turn import Turn
from treadle.runtime.thread import Feature, ThreadContext

MOST_NAMES = 30
MOST_NUDGES = 2
CHANGES = ("write", "edit")
LONG_TEXT = 1500
RARELY_NEEDED = {
    "shell": ("timeout", "background", "tty", "workdir", "escalate"),
    "read": ("limit",),
    "edit": ("replace_all",),
}
"""A small model fills in every argument that it is shown."""
ONLY_TOLD = "Nothing has been changed yet. If the task needs a change, make it yourself now, with a tool call."
ANNOUNCEMENT = r"\b(I will|I'll|I need to|[Ll]et me(?! know)|[Ll]et's)\b"
ONLY_ANNOUNCED = "Do that now, with a tool call."
STILL_FAILING = "Your last call failed, so the task is not done. Correct that with a tool call."


class SmallModelSupport(Feature):
    def __init__(self, scope: ThreadContext) -> None:
        super().__init__(scope)
        self._nudges = 0
        self._changed = False
        self._failed = False

    def before_turn(self, turn: Turn) -> None:
        self._nudges, self._changed, self._failed = 0, False, False
        if self.scope.profile.brief and not turn.engine.state.messages and (names := self._names()):
            turn.note(f"Files here: {names}")

    def before_request(self, request: Request, cancel: CancelToken) -> Request:
        if not self.scope.profile.brief:
            return request
        tools, model = {tool.name: _plainer(tool) for tool in request.tools}, request.model
        model = replace(model, provider=_CutShort(model.provider))
        # It garbles most edits, so `edit` is held back until it meets a text that is too long to write again.
        texts = (result.output for message in request.messages for result in message.results)
        if "write" in tools and model.window <= SMALL_WINDOW and all(len(text) < LONG_TEXT for text in texts):
            tools.pop("edit", None)
        return replace(request, model=model, tools=tuple(tools.values()))

    def around_call(self, call: Call, proceed: Proceed) -> ToolResult:
        name = call.tool.name
        if not self.scope.profile.brief or name in self.scope.toolbox.own:
            return proceed(call)
        if name == "read":
            return _labelled(call, proceed(call))
        if name in CHANGES:
            from treadle.tools.files.write_checks import slip_in

            if slip := slip_in(call):
                return call.result(slip, "error")
        return proceed(call)

    def after_step(self, turn: Turn, step: Step) -> None:
        if step.results:
            self._changed |= any(result.diffs for result in step.results)
            self._failed = step.results[-1].status == "error"

    def before_stop(self, turn: Turn, step: Step) -> str | None:
        if not self.scope.profile.brief or self.scope.read_only or self._nudges == MOST_NUDGES:
            return None
        nudge = self._nudge(step.reply.text) if step.end.stop != "refusal" else None
        self._nudges += bool(nudge)
        return nudge

    def _nudge(self, answer: str) -> str | None:
        if re.search(ANNOUNCEMENT, answer):
            return ONLY_ANNOUNCED
        if self._failed:
            return STILL_FAILING
        return ONLY_TOLD if "```" in answer and not self._changed else None

    def _names(self) -> str:
        with os.scandir(self.scope.cwd) as entries:
            names = sorted(entry.name + "/" * entry.is_dir() for entry in entries if entry.name[0] not in "._")
        return ", ".join(names[:MOST_NAMES]) + ", ..." * (len(names) > MOST_NAMES)


class _CutShort:
    """Ends a reply where it runs on blindly: into a repeat, a change to what it has yet to see, or more bare JSON."""

    def __init__(self, provider: Provider) -> None:
        self._provider = provider

    def stream(self, request: Request, cancel: CancelToken) -> Generator[Chunk, None, None]:
        made: list[tuple[str, str]] = []
        with closing(self._provider.stream(request, cancel)) as chunks:
            for chunk in chunks:
                if isinstance(chunk, NextTextCall):
                    yield ReplyEnd()
                    return
                if isinstance(chunk, ArgumentsDelta | ToolCall):
                    call = (chunk.name, chunk.arguments) if isinstance(chunk, ToolCall) else None
                    unseen = chunk.name in CHANGES and any(name == "read" for name, _ in made)
                    if unseen or call in made:
                        yield ReplyEnd()
                        return
                    made += [call] if call else []
                yield chunk


def _plainer(tool: ToolSpec) -> ToolSpec:
    if not (hidden := set(RARELY_NEEDED.get(tool.name, ())) - set(tool.schema.get("required", ()))):
        return tool
    properties = {name: shape for name, shape in tool.schema.get("properties", {}).items() if name not in hidden}
    return replace(tool, schema=tool.schema | {"properties": properties})


def _labelled(call: Call, result: ToolResult) -> ToolResult:
    """Some chat templates pass a result off as the user's words, and the model then takes a file for a request."""
    if result.status != "success" or result.images:
        return result
    return replace(result, output=f"Contents of {call.arguments['path']}:\n```\n{result.output}\n```")
