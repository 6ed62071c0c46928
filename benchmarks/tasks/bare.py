"""The baseline: three tools, one system prompt, and a loop over Chat Completions. It recovers from nothing."""

import json
import os
import urllib.request
from collections.abc import Callable
from shlex import quote

SYSTEM = (
    "You are a coding agent working in the current folder. Do the task by calling the tools. "
    "Read a file before you change it, and check your work. Then answer briefly."
)
TOOLS = {
    "shell": ("Run a bash command.", ["command"]),
    "read": ("Read a text file.", ["path"]),
    "write": ("Create a file, or replace all of it.", ["path", "content"]),
}
Shell = Callable[[str], str]


def solve(prompt: str, url: str, model: str, shell: Shell, steps: int, reply_tokens: int, log: Callable[[str], None]):
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": prompt}]
    for _ in range(steps):
        reply = _complete(url, {"model": model, "messages": messages, "tools": _specs(), "max_tokens": reply_tokens})
        messages.append(reply)
        log(reply.get("content") or "")
        if not reply.get("tool_calls"):
            return
        for call in reply["tool_calls"]:
            output = _run(call["function"], shell)
            log(f"> {call['function']['name']} {call['function']['arguments']}\n{output}")
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": output})


def _run(function: dict, shell: Shell) -> str:
    try:
        match function["name"], json.loads(function["arguments"]):
            case "shell", {"command": str(command)}:
                return shell(command)
            case "read", {"path": str(path)}:
                return shell(f"cat {quote(path)}")
            case "write", {"path": str(path), "content": str(content)}:
                return shell(f"printf %s {quote(content)} > {quote(path)} && echo Written")
    except ValueError as error:
        return f"Error: {error}"
    return "Error: unknown tool, or wrong arguments."


def _specs() -> list[dict]:
    def schema(names: list[str]) -> dict:
        return {"type": "object", "properties": {name: {"type": "string"} for name in names}, "required": names}

    return [
        {"type": "function", "function": {"name": name, "description": description, "parameters": schema(names)}}
        for name, (description, names) in TOOLS.items()
    ]


def _complete(url: str, body: dict) -> dict:
    headers = {"Content-Type": "application/json"}
    if key := os.environ.get("BENCHMARK_API_KEY"):
        headers["Authorization"] = f"Bearer {key}"
    request = urllib.request.Request(f"{url}/chat/completions", json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request, timeout=600) as response:
        return json.load(response)["choices"][0]["message"]
