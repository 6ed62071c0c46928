"""The JSON that Claude Code and Codex exchange with a hook's command, so that scripts written for them work here."""

import re
from typing import Any

import msgspec
from msgspec import Struct

from treadle.extensions.hooks.values import HookInput, HookResult
from treadle.kernel.errors import ConfigError
from treadle.scope import Scope

EVENT_NAMES = {
    "before_tool": "PreToolUse",
    "after_tool": "PostToolUse",
    "prompt": "UserPromptSubmit",
    "before_compaction": "PreCompact",
    "stop": "Stop",
}
ALIASES = {
    "shell": ("Bash",),
    "read": ("Read",),
    "write": ("Write",),
    "edit": ("Edit",),
    "apply_patch": ("Edit", "Write"),
    "grep": ("Grep",),
    "glob": ("Glob",),
    "agent": ("Agent", "Task"),
    "fetch": ("WebFetch",),
    "web_search": ("WebSearch",),
}
ARGUMENT_ALIASES = {"path": "file_path", "old_text": "old_string", "new_text": "new_string", "patch": "command"}
BLOCKED = 2


class _Specific(Struct, rename="camel"):
    permission_decision: str | None = None
    permission_decision_reason: str | None = None
    updated_input: dict[str, Any] | None = None
    updated_output: str | None = None
    updated_prompt: str | None = None
    additional_context: str | None = None


class _Output(Struct, rename="camel"):
    go_on: bool = msgspec.field(default=True, name="continue")
    stop_reason: str | None = None
    system_message: str | None = None
    decision: str | None = None
    reason: str | None = None
    hook_specific_output: _Specific | None = None


def matched_name(matcher: str, given: HookInput) -> str | None:
    """The name under which the matcher knows the tool or trigger, or None if the hook is not for it."""
    name = _trigger(given) if given.event == "before_compaction" else given.tool
    if not name or matcher in ("", "*"):
        return name
    try:
        return next((known for known in (name, *ALIASES.get(name, ())) if re.fullmatch(matcher, known)), None)
    except re.error as error:
        raise ConfigError(f"its matcher `{matcher}` is not a regular expression: {error}") from None


def encode(given: HookInput, name: str, scope: Scope) -> bytes:
    turn = scope.engine.turn
    fields: dict[str, Any] = {
        "hook_event_name": EVENT_NAMES[given.event],
        "session_id": scope.root.header.id,
        "turn_id": turn and turn.id,
        "transcript_path": scope.journal_path and str(scope.journal_path),
        "cwd": given.cwd,
        "model": scope.model.id,
    }
    if scope.parent:
        fields["agent_id"] = given.thread_id
    match given.event:
        case "prompt":
            fields["prompt"] = given.text
        case "stop":
            fields |= {"stop_hook_active": given.automatic, "last_assistant_message": given.text}
        case "before_compaction":
            fields |= {"trigger": _trigger(given), "custom_instructions": given.text}
        case _:
            fields |= {"tool_name": name, "tool_use_id": given.call_id, "tool_input": _tool_input(given, scope)}
    if given.result:
        fields["tool_response"] = {"status": given.result.status, "output": given.result.output}
    return msgspec.json.encode(fields, enc_hook=str) + b"\n"


def decode(given: HookInput, scope: Scope, code: int, stdout: str, stderr: str) -> HookResult:
    if code == BLOCKED:
        return HookResult(block=stderr or stdout or "It gave no reason.")
    if code:
        return HookResult(warning=f"A {given.event} hook exited with {code}. {stderr[-500:]}".strip())
    if not stdout.startswith("{"):
        return HookResult(context=stdout if given.event in ("prompt", "before_compaction") else "")
    said = msgspec.json.decode(stdout, type=_Output)
    specific = said.hook_specific_output or _Specific()
    verdict = (specific.permission_decision or said.decision or "").casefold()
    reason = specific.permission_decision_reason or said.reason or "It gave no reason."
    updated = specific.updated_input
    return HookResult(
        block=reason if verdict in ("deny", "block") else "",
        ask=reason if verdict == "ask" else "",
        context=specific.additional_context or "",
        arguments=None if updated is None else _arguments(updated, given, scope),
        text=specific.updated_prompt if given.event == "prompt" else specific.updated_output,
        stop="" if said.go_on else said.stop_reason or "It gave no reason.",
        warning=said.system_message or "",
    )


def _trigger(given: HookInput) -> str:
    return "auto" if given.automatic else "manual"


def _tool_input(given: HookInput, scope: Scope) -> dict[str, Any]:
    """The arguments, and for a built-in tool the same again under the names that such scripts look for."""
    arguments = {name: value for name, value in given.arguments.items() if value is not None}
    for name, alias in ARGUMENT_ALIASES.items() if given.tool in ALIASES else ():
        if name in arguments:
            arguments[alias] = str(scope.cwd / arguments[name]) if name == "path" else arguments[name]
    return arguments


def _arguments(updated: dict[str, Any], given: HookInput, scope: Scope) -> dict[str, Any]:
    """The reverse of `_tool_input`. A script may have changed an argument under either of its names."""
    sent, arguments = _tool_input(given, scope), dict(updated)
    for name, alias in ARGUMENT_ALIASES.items() if given.tool in ALIASES else ():
        if name in sent and alias in arguments:
            value = arguments.pop(alias)
            if value != sent[alias] or name not in arguments:
                arguments[name] = value
    return arguments
