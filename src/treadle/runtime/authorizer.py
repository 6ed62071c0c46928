"""A call's way through the policy: describe it, decide, ask, grant, and offer one retry."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from treadle.base import hosts
from treadle.base.access import Access, Blocked, SandboxUnavailable
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import ToolError, TurnStopped
from treadle.kernel.hooks import Proceed
from treadle.kernel.messages import Diff, ToolResult
from treadle.kernel.tool import Call
from treadle.policy.action import Action, Need, access_of, escalation, needs_of
from treadle.policy.decide import decide, decide_host
from treadle.policy.grants import Grants
from treadle.policy.reasons import ApprovalReason, Policy, confirmation
from treadle.policy.rules import Rule, rule_of
from treadle.runtime.approver import Approver
from treadle.runtime.confinement import Sandbox
from treadle.runtime.describe import describe
from treadle.runtime.thread import ThreadContext
from treadle.tools.commands.jobs import with_footer

_FILE_KINDS = ("read", "edit", "search")


class CallApprovals:
    """What has been settled for one call. It lasts as long as the call, or its background job."""

    def __init__(self) -> None:
        self.approved: set[ApprovalReason] = set()
        self.hosts: dict[Need, bool] = {}
        self.first_host: Need | None = None
        self.next_host: bool | None = None
        """The answer for an install's index, which also stands for one more host."""
        self.refusals: list[str] = []
        self.blocked: Blocked | None = None
        self.asking = threading.Lock()


class CallAuthorizer:
    def __init__(self, scope: ThreadContext, parent: CallAuthorizer | None) -> None:
        self._scope = scope
        self._root: CallAuthorizer = parent._root if parent else self
        folders = scope.folders if scope.agent.personal else None
        self.grants: Grants = parent.grants if parent else Grants(folders, scope.workspace)
        self._approver = Approver(scope, self.grants)
        self._home = Path.home().resolve()
        self._unconfined = False
        """No backend works, and the user has agreed to go on without one."""
        self._sandbox = scope.feature(Sandbox)
        self._sandbox.ask_host = self.admit_host
        self._sandbox.denies_host = self._denies_host

    def policy(self) -> Policy:
        """A sub-agent is bound by the top thread's rules as they are now."""
        scope, grants = self._scope, self.grants.all()
        settings = scope.root.settings
        allow = (*settings.allow, *(f"host({host})" for host in settings.allow_hosts))
        deny = (*settings.deny, *(f"host({host})" for host in settings.deny_hosts))
        return Policy(
            scope.workspace,
            self._home,
            tuple(map(rule_of, (*allow, *(grant.rule for grant in grants if grant.allowed)))),
            self._everywhere(settings.ask),
            self._everywhere((*deny, *(grant.rule for grant in grants if not grant.allowed))),
            settings.approval == "always",
            scope.sandbox_mode,
            scope.read_only,
        )

    def case(self, call: Call) -> CallApprovals:
        case: CallApprovals = call.attached.get(CallApprovals) or call.attached.setdefault(
            CallApprovals, CallApprovals()
        )
        return case

    def run(self, call: Call, proceed: Proceed) -> ToolResult:
        policy, case = self.policy(), self.case(call)
        action = describe(call, self._scope)
        needs, why = self._needs(call, action, policy)
        self._admit(call, replace(action, needs=needs), policy, why)
        result = proceed(call)
        if case.blocked and case.blocked.final:
            if not case.refusals:  # otherwise it was asked about, and is recorded
                self._approver.record_denial(call, action.subject)
                case.refusals.append("Denied by a rule. Do not try to get around that.")
        elif case.blocked and not call.cancel.cancelled and not self._scope.read_only:
            result = self._retry(call, proceed, action, case.blocked, result)
        if case.refusals:
            output = with_footer(result.output, " ".join(dict.fromkeys(case.refusals)))
            result = replace(result, output=output, status="denied" if result.status == "error" else result.status)
        return result

    def admit_host(self, call: Call, host: str, port: int, cancel: CancelToken) -> bool:
        name = hosts.canonical(host)
        need, case = Need("host", hosts.join(name, port)), self.case(call)
        action = describe(call, self._scope)
        # A redirect from HTTP to HTTPS is the same host, and the same question.
        asked = Need("host", name) if port in (80, 443) and not need.local else need
        subject = f"{asked.target}, for: {action.subject}" if action.script else asked.target
        with case.asking:
            case.first_host = case.first_host or asked
            verdict = decide_host(action, need, self.policy(), first=asked == case.first_host)
            if verdict.refusal:
                case.refusals.append(f"Denied: it may not {need}, because {verdict.refusal}.")
                self._approver.record_denial(call, subject)
            if not verdict.concerns:
                return not verdict.refusal
            if asked in case.hosts:
                return case.hosts[asked]
            (concern,) = verdict.concerns
            if case.next_host is not None and not (need.local or concern.personal):
                case.hosts[asked], case.next_host = case.next_host, None
            else:
                refusal = self._approver.ask(call, subject, verdict.concerns, cancel)
                case.refusals += filter(None, [refusal])
                case.hosts[asked] = not refusal
                if concern.and_next:
                    case.next_host = not refusal
            return case.hosts[asked]

    def confirm(self, call: Call, reason: str, diffs: Sequence[Diff]) -> None:
        action = describe(call, self._scope)
        if concern := confirmation(action, reason, self.policy()):
            self._settle(call, action, [concern], "", diffs)

    def _everywhere(self, rules: Sequence[str]) -> tuple[Rule, ...]:
        """In a copy of the workspace, a rule about a path guards both the original and the copy."""
        scope = self._scope
        return tuple(twin for rule in rules for twin in rule_of(rule).across(scope.originals, scope.workspace))

    def _denies_host(self, host: str, port: int) -> bool:
        return any(rule.kind == "host" and rule.matches_host(hosts.join(host, port)) for rule in self.policy().deny)

    def _admit(self, call: Call, action: Action, policy: Policy, why: str) -> None:
        """Give the call the access that it needs, or raise."""
        verdict = decide(action, policy)
        if verdict.refusal:
            self._approver.record_denial(call, action.subject)
            raise ToolError(f"Denied: {verdict.refusal}. Do not try to get around that.", "denied")
        if verdict.advice:
            raise ToolError(f"Not run: {verdict.advice}")
        self._settle(call, action, verdict.concerns, why)
        if self._uses_sandbox(call):
            access = access_of(verdict.needs) | (_standing(policy) if action.script else Access())
            self._sandbox.grant(call, access | self._without_backend(call, action, access))

    def _settle(
        self, call: Call, action: Action, concerns: Sequence[ApprovalReason], why: str, diffs: Sequence[Diff] = ()
    ) -> None:
        """Ask about the concerns that this call has not had approved yet, and raise if the answer is no."""
        case = self.case(call)
        if not (concerns := [concern for concern in concerns if concern not in case.approved]):
            return
        if not diffs and (propose := call.tool.traits.propose):
            with suppress(ToolError, OSError, SandboxUnavailable):  # running the call meets the same, and reports it
                diffs = propose(call)
        if refusal := self._approver.ask(call, action.subject, concerns, call.cancel, why, diffs):
            raise ToolError(refusal, "denied")
        case.approved.update(concerns)

    def _retry(self, call: Call, proceed: Proceed, action: Action, blocked: Blocked, failed: ToolResult) -> ToolResult:
        case, has = self.case(call), needs_of(self._sandbox.access_for(call))
        needs = needs_of(blocked.access) or (Need("unsandboxed"),)
        # A refusal so far is of a host, which was asked about while its connection waited.
        if case.refusals or not (needs := tuple(need for need in needs if need not in has)):
            return failed
        try:
            why = f"{blocked.cause} Approving runs the command again."
            self._admit(call, replace(action, needs=needs), self.policy(), why)
        except ToolError as refusal:
            case.refusals.append(str(refusal))
            return failed
        return proceed(call)

    def _needs(self, call: Call, action: Action, policy: Policy) -> tuple[tuple[Need, ...], str]:
        """What the call says that it needs or can be seen to, and the model's reason."""
        if not self._uses_sandbox(call):
            return () if self._root._unconfined else action.needs, ""
        if action.script:
            needs, reason = escalation(call.arguments["escalate"], action.cwd)
            return needs, reason and f"The model says: {reason}"
        found = (self._sandbox.check(path, write=action.traits.kind == "edit") for path in action.paths)
        return tuple(need for blocked in found if blocked for need in needs_of(blocked.access)), ""

    def _uses_sandbox(self, call: Call) -> bool:
        name = call.tool.name
        files = call.tool.traits.kind in _FILE_KINDS and (call.paths or name in ("grep", "glob"))
        return bool(name == "shell" or files) and name not in self._scope.toolbox.own and not name.startswith("mcp__")

    def _without_backend(self, call: Call, action: Action, access: Access) -> Access:
        """If no backend works, nothing runs until the user agrees to do without."""
        try:
            if not access.unsandboxed:
                self._sandbox.require()
        except SandboxUnavailable as error:
            if self._scope.read_only:
                raise TurnStopped(str(error), "error") from None
            if not self._root._unconfined:
                self._ask_to_go_without(call, action, str(error))
            return Access(unsandboxed=True)
        return Access()

    def _ask_to_go_without(self, call: Call, action: Action, cause: str) -> None:
        concern = ApprovalReason(
            f"{cause} Approving runs this with no sandbox.", flags=("--sandbox off",), personal=True
        )
        if not (answer := self._approver.ask_user(call, action.subject, concern)):
            raise TurnStopped(cause, "error")
        if not answer.allowed:
            raise ToolError("Denied: there is no sandbox, and the user will not go without.", "denied")
        self._root._unconfined = answer.choice != "once"


def _standing(policy: Policy) -> Access:
    """The folders and hosts that every command has been granted. A read-only sandbox stays read-only."""

    def folders(kind: str) -> frozenset[str]:
        return frozenset(path for rule in policy.allowing(kind) for path in rule.found(policy.workspace))

    named = frozenset(rule.pattern for rule in policy.allowing("host") if "*" not in rule.pattern)
    return Access(folders("writable") if policy.mode == "workspace-write" else frozenset(), folders("readable"), named)
