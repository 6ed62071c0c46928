"""The part of `treadle exec` that works in copies of the workspace: `--worktree` and `--attempts`."""

import argparse
import shlex
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from treadle import Agent, ConfigError, Event, SubAgentEvent, TurnFinished, run_attempts, run_in_copy
from treadle.events import AttemptApplied, PatchSaved
from treadle.frontends.cli.progress import Progress, lines_for, summary, trace


def run_in_copies(
    agent: Agent, options: argparse.Namespace, prompt: str, show: Callable[[Event], None] | None, **turn: Any
) -> TurnFinished:
    """Run the prompt in one copy, or race several. `turn` holds the `images`, `output` and `cancel` of each turn."""
    if options.latest or options.resume or options.ephemeral:
        raise ConfigError("--worktree and --attempts start new, saved threads: no --continue, --resume or --ephemeral.")
    racing = options.attempts is not None or options.models
    if racing and options.worktree:
        raise ConfigError("Use --attempts, which applies the winner, or --worktree, which applies nothing.")
    show, tracer = show or _CopyProgress(agent, applies=racing).show, trace()

    def show_all(event: Event) -> None:
        show(event)
        if options.verbose:
            tracer(event)

    if not racing:
        return run_in_copy(agent, prompt, on_event=show_all, **turn)
    models = [name.strip() for name in (options.models or "").split(",") if name.strip()]
    return run_attempts(agent, prompt, options.attempts, models=models, on_event=show_all, **turn)


class _CopyProgress(Progress):
    def __init__(self, agent: Agent, *, applies: bool) -> None:
        super().__init__(agent.cwd)
        self._remark = "" if agent.settings.checkpoints else "checkpoints are off"
        self._workspace, self._applies = shlex.quote(str(agent.workspace)), applies

    def show(self, event: Event) -> None:
        match event:
            case SubAgentEvent(event=TurnFinished() as result) if self._applies:
                ending = "passed" if result.stop == "end_turn" else result.error.partition("\n")[0] or result.stop
                lines = [f"[{event.call_id}] {ending} (thread {event.thread_id})"]
            case SubAgentEvent() if self._applies:
                lines = [f"[{event.call_id}] {line}" for line in lines_for(event.event)]
            case AttemptApplied():
                lines = [f"Applied attempt {event.number}."]
            case PatchSaved():
                lines = [f"To take these changes: git -C {self._workspace} apply {shlex.quote(event.path)}"]
            case TurnFinished():
                result = replace(event, error="Cancelled.") if event.stop == "cancelled" else event
                remark = self._remark if self._applies else "in the copy, not in your workspace"
                lines = summary(result, self._folder, remark)
            case _:
                return super().show(event)
        return self._print(lines, after_text=self._live)
