"""Runs a hook's command outside the sandbox, and speaks to it in the JSON that Claude Code's hooks use."""

import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import msgspec
from msgspec import Struct

from treadle.base.config.settings import HookCommand, Settings
from treadle.integrations.hooks.feature import HookInput, HookResult
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import ConfigError, TreadleError
from treadle.policy.trust import trusted_folder
from treadle.runtime.thread import ThreadContext
from treadle.sandbox.process import Unconfined

EVENT_NAMES = {
    "before_tool": "PreToolUse",
    "after_tool": "PostToolUse",
    "prompt": "UserPromptSubmit",
    "before_compaction": "PreCompact",
    "stop": "Stop",
    "notify": "Notification",
}
ALIASES = {
    **{name: (name.title(),) for name in ("read", "write", "edit", "grep", "glob")},
    "shell": ("Bash",),
    "apply_patch": ("apply_patch", "Edit", "Write"),
    "agent": ("Agent", "Task"),
    "fetch": ("WebFetch",),
    "web_search": ("WebSearch",),
}
ARGUMENT_ALIASES = {"path": "file_path", "old_text": "old_string", "new_text": "new_string", "patch": "command"}
TRIGGERS = {True: "auto", False: "manual"}
BLOCKED = 2
MAX_OUTPUT_BYTES = 16 << 20


class _Specific(Struct, rename="camel"):
    permission_decision: str | None = None
    permission_decision_reason: str | None = None
    updated_input: dict[str, Any] | None = None
    updated_tool_output: Any = None
    updated_mcp_output: Any = msgspec.field(default=None, name="updatedMCPToolOutput")
    updated_prompt: str | None = None
    additional_context: str | None = None


class _Output(Struct, rename="camel"):
    go_on: bool = msgspec.field(default=True, name="continue")
    stop_reason: str | None = None
    system_message: str | None = None
    decision: str | None = None
    reason: str | None = None
    hook_specific_output: _Specific | None = None


def check_matchers(settings: Settings) -> None:
    for matcher in {hook.matcher for hooks in settings.hooks.values() for hook in hooks} - {"", "*"}:
        try:
            re.compile(matcher)
        except re.error as error:
            raise ConfigError(f"A hook's matcher, `{matcher}`, is not a regular expression: {error}.") from None


def matched_name(matcher: str, given: HookInput) -> str | None:
    """The name under which the matcher knows the tool or trigger, or None if the hook is not for it.

    An alias comes first, since a guard that sees every call and looks for `Bash` would let `shell` through.
    """
    if not (name := TRIGGERS[given.automatic] if given.event == "before_compaction" else given.tool or given.state):
        return ""
    names = (*ALIASES.get(name, ()), name)
    if matcher in ("", "*"):
        return names[0]
    if not re.fullmatch(r"[\w|, -]+", matcher):
        return next((known for known in names if re.search(matcher, known)), None)
    wanted = re.split(r"[|, ]+", matcher)
    loosely = (known for known in names if known.lower() in map(str.lower, wanted))
    return next((known for known in names if known in wanted), next(loosely, None))


def encode(given: HookInput, name: str, file: str | None, thread: ThreadContext) -> bytes:
    turn = thread.engine.turn
    fields: dict[str, Any] = {
        "hook_event_name": EVENT_NAMES[given.event],
        "session_id": thread.root.header.id,
        "turn_id": turn and turn.id,
        "transcript_path": thread.journal_path and str(thread.journal_path),
        "cwd": given.cwd,
        "model": thread.model.id,
        "permission_mode": "plan" if thread.read_only else "default",
    }
    if thread.parent:
        fields["agent_id"] = given.thread_id
    match given.event:
        case "prompt":
            fields["prompt"] = given.text
        case "stop":
            fields |= {"stop_hook_active": given.automatic, "last_assistant_message": given.text}
        case "notify":
            fields |= {"message": given.text, "notification_type": given.state}
        case "before_compaction":
            fields |= {"trigger": TRIGGERS[given.automatic], "custom_instructions": given.text}
        case _:
            arguments = _tool_input(given, thread) | ({"file_path": str(thread.cwd / file)} if file else {})
            fields |= {"tool_name": name, "tool_use_id": given.call_id, "tool_input": arguments}
    if given.result:
        fields["tool_response"] = {"status": given.result.status, _output_key(given): given.result.output}
    return msgspec.json.encode(fields, enc_hook=str) + b"\n"


def decode(given: HookInput, thread: ThreadContext, code: int, stdout: str, stderr: str) -> HookResult:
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
        arguments=None if updated is None else _arguments(updated, given, thread),
        text=specific.updated_prompt if given.event == "prompt" else _new_output(specific, given),
        stop="" if said.go_on else said.stop_reason or "It gave no reason.",
        warning=said.system_message or "",
    )


def _output_key(given: HookInput) -> str:
    return "stdout" if given.tool == "shell" else "output"


def _new_output(specific: _Specific, given: HookInput) -> str | None:
    """A script answers with text, with the `tool_response` that it changed, or with JSON of its own."""
    new = specific.updated_mcp_output if specific.updated_tool_output is None else specific.updated_tool_output
    if isinstance(new, dict):
        new = new.get(_output_key(given), new)
    return new if isinstance(new, str | None) else msgspec.json.encode(new).decode()


def _tool_input(given: HookInput, thread: ThreadContext) -> dict[str, Any]:
    """The arguments, and for a built-in tool the same again under the names that such scripts look for."""
    arguments = {name: value for name, value in given.arguments.items() if value is not None}
    for name, alias in ARGUMENT_ALIASES.items() if given.tool in ALIASES else ():
        if name in arguments:
            arguments[alias] = str(thread.cwd / arguments[name]) if name == "path" else arguments[name]
    return arguments


def _arguments(updated: dict[str, Any], given: HookInput, thread: ThreadContext) -> dict[str, Any]:
    """The reverse of `_tool_input`. A script may have changed an argument under either of its names."""
    sent, arguments = _tool_input(given, thread), dict(updated)
    if given.tool == "apply_patch":
        arguments.pop("file_path", None)
    for name, alias in ARGUMENT_ALIASES.items() if given.tool in ALIASES else ():
        if name in sent and alias in arguments:
            value = arguments.pop(alias)
            if value != sent[alias] or name not in arguments:
                arguments[name] = value
    return arguments


def runs_of(
    hook: HookCommand, thread: ThreadContext, cancel: CancelToken, given: HookInput
) -> Iterator[Callable[[HookInput], HookResult]]:
    """One run, if the matcher matches. A script that expects `Edit` knows one file, so a patch runs it for each."""
    if (name := matched_name(hook.matcher, given)) is not None:
        files = given.paths if name != given.tool and "path" not in given.arguments else ()
        for file in files or (None,):
            yield partial(_run, hook, thread, cancel, name, file)


def _run(
    hook: HookCommand, thread: ThreadContext, cancel: CancelToken, name: str, file: str | None, given: HookInput
) -> HookResult:
    agent, folder = thread.agent, thread.workspace
    if hook in thread.project.settings.hooks.get(given.event, ()):
        folder = trusted_folder(thread.folders, thread.project.workspace, folder)
    env = {**os.environ, "TREADLE_PROJECT_DIR": str(folder), "CLAUDE_PROJECT_DIR": str(folder)}
    if given.state:
        env |= {"TREADLE_THREAD": given.thread_id, "TREADLE_STATE": given.state, "TREADLE_MESSAGE": given.text}
    process = agent.service(Unconfined, agent.cwd).spawn(hook.command, cwd=folder, env=env, stdin=True, stderr=True)
    done = process.finish(cancel, hook.timeout, input=encode(given, name, file, thread), limit=MAX_OUTPUT_BYTES)
    if done.code is None:
        raise TreadleError(f"`{hook.command}` did not finish in {hook.timeout:g} s.")
    return decode(given, thread, done.code, done.text.strip(), done.errors.decode(errors="replace").strip())
