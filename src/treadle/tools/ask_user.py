"""Questions from the model to the user."""

from collections.abc import Iterable, Sequence
from typing import Annotated

from msgspec import Meta

from treadle.kernel.cancel import PendingAnswer
from treadle.kernel.errors import ToolError
from treadle.kernel.events import QuestionAsked
from treadle.runtime.feature import Feature
from treadle.runtime.function import tool
from treadle.runtime.tool import Call, Tool

Question = Annotated[str, Meta(min_length=1, max_length=10_000)]
Options = Annotated[tuple[str, ...], Meta(max_length=20)]
YES = ("yes", "y", "ok")
NO = ("no", "n")


class Questions(Feature):
    @tool(read_only=True, reach="thread", safe=True)
    def ask_user(self, question: Question, call: Call, options: Options = ()) -> str:
        """Ask the user a question that you cannot settle yourself, and wait. They may pick an option or \
write their own."""
        if answer := self._ask(call, question, options):
            return f"The user answered: {answer}{self._reminder}"
        raise ToolError("No answer was given. Do not ask again: use your best judgement, and say what you assumed.")

    # Not read-only, so that the calls after it in a reply do not start while the question is open.
    @tool(reach="thread", safe=True, deferred=True)
    def confirm(self, question: Question, call: Call) -> str:
        """Ask the user a yes-or-no question before a step that they might not want. Send no other call with it."""
        answer = self._ask(call, question, ("Yes", "No"))
        if (word := answer.lower().rstrip(".!")) in YES:
            return f"The user confirmed.{self._reminder}"
        if not answer or word in NO:
            return f"Not confirmed: {'the user said no' if answer else 'no answer was given'}. Do not go ahead."
        return f"The user did not simply confirm. They answered: {answer}"

    def unlisted(self, offered: Sequence[Tool]) -> Iterable[Tool]:
        return () if self.thread.agent.can_answer else (self.ask_user,)

    @property
    def _reminder(self) -> str:
        """What keeps a model from taking a yes for leave to change files."""
        planning = self.thread.read_only and not self.thread.parent
        return "\nPlan mode is still on, so change nothing yet. End your turn with the plan." if planning else ""

    def _ask(self, call: Call, question: str, options: tuple[str, ...]) -> str:
        asked = QuestionAsked(PendingAnswer[str | None](), call.id, question, options)
        return (self.thread.question(asked, call.cancel, resumable=call.repeatable) or "").strip()
