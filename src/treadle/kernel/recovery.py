"""How a turn that was cut short is brought to a valid end. No call is ever run again."""

from collections.abc import Iterator

from treadle.kernel.history import unanswered
from treadle.kernel.messages import ToolResult, answer
from treadle.kernel.state import Added, Record, Resumed, State, TurnEnded

OUTCOME_UNKNOWN = (
    "Outcome unknown: Treadle stopped while this call was running. It was not run again. "
    "Check what it did before repeating it."
)
NEVER_STARTED = "Cancelled: this call never started."


def recovery_records(state: State) -> Iterator[Record]:
    """The records that close a turn which its writer left open."""
    if state.turn_id is None:
        return
    yield Resumed()
    for call in unanswered(state.messages):
        if call.id in state.running:
            yield Added(message=answer(ToolResult(call.id, "error", OUTCOME_UNKNOWN)))
        else:
            yield Added(message=answer(ToolResult(call.id, "cancelled", NEVER_STARTED, ran=False)))
    yield TurnEnded(stop="cancelled")
