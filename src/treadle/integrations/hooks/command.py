"""Runs a hook's command outside the sandbox, and speaks to it in the JSON that Claude Code's hooks use."""

import os
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import msgspec
from msgspec import Struct

from treadle.base.config.settings import CLAUDE_EVENTS, HookCommand
from treadle.integrations.hooks.feature import Hook, HookInput, HookResult
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import TreadleError
from treadle.policy.trust import trusted_folder
from treadle.runtime.thread import ThreadContext
from treadle.sandbox.process import Unconfined

EVENT_NAMES = {own: name for name, own in reversed(CLAUDE_EVENTS.items())}
NOTIFICATIONS = {"waiting": "permission_prompt", "done": "idle_prompt", "failed": "idle_prompt"}
ALIASES: dict[str, tuple[str, ...]] = {"shell": ("Bash",), "fetch": ("WebFetch",), "web_search": ("WebSearch",)}
ALIASES |= {name: (name.title(),) for name in ("read", "write", "edit", "grep", "glob", "skill")}
ALIASES |= {"apply_patch": ("apply_patch", "Edit", "Write"), "agent": ("Agent", "Task"), "explore": ("Agent", "Task")}
ARGUMENT_ALIASES = {"path": "file_path", "old_text": "old_string", "new_text": "new_string", "patch": "command"}
ARGUMENT_ALIASES |= {"task": "prompt", "profile": "subagent_type", "name": "skill"}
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


def matched_name(hook: HookCommand, given: HookInput, thread: ThreadContext, change: dict[str, str]) -> str | None:
    """The name under which the matcher knows the tool or trigger, or None if the hook is not for it.

    An alias comes first, since a guard that sees every call and looks for `Bash` would let `shell` through.
    """
    others = {"before_compaction": TRIGGERS[given.automatic], "agent_stop": thread.profile_name}
    if not (name := others.get(given.event) or given.tool or given.state):
        return ""
    names, matcher = (*ALIASES.get(name, ()), name), hook.matcher
    if hook.claude_event and given.event == "notify":
        names = (NOTIFICATIONS[name],)
    elif hook.claude_event and change:  # a guard that looks for `Write` or `Edit` must not meet another name first
        names = ("Write", "Edit", name) if "content" in change else ("Edit", "Write", name)
    if matcher in ("", "*"):
        return names[0]
    if not re.fullmatch(r"[\w|, -]+", matcher):
        return next((known for known in names if re.search(matcher, known)), None)
    wanted = re.split(r"[|, ]+", matcher)
    loosely = (known for known in names if known.lower() in map(str.lower, wanted))
    return next((known for known in names if known in wanted), next(loosely, None))


def encode(hook: HookCommand, given: HookInput, name: str, change: dict[str, str], thread: ThreadContext) -> bytes:
    turn = thread.engine.turn
    fields: dict[str, Any] = {
        "hook_event_name": hook.claude_event or EVENT_NAMES[given.event],
        "session_id": thread.root.header.id,
        "turn_id": turn and turn.id,
        "transcript_path": thread.journal_path and str(thread.journal_path),
        "cwd": given.cwd,
        "model": thread.model.id,
        "permission_mode": "plan" if thread.read_only else "default",
    }
    if thread.parent:
        fields |= {"agent_id": given.thread_id, "agent_type": thread.profile_name}
    match given.event:
        case "prompt":
            fields["prompt"] = given.text
        case "start":
            fields["source"] = given.state
        case "stop" | "agent_stop":
            fields |= {"stop_hook_active": given.automatic, "last_assistant_message": given.text}
        case "notify":
            fields |= {"message": given.text, "notification_type": name}
        case "before_compaction":
            fields |= {"trigger": TRIGGERS[given.automatic], "custom_instructions": given.text}
        case _:
            arguments = _tool_input(given, thread) | change
            fields |= {"tool_name": name, "tool_use_id": given.call_id, "tool_input": arguments}
    if result := given.result:
        said = {"stdout": result.output, "stderr": ""} if given.tool == "shell" else {"output": result.output}
        path = {"filePath": arguments["file_path"]} if "file_path" in arguments else {}
        fields["tool_response"] = {"status": result.status, **said, **path}
        fields |= {} if result.status == "success" else {"error": result.output, "is_interrupt": False}
    return msgspec.json.encode(fields, enc_hook=str) + b"\n"


def decode(given: HookInput, thread: ThreadContext, code: int, stdout: str, stderr: str) -> HookResult:
    if code == BLOCKED:
        return HookResult(block=stderr or stdout or "It gave no reason.")
    if code:
        return HookResult(warning=f"A {given.event} hook exited with {code}. {stderr[-500:]}".strip())
    if not stdout.startswith("{"):
        return HookResult(context=stdout if given.event in ("start", "prompt", "before_compaction") else "")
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


def _new_output(specific: _Specific, given: HookInput) -> str | None:
    """A script answers with text, with the `tool_response` that it changed, or with JSON of its own."""
    new = specific.updated_mcp_output if specific.updated_tool_output is None else specific.updated_tool_output
    if isinstance(new, dict):
        new = new.get("stdout" if given.tool == "shell" else "output", new)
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
        arguments = {name: value for name, value in arguments.items() if name in ("patch", "command")} or sent
    for name, alias in ARGUMENT_ALIASES.items() if given.tool in ALIASES else ():
        if name in sent and alias in arguments:
            value = arguments.pop(alias)
            if value != sent[alias] or name not in arguments:
                arguments[name] = value
    return arguments


def runs_of(hook: HookCommand, thread: ThreadContext, cancel: CancelToken, given: HookInput) -> Iterator[Hook]:
    """One run, if the matcher matches. A script that expects `Edit` knows one file, so a patch runs it for each."""
    failed = given.result is not None and given.result.status != "success"
    if hook.claude_event == ("PostToolUse" if failed else "PostToolUseFailure"):
        return
    for change in [*_changes(given, thread)] or [{}]:
        if (name := matched_name(hook, given, thread, change)) is not None:
            yield partial(_run, hook, thread, cancel, name, {} if name == given.tool else change)
        if name == given.tool:
            return


def _changes(given: HookInput, thread: ThreadContext) -> Iterator[dict[str, str]]:
    """Each file of a patch, as the arguments of the `Write` or `Edit` that would do the same."""
    patch = given.arguments["patch"] if given.tool == "apply_patch" else ""
    parts = re.split(r"(?im)^\*\*\* (Add File|Update File|Delete File|Move to):[ \t]*(.*\S).*\n?", patch)
    for action, path, text in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
        old, new = ("".join(re.findall(rf"(?m)^[ {sign}](.*\n?)", text)) for sign in "-+")
        content = {"content": new} if action.lower() == "add file" else {}
        yield {"file_path": str(thread.cwd / path), "old_string": old, "new_string": new, **content}


def _run(
    hook: HookCommand, thread: ThreadContext, cancel: CancelToken, name: str, change: dict[str, str], given: HookInput
) -> HookResult:
    agent, folder = thread.agent, thread.workspace
    if hook in thread.project.settings.hooks.get(given.event, ()):
        folder = trusted_folder(thread.folders, thread.project.workspace, folder)
    env = {**os.environ, **thread.settings.env, "TREADLE_PROJECT_DIR": str(folder), "CLAUDE_PROJECT_DIR": str(folder)}
    if given.event == "notify":
        env |= {"TREADLE_THREAD": given.thread_id, "TREADLE_STATE": given.state, "TREADLE_MESSAGE": given.text}
    process = agent.service(Unconfined, agent.cwd).spawn(hook.command, cwd=folder, env=env, stdin=True, stderr=True)
    done = process.finish(cancel, hook.timeout, input=encode(hook, given, name, change, thread), limit=MAX_OUTPUT_BYTES)
    if done.code is None:
        raise TreadleError(f"`{hook.command}` did not finish in {hook.timeout:g} s.")
    return decode(given, thread, done.code, done.text.strip(), done.errors.decode(errors="replace").strip())
