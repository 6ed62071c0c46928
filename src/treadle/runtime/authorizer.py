"""The stage that authorises a call: decide, ask, grant, and offer one retry if the sandbox was in the way."""

from __future__ import annotations

from msgspec.structs import replace

from treadle.base.access import NOTHING, Access, Blocked, SandboxUnavailable
from treadle.base.tokens import with_footer
from treadle.kernel.errors import ToolError, TurnStopped
from treadle.kernel.hooks import TurnHooks
from treadle.kernel.messages import ToolResult
from treadle.policy.action import Action, Need, access_of, escalation, needs_of
from treadle.policy.decide import decide
from treadle.policy.reasons import ApprovalReason, Policy
from treadle.runtime.permissions import Permissions, action_of
from treadle.runtime.sandbox import ThreadSandbox
from treadle.runtime.thread import ThreadContext
from treadle.runtime.tool import Call, Effects


class CallAuthorizer(TurnHooks):
    def __init__(
        self, thread: ThreadContext, permissions: Permissions, sandbox: ThreadSandbox, parent: CallAuthorizer | None
    ) -> None:
        self._thread, self._permissions, self._sandbox = thread, permissions, sandbox
        self._root: CallAuthorizer = parent._root if parent else self
        self._unconfined = False
        """No backend works, and the user has agreed to go on without one."""

    def admit(self, call: Call, effects: Effects) -> None:
        """Give the call the access that it says it needs, or can be seen to. Otherwise raise a `ToolError`."""
        action, why = action_of(call, effects), ""
        if not _enters_sandbox(call, effects):
            needs = () if self._root._unconfined else action.needs
        elif action.script:
            needs, reason = escalation(effects.escalation, action.cwd)
            why = reason and f"The model says: {reason}"
        else:
            found = (self._sandbox.open().check(path, write=action.edits) for path in action.paths)
            needs = tuple(need for blocked in found if blocked for need in needs_of(blocked.access))
        self._grant(call, effects, replace(action, needs=needs), why)

    def escalate(self, call: Call, effects: Effects, blocked: Blocked | None) -> bool:
        """Whether the call has been granted what the sandbox withheld, and so is to run again."""
        if not blocked:
            return False
        action, refusals = action_of(call, effects), self._permissions.approvals(call).refusals
        if refusals:  # of a host, which was asked about and recorded while its connection waited
            return False
        if blocked.final:
            self._permissions.record_denial(call, action.subject)
            refusals.append("Denied by a rule. Do not try to get around that.")
            return False
        wanted = needs_of(blocked.access) or (Need("unsandboxed"),)
        needs = tuple(need for need in wanted if need not in needs_of(call.access))
        if not needs or call.cancel.cancelled or self._thread.read_only:
            return False
        try:
            self._grant(
                call, effects, replace(action, needs=needs), f"{blocked.cause} Approving runs the command again."
            )
        except ToolError as refusal:
            refusals.append(str(refusal))
        return not refusals

    def with_refusals(self, call: Call, result: ToolResult) -> ToolResult:
        """The result, telling the model what the call was refused while it ran."""
        if not (refusals := self._permissions.approvals(call).refusals):
            return result
        output = with_footer(result.output, " ".join(dict.fromkeys(refusals)))
        return replace(result, output=output, status="denied" if result.status == "error" else result.status)

    def _grant(self, call: Call, effects: Effects, action: Action, why: str) -> None:
        verdict = decide(action, policy := self._permissions.policy())
        if verdict.refusal:
            self._permissions.record_denial(call, action.subject)
            raise ToolError(f"Denied: {verdict.refusal}. Do not try to get around that.", "denied")
        if verdict.advice:
            raise ToolError(f"Not run: {verdict.advice}")
        self._permissions.settle(call, action, verdict.concerns, why)
        if _enters_sandbox(call, effects):
            access = access_of(verdict.needs) | (_standing(policy) if action.script else NOTHING)
            call.access |= access | self._without_backend(call, action, access)

    def _without_backend(self, call: Call, action: Action, access: Access) -> Access:
        """What the call needs because no backend works. Nothing then runs until the user agrees to do without."""
        try:
            if not access.unsandboxed:
                self._sandbox.open().require()
        except SandboxUnavailable as error:
            if self._thread.read_only:
                raise TurnStopped(str(error), "error") from None
            if not self._root._unconfined:
                self._ask_to_go_without(call, action, str(error))
            return Access(unsandboxed=True)
        return Access()

    def _ask_to_go_without(self, call: Call, action: Action, cause: str) -> None:
        concern = ApprovalReason(
            f"{cause} Approving runs this with no sandbox.", flags=("--sandbox off",), personal=True
        )
        if not (answer := self._permissions.ask_user(call, action.subject, concern)):
            raise TurnStopped(cause, "error")
        if not answer.allowed:
            raise ToolError("Denied: there is no sandbox, and the user will not go without.", "denied")
        self._root._unconfined = answer.choice != "once"


def _enters_sandbox(call: Call, effects: Effects) -> bool:
    return call.tool.traits.reach in ("paths", "sandbox") and effects.held is None


def _standing(policy: Policy) -> Access:
    """The folders and hosts that every command has been granted. A read-only sandbox stays read-only."""

    def folders(kind: str) -> frozenset[str]:
        return frozenset(path for rule in policy.allowing(kind) for path in rule.found(policy.workspace))

    named = frozenset(rule.pattern for rule in policy.allowing("host") if "*" not in rule.pattern)
    return Access(folders("writable") if policy.mode == "workspace-write" else frozenset(), folders("readable"), named)
