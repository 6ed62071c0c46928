"""Runs a review as a turn. The reviewer starts with a clean context, and only its findings enter the history."""

from functools import partial

from msgspec.structs import replace

from treadle.api.thread import Thread
from treadle.automation.review.changes import ReviewTarget, changes_in
from treadle.automation.review.findings import Review
from treadle.base.config.settings import Profile
from treadle.integrations.subagents import inherited, supervise
from treadle.kernel.errors import TurnStopped
from treadle.kernel.events import MessageAdded, TextDelta, TurnFinished
from treadle.kernel.messages import Message, Stop, Text, new_id
from treadle.kernel.state import Added
from treadle.kernel.turn import Turn
from treadle.runtime.thread import Feature, ThreadContext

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


def review(thread: Thread, target: str = "", focus: str = "") -> Turn:
    """Queue a review, and return its turn at once, as `Thread.send` does. The result's `value` is a `Review`.

    `target` is empty for uncommitted work, or names a commit, a range `A..B`, or a branch to compare this one with.
    """
    engine = thread.scope.engine
    return engine.submit(Turn(engine, kind="review", work=partial(thread.feature(Reviewer).work, target, focus)))


class Reviewer(Feature):
    def __init__(self, scope: ThreadContext) -> None:
        super().__init__(scope)
        self._review: Review | None = None

    def work(self, target: str, focus: str, turn: Turn) -> Stop:
        scope, engine = self.scope, turn.engine
        engine.show("thinking")
        profiles = {"review": PROFILE} | scope.settings.profiles
        with scope.agent.thread(parent=scope, profile="review", profiles=profiles, **inherited(scope)) as reviewer:
            changes = changes_in(reviewer, target.strip(), turn.cancel)
            if changes.files:
                self._review = self._ask(reviewer, turn, changes, focus)
            else:
                self._review = Review((), f"There is nothing to review in {changes.title}.")
        turn.text = self._review.text
        turn.note(f"The user asked for a review of {changes.title}. {focus}".strip())
        answer = Message(new_id(), "assistant", (Text(turn.text),))
        engine.record(Added(message=answer))
        engine.emit(TextDelta(turn.text))
        engine.emit(MessageAdded(answer))
        return "end_turn"

    def after_turn(self, turn: Turn, result: TurnFinished) -> TurnFinished:
        found, self._review = self._review, None
        return replace(result, value=found) if found else result

    def _ask(self, reviewer: Thread, turn: Turn, changes: ReviewTarget, focus: str) -> Review:
        task = f"Review {changes.title}. {focus}".strip()
        result = supervise(reviewer, turn, turn.id, f"{task}\n\n{changes.text}", Review)
        turn.cancel.check()
        if not isinstance(found := result.value, Review):
            stop: Stop = "error" if result.stop == "end_turn" else result.stop
            raise TurnStopped(f"The review did not finish. {result.error}".strip(), stop)
        located = (replace(f, path=changes.located(f.path)) for f in found.findings)
        ordered = sorted(located, key=lambda f: (f.SEVERITIES.index(f.severity), f.path, f.line))
        return replace(found, findings=tuple(ordered))
