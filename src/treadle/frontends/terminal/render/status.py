"""The two lines around the prompt: what the thread is doing, and how it is set up."""

import math
import time

import treadle  # the agent loads only when one of its names is used
from treadle import Event, TreadleError, events
from treadle.frontends.terminal.layout import bold, cyan, dim, fit, flowed, one_line, red, yellow
from treadle.frontends.terminal.render.calls import duration

SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
TICK = 0.1
VERBS = {"thinking": "Thinking", "running_tools": "Working", "compaction": "Compacting", "review": "Reviewing"}


class ActivityLine:
    def __init__(self) -> None:
        self.start("Working")

    def start(self, verb: str) -> None:
        self._began = time.monotonic()
        self._verb, self._task, self._progress = verb, "", ""
        self._retry: tuple[events.Retrying, float] | None = None

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def follow(self, event: Event) -> None:
        self._progress = one_line(event.message) if isinstance(event, events.Preparing) else ""
        match event:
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

    def row(self, columns: int) -> str:
        doing = self._progress or bold(self._task or self._verb)
        if self._retry and (left := self._retry[1] - time.monotonic()) > 0:
            retry = self._retry[0]
            doing = f"{yellow(f'Retry {retry.attempt} in {math.ceil(left)}s')} {one_line(retry.reason)}"
        hint = f" ({duration(self.seconds)} · esc to cancel)"
        spinner = cyan(SPINNER[int(self.seconds / TICK) % len(SPINNER)])
        return f"{spinner} {fit(doing, max(columns - len(hint) - 2, 16))}{dim(hint)}"


class StatusLine:
    def __init__(self, thread: "treadle.Thread") -> None:
        self._thread = thread
        self._context = thread.state.context_tokens
        self._limits = events.RateLimits()
        self._unconfined = False
        self.has_model = False
        self._refresh()

    def follow(self, event: Event) -> None:
        match event:
            case events.UsageUpdated():
                self._context, self._limits = event.context_tokens, event.limits or self._limits
            case events.Compacted():
                self._context = event.tokens_after
            case events.SandboxChanged():
                self._unconfined = event.backend == "none"  # whatever the mode asks for
            case events.SettingsChanged():
                pass
            case _:
                return
        self._refresh()

    def recount(self) -> None:
        """Refresh after a command, which may have changed the history or made a model usable."""
        state = self._thread.state
        uncounted = state.messages and not state.context_tokens and self.has_model
        self._context = self._thread.feature(treadle.Compaction).usage().tokens if uncounted else state.context_tokens
        self._refresh()

    def _refresh(self) -> None:
        thread = self._thread
        try:
            model, profile = thread.model, thread.profile
        except TreadleError:
            self.has_model, self._parts = False, [yellow("no model: choose one with /model")]
            return
        self.has_model = True
        mode = "off" if self._unconfined else thread.sandbox_mode
        used = round(100 * self._context / model.window)
        cost, limits = self._thread.state.usage.cost, self._limits
        self._parts = [
            cyan(one_line(f"{model.id} {thread.settings.effort or ''}")),
            (dim if profile == "default" else yellow)(one_line(profile)),
            red("no sandbox") if mode == "off" else dim(one_line(mode)),
            (yellow if used >= 80 else dim)(f"{used}% context"),
            "" if cost is None else dim(dollars(cost)),
            dim(_left(limits.requests_left, limits.tokens_left)),
        ]

    def rows(self, columns: int) -> list[str]:
        """The status line. In a narrow window the default profile gives way, and what is left takes more rows."""
        parts = self._parts
        if len(flowed(parts, columns - 2)) > 1:
            parts = [part for part in parts if part != dim("default")]
        return [f"  {row}" for row in flowed(parts, columns - 2)]


def dollars(cost: float) -> str:
    return f"${cost:.4f}" if 0 < cost < 0.01 else f"${cost:.2f}"


def _left(requests: int | None, tokens: int | None) -> str:
    parts = ("" if requests is None else f"{requests:,} req", "" if tokens is None else f"{tokens // 1000:,}k tok")
    return f"{', '.join(filter(None, parts))} left" if any(parts) else ""
