"""The model's checklist. It is kept with the thread, and survives compaction word for word."""

from typing import Annotated

import msgspec

from treadle.kernel.events import PlanStep, PlanUpdated
from treadle.kernel.state import State
from treadle.kernel.tool import Call
from treadle.runtime.function import tool


@tool(kind="think", read_only=True, safe=True, deferred=True)
def plan(steps: Annotated[list[PlanStep], msgspec.Meta(max_length=100)], call: Call) -> str:
    """Set the plan (todo list) that the user sees, for a task of several steps. Send the whole list each time."""
    call.engine.remember("plan", msgspec.to_builtins(steps))
    call.engine.emit(PlanUpdated(tuple(steps)))
    return f"Plan updated: {sum(step.status == 'completed' for step in steps)} of {len(steps)} steps completed."


def current_plan(state: State) -> tuple[PlanStep, ...]:
    return msgspec.convert(state.facts.get("plan", ()), tuple[PlanStep, ...])


def plan_text(state: State) -> str:
    return "\n".join(f"- [{step.status}] {step.step}" for step in current_plan(state))
