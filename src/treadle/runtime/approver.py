"""Gets an answer from the user or the reviewer, remembers it if told to, and records a denial."""

from collections.abc import Iterable, Sequence

from treadle.kernel.approvals import Answer, Choice, PendingAnswer
from treadle.kernel.cancel import CancelToken
from treadle.kernel.events import ApprovalRequested, Denial
from treadle.kernel.messages import Diff
from treadle.kernel.tool import Call
from treadle.policy.grants import Grant, Grants
from treadle.policy.reasons import ApprovalReason
from treadle.runtime.redaction import Redaction
from treadle.runtime.thread import ThreadContext

ONE_OFF: tuple[Choice, ...] = ("once", "deny")
REMEMBERED: tuple[Choice, ...] = ("once", "thread", "project", "always", "deny", "never")


class Approver:
    def __init__(self, scope: ThreadContext, grants: Grants) -> None:
        self._scope = scope
        self._grants = grants

    def ask(
        self,
        call: Call,
        subject: str,
        concerns: Sequence[ApprovalReason],
        cancel: CancelToken,
        why: str = "",
        diffs: Sequence[Diff] = (),
    ) -> str:
        """One prompt for all of `concerns`. Returns nothing if it is approved, and otherwise words for the model."""
        scope, settings = self._scope, self._scope.root.settings
        reasons = " ".join(_each(concern.reason for concern in concerns))
        rules = _each(rule for concern in concerns for rule in concern.rules)
        if not all(concern.rules for concern in concerns) or any(scope.redact(rule) != rule for rule in rules):
            rules = ()
        request = self._request(call, subject, f"{reasons} {why}", rules, REMEMBERED if rules else ONE_OFF, diffs)
        if settings.approval == "never":
            answer, judge = None, ""
        elif settings.reviewer_model and not any(concern.personal for concern in concerns):
            from treadle.runtime.reviewer import review

            answer, judge = review(scope, settings.reviewer_model, request, call, cancel), "the reviewer"
        else:
            answer, judge = scope.approve(request, cancel), "the user"
        if answer and answer.choice in request.choices:
            self._remember(rules, answer.choice)
        if answer and answer.allowed:
            if answer.message and not call.finished:
                call.turn.note(f"The user approved the call, and says: {answer.message}")
            return ""
        self.record_denial(call, subject, concerns)
        if not answer:
            return f"Denied: it needs approval, and nobody can give that in this run. {reasons} Do without, or say so."
        return f"Denied by {judge}. {reasons}" + (f" They say: {answer.message}" if answer.message else "")

    def ask_user(self, call: Call, subject: str, concern: ApprovalReason) -> Answer | None:
        """For what only a person may answer, and for no longer than this thread."""
        if self._scope.root.settings.approval == "never":
            return None
        request = self._request(call, subject, concern.reason, (), ("once", "thread", "deny"), ())
        answer = self._scope.approve(request, call.cancel)
        if not (answer and answer.allowed):
            self.record_denial(call, subject, [concern])
        return answer

    def record_denial(self, call: Call, subject: str, concerns: Sequence[ApprovalReason] = ()) -> None:
        """No flag overrides a `deny` or `ask` rule, so with one of those none is named."""
        hopeless = any(concern.personal and not concern.flags for concern in concerns)
        flags = () if hopeless else _each(flag for concern in concerns for flag in concern.flags)
        turn, redact = call.engine.turn or call.turn, self._scope.redact  # a background job may outlive its turn
        if (denial := Denial(call.tool.name, redact(subject), redact(" ".join(flags)))) not in turn.denied:
            turn.denied.append(denial)

    def _request(
        self,
        call: Call,
        subject: str,
        reason: str,
        rules: tuple[str, ...],
        choices: tuple[Choice, ...],
        diffs: Sequence[Diff],
    ) -> ApprovalRequested:
        redaction = self._scope.feature(Redaction)
        subject, reason = redaction.redact(subject), redaction.redact(reason.strip())
        shown = tuple(map(redaction.redact_diff, diffs))
        return ApprovalRequested(PendingAnswer(), call.id, call.tool.name, subject, reason, rules, choices, shown)

    def _remember(self, rules: Sequence[str], choice: Choice) -> None:
        try:
            for rule in rules:
                if choice == "never":
                    self._grants.add(Grant(rule, "always", allowed=False))
                elif choice != "once" and choice != "deny":
                    self._grants.add(Grant(rule, choice))
        except OSError as error:
            self._scope.warn(f"Your answer holds for this call only. It could not be saved: {error}")


def _each(texts: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(texts))
