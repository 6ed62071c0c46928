"""The model's checklist. It is kept with the thread, and survives compaction word for word."""

from typing import Annotated

import msgspec

from treadle.kernel.events import PlanStep, PlanUpdated
from treadle.kernel.state import Slot, State
from treadle.runtime.feature import Feature
from treadle.runtime.function import tool

STEPS = Slot[tuple[PlanStep, ...]]("plan", tuple[PlanStep, ...], ())


class Plan(Feature):
    @property
    def steps(self) -> tuple[PlanStep, ...]:
        return self.thread.get(STEPS)

    @tool(kind="think", reach="thread", read_only=True, safe=True)
    def plan(self, steps: Annotated[list[PlanStep], msgspec.Meta(max_length=100)]) -> str:
        """Set the plan (todo list) that the user sees, for a task of several steps. Send the whole list each time."""
        self.thread.set(STEPS, tuple(steps))
        self.thread.emit(PlanUpdated(self.steps))
        return f"Plan updated: {sum(step.status == 'completed' for step in steps)} of {len(steps)} steps completed."

    def after_undo(self, before: State) -> None:
        if self.steps != STEPS.get(before):
            self.thread.emit(PlanUpdated(self.steps))


def plan_text(state: State) -> str:
    return "\n".join(f"- [{step.status}] {step.step}" for step in STEPS.get(state))
