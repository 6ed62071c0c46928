"""The stage that authorises a call, with the rules, remembered answers and prompts that it goes by."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from weakref import WeakKeyDictionary

import msgspec
from msgspec.structs import replace

from treadle.base import hosts
from treadle.base.access import NOTHING, Access, Blocked, SandboxUnavailable, grantable
from treadle.base.shell.parser import parse
from treadle.base.tokens import with_footer
from treadle.base.web_ports import is_reserved
from treadle.kernel.cancel import CancelToken, PendingAnswer
from treadle.kernel.errors import ConfigError, ToolError, TurnStopped
from treadle.kernel.events import ApprovalRequested, Choice, Denial
from treadle.kernel.hooks import TurnHooks
from treadle.kernel.messages import Diff, ToolResult
from treadle.kernel.state import Slot
from treadle.kernel.turn import Turn
from treadle.policy.action import Action, ApprovalReason, Need, Policy, access_of, escalation, needs_of
from treadle.policy.decide import decide, decide_host
from treadle.policy.foresight import foreseen, safe_to_retry
from treadle.policy.grants import Grant, Grants
from treadle.policy.rules import rule_of
from treadle.policy.trust import trust_warning
from treadle.runtime.reviewer import review
from treadle.runtime.sandbox import ThreadSandbox
from treadle.runtime.thread import ThreadContext
from treadle.runtime.tool import Call, Effects

Reasons = Sequence[ApprovalReason]
Diffs = Sequence[Diff]
THREAD_GRANTS = Slot[list[Grant]]("grants", list[Grant], [], survives_undo=True)
"""The answers that hold for this thread, for its next host."""
ONE_OFF: tuple[Choice, ...] = ("once", "deny")
UNSAVED: tuple[Choice, ...] = ("once", "thread", "deny")
REMEMBERED: tuple[Choice, ...] = ("once", "thread", "project", "always", "deny", "never")


class CallApprovals:
    """What has been settled for one call. It lasts as long as the call, or its background job."""

    def __init__(self) -> None:
        self.approved: set[ApprovalReason] = set()
        self.hosts: dict[Need, bool] = {}
        self.first_host: Need | None = None
        self.next_host: Choice | None = None
        """The answer for an install's index, until it has been used for the host of its packages."""
        self.refusals: list[str] = []
        self.advice = ""
        self.asking = threading.Lock()


class Permissions(TurnHooks):
    """What a thread may do. A sub-agent is bound by the top thread's rules as they are now, and shares its answers."""

    def __init__(self, thread: ThreadContext, parent: Permissions | None) -> None:
        self._thread = thread
        folders = thread.folders if thread.agent.personal else None
        self._grants: Grants = parent._grants if parent else Grants(folders, thread.checkout)
        for grant in thread.get(THREAD_GRANTS) if thread.agent.hosted else ():
            self._grants.set(grant, present=True)
        self._home = Path.home().resolve()
        self._approvals = WeakKeyDictionary[Call, CallApprovals]()
        self._warned = bool(parent)
        settings = thread.settings
        rules = map(rule_of, (*settings.allow, *settings.ask, *settings.deny))  # a mistake is an error now, not later
        for host in (*settings.allow_hosts, *settings.deny_hosts, *(rule.host for rule in rules)):
            if len(host.replace(",", " ").split()) > 1:
                raise ConfigError(f"`{host}` would match nothing. Give one host in each entry, rule or flag.")

    def grants(self) -> list[Grant]:
        """The remembered answers that hold here."""
        return self._grants.all()

    def revoke(self, grant: Grant) -> None:
        self._set(grant, present=False)

    def policy(self) -> Policy:
        """The settings and the remembered answers, as `decide` takes them."""
        thread, saved, settings = self._thread, self.grants(), self._thread.root.settings
        allow = (*settings.allow, *(f"host({h})" for h in settings.allow_hosts), *(g.rule for g in saved if g.allowed))
        deny = (*settings.deny, *(f"host({h})" for h in settings.deny_hosts), *(g.rule for g in saved if not g.allowed))
        # In a copy of the workspace, a rule about a path guards both the original and the copy.
        asking, denying = (
            tuple(twin for rule in rules for twin in rule_of(rule).across(thread.originals, thread.workspace))
            for rules in (settings.ask, deny)
        )
        allowing, always = tuple(map(rule_of, allow)), settings.approval == "always"
        mode, planning = thread.sandbox_mode, thread.read_only
        attended = settings.approval != "never" and bool(thread.agent.can_approve or settings.reviewer_model)
        return Policy(thread.workspace, self._home, allowing, asking, denying, always, mode, planning, attended)

    def hidden(self, *, write: bool = False) -> Callable[[str | Path], bool] | None:
        """A test for the files that a rule keeps from being read, or changed, unasked. None without such a rule."""
        policy = self.policy()
        rules = [rule for rule in (*policy.deny, *policy.ask) if rule.kind == ("edit" if write else "read")]
        return (lambda path: any(rule.denies_path(Path(path), policy.workspace) for rule in rules)) if rules else None

    def matches(self, call: Call, rules: Sequence[str]) -> bool:
        judge = Policy(self._thread.workspace, self._home, deny=tuple(map(rule_of, rules)))
        return bool(decide(action_of(call, call.effects), judge).refusal)

    def denies_host(self, host: str, port: int) -> bool:
        if is_reserved(self._thread.folders, host, port):
            return True
        return any(rule.kind == "host" and rule.matches_host(hosts.join(host, port)) for rule in self.policy().deny)

    def approvals(self, call: Call) -> CallApprovals:
        return self._approvals.setdefault(call, CallApprovals())

    def admit_host(self, call: Call, host: str, port: int, cancel: CancelToken | None = None) -> bool:
        """Whether the call may reach a host. It asks at most once, and a refusal is added to the turn's denials."""
        name = hosts.canonical(host)
        need, approvals = Need("host", hosts.join(name, port)), self.approvals(call)
        if is_reserved(self._thread.folders, host, port):
            approvals.refusals.append(f"Denied: it may not {need}, because that is Treadle's own page.")
            return False
        action = action_of(call, call.effects)
        # A redirect from HTTP to HTTPS is the same host, and the same question.
        asked = Need("host", name) if port in (80, 443) and not need.local else need
        subject = f"{asked.target}, for: {action.subject}" if action.script else asked.target
        with approvals.asking:
            approvals.first_host = approvals.first_host or asked
            verdict = decide_host(action, need, self.policy(), first=asked == approvals.first_host)
            if verdict.refusal:
                approvals.refusals.append(f"Denied: it may not {need}, because {verdict.refusal}.")
                self.record_denial(call, subject)
            if not verdict.reasons:
                return not verdict.refusal
            if asked in approvals.hosts:
                return approvals.hosts[asked]
            (reason,) = verdict.reasons
            if (choice := approvals.next_host) and not (need.local or reason.personal):
                approvals.next_host, approvals.hosts[asked] = None, choice != "deny"
                if choice not in ONE_OFF and reason.rules:
                    self._remember(reason.rules, choice)
                    self._thread.warn(f"The install went on to {name}, so that is remembered too.")
            else:
                refusal = self._ask(call, subject, verdict.reasons, cancel or call.cancel)
                approvals.refusals += filter(None, [refusal])
                approvals.hosts[asked] = not refusal
            return approvals.hosts[asked]

    def confirm(self, call: Call, text: str, diffs: Diffs = ()) -> None:
        """Ask before a step that may lose work. Unless that is approved, raise a `ToolError` with status `denied`."""
        action = action_of(call, call.effects)
        if reason := self.policy().confirmation(action, text):
            self.settle(call, action, [reason], "", diffs)

    def settle(self, call: Call, action: Action, reasons: Reasons, why: str, diffs: Diffs = ()) -> None:
        """Ask about the reasons that this call has not had approved yet, and raise if the answer is no."""
        approvals = self.approvals(call)
        if not (reasons := [reason for reason in reasons if reason not in approvals.approved]):
            return
        if not diffs and (propose := call.tool.traits.propose):
            with suppress(ToolError, OSError, SandboxUnavailable):  # running the call meets the same, and reports it
                diffs = propose(call)
        if refusal := self._ask(call, action.subject, reasons, call.cancel, why, diffs):
            raise ToolError(refusal, "denied")
        approvals.approved.update(reasons)

    def before_turn(self, turn: Turn) -> None:
        warned, self._warned, project = self._warned, True, self._thread.project
        warnings = () if warned else (trust_warning(self._thread.folders, project.workspace), *project.setup.warnings())
        for warning in filter(None, warnings):
            self._thread.warn(warning)

    def warm_up(self) -> None:
        parse("true 'warm' > up")

    def _ask(
        self, call: Call, subject: str, reasons: Reasons, cancel: CancelToken, why: str = "", diffs: Diffs = ()
    ) -> str:
        """Ask once about all of `reasons`. Returns nothing if it is approved, and otherwise words for the model."""
        thread, settings = self._thread, self._thread.root.settings
        text = " ".join(_each(reason.text for reason in reasons))
        rules = _each(rule for reason in reasons for rule in reason.rules)
        if not all(reason.rules for reason in reasons) or any(thread.redact(rule) != rule for rule in rules):
            rules = ()
        details = f"{text} {why}".strip(), rules, REMEMBERED if rules else ONE_OFF, tuple(diffs)
        request = ApprovalRequested(PendingAnswer(), call.id, call.tool.name, subject, *details)
        if settings.approval == "never":
            answer, judge = None, ""
        elif settings.reviewer_model and not any(reason.personal for reason in reasons):
            answer, judge = review(thread, settings.reviewer_model, request, call, cancel), "the reviewer"
        else:
            resumable = call.repeatable and not call.under_way
            answer, judge = thread.approve(request, cancel, resumable=resumable), "the user"
        if any(reason.and_next for reason in reasons):
            given = answer.choice if answer and answer.choice in request.choices else "once"
            self.approvals(call).next_host = given if answer and answer.allowed else "deny"
        if answer and answer.choice in request.choices:
            self._remember(rules, answer.choice)
        if answer and answer.allowed:
            if answer.message and not call.finished:
                call.turn.note(f"The user approved the call, and says: {answer.message}")
            return ""
        self.record_denial(call, subject, reasons)
        if not answer:
            return f"Denied: it needs approval, and nobody can give that in this run. {text} Do without, or say so."
        return f"Denied by {judge}. {text}" + (f" They say: {answer.message}" if answer.message else "")

    def record_denial(self, call: Call, subject: str, reasons: Reasons = ()) -> None:
        """Add to the turn's denials. No flag overrides a `deny` or `ask` rule, so with one of those none is named."""
        hopeless = any(reason.personal and not reason.flags for reason in reasons)
        flags = () if hopeless else _each(flag for reason in reasons for flag in reason.flags)
        turn = self._thread.engine.turn or call.turn  # a background job may outlive its turn
        if (denial := Denial(call.tool.name, subject, " ".join(flags))) not in turn.denied:
            turn.denied.append(denial)

    def _set(self, grant: Grant, *, present: bool) -> None:
        self._grants.set(grant, present=present)
        if self._thread.agent.hosted:
            self._thread.root.set(THREAD_GRANTS, [grant for grant in self.grants() if grant.reach == "thread"])

    def _remember(self, rules: Sequence[str], choice: Choice) -> None:
        try:
            for rule in rules:
                if choice == "never":
                    self._set(Grant(rule, "always", allowed=False), present=True)
                elif choice != "once" and choice != "deny":
                    self._set(Grant(rule, choice), present=True)
        except OSError as error:
            self._thread.warn(f"Your answer holds for this call only. It could not be saved: {error}")


def _each(texts: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(texts))


def action_of(call: Call, effects: Effects) -> Action:
    """The call as rules judge it. One that says nothing of itself, or needs approval, shows all its arguments."""
    traits, (cwd, paths) = call.tool.traits, call.places(effects)
    opaque = call.arguments and (traits.needs_approval or (traits.reach == "anywhere" and not effects.title))
    subject = msgspec.json.encode(call.arguments, enc_hook=str).decode() if opaque else call.title
    only_watches = effects.held is not None and not effects.script
    return Action(
        call.tool.name,
        subject,
        cwd,
        effects.script,
        paths,
        (Need("unsandboxed"),) if effects.held and effects.held.unsandboxed else (),
        edits=traits.kind == "edit",
        changes=not (traits.read_only or traits.reach == "thread" or only_watches),
        needs_approval=traits.needs_approval,
        starts_command=bool(effects.script) and effects.held is None,
    )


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
            if not any(need.kind in ("unsandboxed", "writable") for need in needs):  # or the model has said it all
                needs += tuple(self._foreseen(action))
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
        if (again := safe_to_retry(action)) or not self._permissions.policy().attended:
            why = f"{blocked.cause} Approving runs the command again."
            try:
                self._grant(call, effects, replace(action, needs=needs), why)
            except ToolError as refusal:
                refusals.append(str(refusal))
        if not (again or refusals):
            requests = "; ".join(need.request for need in needs)
            self._permissions.approvals(call).advice = (
                "The line was not run again, since a part of it may have taken effect. Send only what is left to do, "
                f'with escalate="{requests}".'
            )
        return again and not refusals

    def with_refusals(self, call: Call, result: ToolResult) -> ToolResult:
        """The result, telling the model what the call was refused while it ran, or how to go on."""
        approvals = self._permissions.approvals(call)
        if not (footer := " ".join(_each(approvals.refusals)) or approvals.advice):
            return result
        status = "denied" if approvals.refusals and result.status == "error" else result.status
        return replace(result, output=with_footer(result.output, footer), status=status)

    def _foreseen(self, action: Action) -> Iterator[Need]:
        """What a line will need, and the sandbox does not give by itself."""
        for need in foreseen(action, self._permissions.policy(), self._sandbox.open().git.remote_url):
            if need.kind != "writable":
                yield need
            elif (blocked := self._sandbox.open().check(need.target, write=True)) and blocked.access.write:
                yield Need("writable", grantable(need.target))

    def _grant(self, call: Call, effects: Effects, action: Action, why: str) -> None:
        verdict = decide(action, policy := self._permissions.policy())
        if verdict.refusal:
            self._permissions.record_denial(call, action.subject)
            raise ToolError(f"Denied: {verdict.refusal}. Do not try to get around that.", "denied")
        if verdict.advice:
            raise ToolError(f"Not run: {verdict.advice}")
        self._permissions.settle(call, action, verdict.reasons, why)
        if _enters_sandbox(call, effects):
            access = access_of(verdict.needs) | (_standing(policy) if action.script else NOTHING)
            try:
                if not access.unsandboxed:
                    self._sandbox.open().require()
            except SandboxUnavailable as error:
                self._without_backend(call, action, str(error))
                access |= Access(unsandboxed=True)
            call.access |= access

    def _without_backend(self, call: Call, action: Action, cause: str) -> None:
        """No backend works, so nothing runs until a person agrees to do without, for no longer than this thread."""
        if self._thread.read_only:
            raise TurnStopped(cause, "error")
        if self._root._unconfined:
            return
        reason = ApprovalReason(f"{cause} Approving runs this with no sandbox.", flags=("--sandbox off",))
        request = ApprovalRequested(PendingAnswer(), call.id, call.tool.name, action.subject, reason.text, (), UNSAVED)
        answer = None if self._thread.root.settings.approval == "never" else self._thread.approve(request, call.cancel)
        if not (answer and answer.allowed):
            self._permissions.record_denial(call, action.subject, [reason])
            refusal = ToolError("Denied: there is no sandbox, and the user will not go without.", "denied")
            raise refusal if answer else TurnStopped(cause, "error")
        self._root._unconfined = answer.choice != "once"


def _enters_sandbox(call: Call, effects: Effects) -> bool:
    return call.tool.traits.reach in ("paths", "sandbox") and effects.held is None


def _standing(policy: Policy) -> Access:
    """The folders and hosts that every command has been granted. A read-only sandbox stays read-only."""

    def folders(kind: str) -> frozenset[str]:
        return frozenset(path for rule in policy.allowing(kind) for path in rule.found(policy.workspace))

    named = frozenset(rule.pattern for rule in policy.allowing("host") if "*" not in rule.pattern)
    return Access(folders("writable") if policy.mode == "workspace-write" else frozenset(), folders("readable"), named)
