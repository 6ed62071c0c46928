"""The two lines around the prompt: what the thread is doing, and how it is set up."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from treadle import events
from treadle.frontends.phrases import counted, dollars
from treadle.frontends.terminal.layout import bold, cyan, dim, fit, flowed, one_line, red, yellow
from treadle.frontends.terminal.render.calls import duration

if TYPE_CHECKING:
    from treadle.host import ThreadView

SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
TICK = 0.1
VERBS = {"thinking": "Thinking", "running_tools": "Working", "compaction": "Compacting", "review": "Reviewing"}
OF_A_REPLY = events.TextDelta, events.ReasoningDelta, events.ToolDrafted, events.ToolStarted, events.UsageUpdated


class ActivityLine:
    def __init__(self) -> None:
        self.start("Working")

    def start(self, verb: str) -> None:
        self.began = time.time()
        self._verb, self._task, self._progress = verb, "", ""
        self._retry: tuple[events.Retrying, float] | None = None

    @property
    def seconds(self) -> float:
        return max(0, time.time() - self.began)

    def follow(self, event: object) -> None:
        if isinstance(event, (*OF_A_REPLY, events.Retrying, events.StatusChanged)):
            self._progress = ""
        match event:
            case events.Preparing():
                self._progress = one_line(event.message)
            case events.TurnStarted():
                self.start("Thinking")
                self._task = VERBS.get(event.kind, "")
            case events.StatusChanged():
                self._verb = VERBS.get(event.status, self._verb)
            case events.TextDelta() | events.ReasoningDelta() | events.ToolStarted():
                self._verb, self._retry = "Writing" if isinstance(event, events.TextDelta) else self._verb, None
            case events.PlanUpdated():
                self._task = next((one_line(step.step) for step in event.steps if step.status == "in_progress"), "")
            case events.Retrying():
                self._retry = (event, time.monotonic() + event.seconds)

    def row(self, columns: int, *, commanding: bool) -> str:
        doing = self._progress or bold(self._task or self._verb)
        if self._retry and (left := self._retry[1] - time.monotonic()) > 0:
            retry = self._retry[0]
            doing = f"{yellow(f'Retry {retry.attempt} in {duration(math.ceil(left))}')} {one_line(retry.reason)}"
        keys = "esc to cancel · ctrl+b background" if commanding and columns >= 60 else "esc to cancel"
        hint = f" ({duration(self.seconds)} · {keys})"
        spinner = cyan(SPINNER[int(self.seconds / TICK) % len(SPINNER)])
        return f"{spinner} {fit(doing, max(columns - len(hint) - 2, 16))}{dim(hint)}"


class StatusLine:
    def __init__(self, view: ThreadView) -> None:
        self.view = view
        self._limits = events.RateLimits()
        self._unconfined = False

    def follow(self, event: object) -> None:
        match event:
            case events.UsageUpdated():
                self.view = replace(self.view, context_tokens=event.context_tokens, usage=event.total)
                self._limits = event.limits or self._limits
            case events.Compacted():
                self.view = replace(self.view, context_tokens=event.tokens_after)
            case events.SandboxChanged():
                self._unconfined = event.backend == "none"  # whatever the mode asks for

    def rows(self, columns: int, jobs: int, around: Sequence[str]) -> list[str]:
        """The status line. In a narrow window the default profile gives way, and what is left takes more rows."""
        goal = self.view.settings.until
        parts = [*self._setup(), yellow(f"until {one_line(goal, 40)}" if goal else "")]
        parts += [cyan(counted(jobs, "job") if jobs else ""), *around]
        if len(flowed(parts, columns - 2)) > 1:
            parts = [part for part in parts if part != dim("default")]
        return [f"  {row}" for row in flowed(parts, columns - 2)]

    def _setup(self) -> list[str]:
        view, limits = self.view, self._limits
        if not view.model:
            return [yellow("no model: choose one with /model")]
        mode, used = "off" if self._unconfined else view.sandbox_mode, round(100 * view.context_tokens / view.window)
        return [
            cyan(one_line(f"{view.model} {view.settings.effort or ''}")),
            (dim if view.profile == "default" else yellow)(one_line(view.profile)),
            red("no sandbox") if mode == "off" else dim(mode),
            (yellow if used >= 80 else dim)(f"{used}% context"),
            "" if view.usage.cost is None else dim(dollars(view.usage.cost)),
            dim(_left(limits.requests_left, limits.tokens_left)),
        ]


def _left(requests: int | None, tokens: int | None) -> str:
    parts = ("" if requests is None else f"{requests:,} req", "" if tokens is None else f"{tokens // 1000:,}k tok")
    return f"{', '.join(filter(None, parts))} left" if any(parts) else ""
