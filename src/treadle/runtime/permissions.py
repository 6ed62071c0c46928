"""Decides every call. The work is in `gate.py`, which loads while the first request is in flight."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from treadle.base.access import Blocked
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import ConfigError
from treadle.kernel.hooks import Proceed
from treadle.kernel.messages import Diff, ToolResult
from treadle.kernel.tool import Call
from treadle.kernel.turn import Turn
from treadle.policy.trust import trust_warning
from treadle.runtime.thread import Feature, ThreadContext

if TYPE_CHECKING:
    from treadle.policy.grants import Grant
    from treadle.runtime.authorizer import CallAuthorizer


class Permissions(Feature):
    def __init__(self, scope: ThreadContext) -> None:
        super().__init__(scope)
        self._gate: CallAuthorizer | None = None
        self._lock = threading.Lock()
        self._warned = bool(scope.parent)
        settings = scope.settings
        hosts = [*settings.allow_hosts, *settings.deny_hosts]
        if rules := (*settings.allow, *settings.ask, *settings.deny):
            from treadle.policy.rules import rule_of

            hosts += (rule.host for rule in map(rule_of, rules))  # a mistake is an error now, not at the first call
        for host in hosts:
            if len(host.replace(",", " ").split()) > 1:
                raise ConfigError(f"`{host}` would match nothing. Give one host in each entry, rule or flag.")

    @property
    def gate(self) -> CallAuthorizer:
        with self._lock:
            if not self._gate:
                from treadle.runtime.authorizer import CallAuthorizer

                parent = self.scope.parent
                self._gate = CallAuthorizer(self.scope, parent.feature(Permissions).gate if parent else None)
            return self._gate

    def admit_host(self, call: Call, host: str, port: int, cancel: CancelToken | None = None) -> bool:
        """Whether the call may reach a host. It asks at most once, and a refusal is added to the turn's denials."""
        return self.gate.admit_host(call, host, port, cancel or call.cancel)

    def confirm(self, call: Call, reason: str, diffs: Sequence[Diff] = ()) -> None:
        """Ask before a step that may lose work. Unless that is approved, raise a `ToolError` with status `denied`."""
        self.gate.confirm(call, reason, diffs)

    def report_blocked(self, call: Call, blocked: Blocked) -> None:
        """The sandbox stopped something in the call. Unless that is final, the user is then offered one more try."""
        self.gate.case(call).blocked = blocked

    def hidden(self, *, write: bool = False) -> Callable[[str | Path], bool] | None:
        """Tells the files that a rule keeps from being read, or changed, unasked. None if there is no such rule."""
        policy = self.gate.policy()
        rules = [rule for rule in (*policy.deny, *policy.ask) if rule.kind == ("edit" if write else "read")]
        return (lambda path: any(rule.denies_path(Path(path), policy.workspace) for rule in rules)) if rules else None

    def grants(self) -> list[Grant]:
        """The remembered answers that hold here."""
        return self.gate.grants.all()

    def revoke(self, grant: Grant) -> None:
        self.gate.grants.remove(grant)

    def before_turn(self, turn: Turn) -> None:
        if not self._warned:
            self._warned = True
            self._warn_of_ignored_settings()

    def warm_up(self) -> None:
        import treadle.tools.commands.running  # noqa: F401
        from treadle.base.shell.parser import parse

        self.gate.policy()
        parse("true 'warm' > up")

    def around_call(self, call: Call, proceed: Proceed) -> ToolResult:
        return self.gate.run(call, proceed)

    def _warn_of_ignored_settings(self) -> None:
        agent = self.scope.agent
        if warning := trust_warning(agent.folders, agent.workspace):
            self.scope.warn(warning)
