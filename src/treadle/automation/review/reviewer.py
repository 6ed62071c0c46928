"""Runs a review as a turn. The reviewer starts with a clean context, and only its findings enter the history."""

from functools import partial

from msgspec.structs import replace

from treadle.api.thread import Thread
from treadle.automation.review.changes import ReviewTarget, changes_in
from treadle.automation.review.findings import Review
from treadle.base.config.settings import Profile
from treadle.integrations.subagents import SubAgents
from treadle.kernel.errors import TurnStopped
from treadle.kernel.events import TextDelta
from treadle.kernel.messages import Message, Stop, Text, new_id
from treadle.kernel.turn import Turn
from treadle.limits.output import OutputShape
from treadle.runtime.thread import ThreadContext

PROFILE = Profile(
    "Find faults in a change",
    tools=("shell", "job", "read", "grep", "glob", "recall"),
    listed=("shell", "read", "grep", "glob"),
    read_only=True,
    prompt="""\
You are reviewing a change, and can alter nothing. Report faults that the change introduces and that its author would \
want to fix: wrong results, crashes, lost data, security holes, races, broken callers. Read the surrounding code to \
confirm each one. Leave out matters of taste, guesses, and faults that were there before. No findings is a good answer \
for a sound change.""",
)


def review(thread: Thread, target: str = "", focus: str = "") -> Turn[Review]:
    """Queue a review, and return its turn at once, as `Thread.send` does. The result's `value` is a `Review`.

    `target` is empty for uncommitted work, or names a commit, a range `A..B`, or a branch to compare this one with.
    """
    agents = thread.feature(SubAgents)
    engine = agents.thread.engine
    agents.thread.announce()
    return engine.submit(Turn(engine, kind="review", work=partial(_work, agents, target, focus)))


def _work(agents: SubAgents, target: str, focus: str, turn: Turn) -> Stop:
    thread = agents.thread
    turn.engine.show("thinking")
    profiles = {"review": PROFILE} | thread.settings.profiles
    with agents.open(None, thread.cwd, profile="review", profiles=profiles) as reviewer:
        changes = changes_in(reviewer, target.strip(), turn.cancel)
        nothing = Review((), f"There is nothing to review in {changes.title}.")
        turn.value = _ask(agents, reviewer, turn, changes, focus) if changes.files else nothing
    turn.text = turn.value.text
    turn.note(f"The user asked for a review of {changes.title}. {focus}".strip())
    thread.emit(TextDelta(turn.text))
    turn.engine.add(Message(new_id(), "assistant", (Text(turn.text),)))
    return "end_turn"


def _ask(agents: SubAgents, reviewer: ThreadContext, turn: Turn, changes: ReviewTarget, focus: str) -> Review:
    task = f"Review {changes.title}. {focus}".strip()
    result = agents.supervise(reviewer, turn, turn.id, f"{task}\n\n{changes.text}", OutputShape(Review))
    turn.cancel.check()
    if not isinstance(found := result.value, Review):
        stop: Stop = "error" if result.stop == "end_turn" else result.stop
        raise TurnStopped(f"The review did not finish. {result.error}".strip(), stop)
    located = (replace(f, path=changes.located(f.path)) for f in found.findings)
    ordered = sorted(located, key=lambda f: (f.SEVERITIES.index(f.severity), f.path, f.line))
    return replace(found, findings=tuple(ordered))
