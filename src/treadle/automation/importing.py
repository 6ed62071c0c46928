"""Turns a conversation that Claude Code or Codex saved into a thread, which any model can continue."""

import json
import os
import re
from collections.abc import Iterator
from itertools import dropwhile
from pathlib import Path
from typing import Any

from treadle.api.agent import Agent
from treadle.base.config.foreign.setup import home_of
from treadle.base.config.settings import CLAUDE_TOOLS
from treadle.kernel.errors import ConfigError
from treadle.kernel.messages import Message, Text, ToolCall, ToolResult, answer, encodable, map_strings, new_id, note

Row = dict[str, Any]
NAMES = {name: own[0] for name, own in CLAUDE_TOOLS.items()} | {"exec_command": "shell", "shell_command": "shell"}
HANDOVER = "Another agent held the conversation so far. Its tools and jobs are gone: use only those that you have now."
INJECTED = r"<(environment_context|user_instructions|local-command-\w+|turn_aborted)>|# AGENTS\.md instructions"
"""How the two programs begin what they say in the user's name."""


def import_conversation(agent: Agent, which: str = "") -> tuple[str, Path]:
    """The id of a new thread, and its source: a file, the conversation whose id starts so, or this folder's latest."""
    file = Path(which) if os.path.isfile(which) else _find(which, agent.cwd)
    try:
        rows = [*_rows(file)]
        said = _from_codex(rows) if any("payload" in row for row in rows) else [*_from_claude(rows)]
        if not said:
            raise ValueError("it has no messages")
    except (LookupError, TypeError, AttributeError, ValueError, RecursionError) as error:
        raise ConfigError(f"{file} is not a conversation as Claude Code or Codex saves one: {error}.") from None
    with agent.thread(ephemeral=True) as blank:
        said = map_strings([*said, note(HANDOVER)], lambda text: blank.redact(encodable(text)))
    return agent.threads.add(said), file


def _find(prefix: str, cwd: Path) -> Path:
    folder = "*" if prefix else re.sub(r"[^A-Za-z0-9]", "-", str(cwd))[:200] + "*"
    files = [*home_of("claude").glob(f"projects/{folder}/*.jsonl"), *home_of("codex").glob("sessions/*/*/*/*.jsonl")]
    for file in sorted((it for it in files if it.stem[-36:].startswith(prefix)), key=os.path.getmtime, reverse=True):
        start = {} if prefix else next((it for row in _rows(file) if "cwd" in (it := row.get("payload") or row)), {})
        if prefix or (start.get("cwd") == str(cwd) and "subagent" not in str(start.get("source"))):
            return file
    raise ConfigError(f"Neither Claude Code nor Codex has a conversation {f'`{prefix}`' if prefix else f'in {cwd}'}.")


def _rows(file: Path) -> Iterator[Row]:
    """The last line may be half written, since the program may still be running."""
    with file.open(encoding="utf-8-sig", errors="replace") as lines:
        for number, line in enumerate(lines, 1):
            try:
                yield json.loads(line)
            except ValueError:
                if line.strip() and line.endswith("\n"):
                    raise ConfigError(f"{file}: line {number} is not JSON.") from None


def _from_claude(rows: list[Row]) -> Iterator[Message]:
    """The rows form a tree, in which a rewind leaves a dead branch and a compaction starts a new root."""
    tree = {row["uuid"]: row for row in rows if "uuid" in row and not row.get("isSidechain")}
    spoken = [row for row in tree.values() if "message" in row and not row.get("isApiErrorMessage")]
    kept, row = set[str](), spoken[-1] if spoken else None
    while row and row["uuid"] not in kept:
        kept |= {row["uuid"], row.get("message", {}).get("id", row["uuid"])}  # parallel calls lie beside the branch
        row = tree.get(row["parentUuid"])
    for row in dropwhile(lambda row: row["uuid"] not in kept, spoken):
        role, content, id = row["type"], row["message"]["content"], row["message"].get("id") or row["uuid"]
        for block in [{"type": "text", "text": content}] if isinstance(content, str) else content:
            if block["type"] == "tool_result" and block["tool_use_id"] in kept:
                output = _text(block.get("content", ""))
                yield answer(ToolResult(block["tool_use_id"], "error" if block.get("is_error") else "success", output))
            elif id in kept and block["type"] == "tool_use":
                kept.add(block["id"])
                yield Message(id, role, (_call(block["id"], block["name"], json.dumps(block["input"])),))
            elif id in kept and (text := _text([block])):
                kind: Any = "summary" if row.get("isCompactSummary") else "note" if row.get("isMeta") else "said"
                yield Message(id, role, (Text(text),), kind)


def _from_codex(rows: list[Row]) -> list[Message]:
    """A compaction replaces the history, unless only OpenAI can read its summary."""
    said: list[Message] = []
    for row in rows:
        payload = row["payload"]
        items, summary = [payload] if row["type"] == "response_item" else [], None
        if row["type"] == "compacted" and payload.get("message") and payload.get("replacement_history"):
            said, items, summary = [], payload["replacement_history"], payload["message"]
        elif payload.get("type") == "thread_rolled_back":
            prompts = [at for at, it in enumerate(said) if (it.role, it.kind) == ("user", "said")]
            del said[min(prompts[max(0, len(prompts) - payload["num_turns"]) :], default=len(said)) :]
        for it in items:
            id = said[-1].id if said and said[-1].role == it.get("role", "assistant") == "assistant" else new_id()
            if it.get("role") in ("user", "assistant") and (text := _text(it["content"])):
                said.append(Message(id, it["role"], (Text(text),), "summary" if text == summary else "said"))
            elif it["type"] in ("function_call", "custom_tool_call"):
                arguments = it.get("arguments") or json.dumps({"input": it.get("input")})
                said.append(Message(id, "assistant", (_call(it["call_id"], it["name"], arguments),)))
            elif it["type"] in ("function_call_output", "custom_tool_call_output"):
                said.append(answer(ToolResult(it["call_id"], "success", _text(it["output"]))))
    return said


def _text(blocks: str | list[Row]) -> str:
    """The words, with a slash command as it was typed. Reasoning is bound to the model that did it."""
    blocks = [{"type": "text", "text": blocks}] if isinstance(blocks, str) else blocks
    texts = ("[An image was left out.]" if "image" in block["type"] else block.get("text", "") for block in blocks)
    text = "\n".join(text for text in texts if text.strip() and not re.match(INJECTED, text))
    typed = re.findall(r"(?s)<command-(?:name|args)>(.+?)</command-", text) if text.startswith("<command-") else []
    return " ".join(typed) or text


def _call(id: str, name: str, arguments: str) -> ToolCall:
    try:
        return ToolCall(id, NAMES.get(name.lower(), name), json.dumps({**json.loads(arguments)}, ensure_ascii=False))
    except (ValueError, TypeError):  # the model's slip, which no provider would take back
        return _call(id, name, "{}")
