"""Questions from the model to the user."""

from typing import Annotated

from msgspec import Meta

from treadle.kernel.approvals import PendingAnswer
from treadle.kernel.errors import ToolError
from treadle.kernel.events import QuestionAsked
from treadle.kernel.tool import Call
from treadle.runtime.function import tool
from treadle.runtime.thread import ThreadContext

Question = Annotated[str, Meta(min_length=1, max_length=10_000)]
Options = Annotated[tuple[str, ...], Meta(max_length=20)]
YES = ("yes", "y", "ok")
NO = ("no", "n")


@tool(read_only=True, safe=True, deferred=True)
def ask_user(question: Question, call: Call, scope: ThreadContext, options: Options = ()) -> str:
    """Ask the user a question that you cannot settle yourself, and wait. They may pick an option or write their own."""
    if answer := _ask(call, scope, question, options):
        return f"The user answered: {answer}"
    raise ToolError("No answer was given. Do not ask again: use your best judgement, and say what you assumed.")


# Not read-only, so that the calls after it in a reply do not start while the question is open.
@tool(safe=True, deferred=True)
def confirm(question: Question, call: Call, scope: ThreadContext) -> str:
    """Ask the user a yes-or-no question before a step that they might not want. Send no other call with it."""
    answer = _ask(call, scope, question, ("Yes", "No"))
    if (word := answer.lower().rstrip(".!")) in YES:
        return "The user confirmed."
    if not answer or word in NO:
        return f"Not confirmed: {'the user said no' if answer else 'no answer was given'}. Do not go ahead."
    return f"The user did not simply confirm. They answered: {answer}"


def _ask(call: Call, scope: ThreadContext, question: str, options: tuple[str, ...]) -> str:
    asked = QuestionAsked(
        PendingAnswer[str | None](), call.id, scope.redact(question), tuple(map(scope.redact, options))
    )
    return (scope.question(asked, call.cancel) or "").strip()
