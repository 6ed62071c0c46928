"""Claude Code's permission rules and hooks, in Treadle's terms. Codex's hooks have the same form."""

import glob
import os
import re
import shlex
from pathlib import Path
from typing import Any

from msgspec import Struct, convert, field

from treadle.base.config.foreign.setup import Setup
from treadle.base.config.layers import letters_of
from treadle.base.config.settings import CLAUDE_EVENTS, CLAUDE_TOOLS

READERS, EDITORS = ("read", "grep", "glob"), ("edit", "write", "multiedit", "notebookedit")
BLOCKING = ("pretooluse", "userpromptsubmit", "permissionrequest", "stop")


class _Hook(Struct):
    type: str = "command"
    command: str = ""
    args: list[str] | None = None
    timeout: float | None = None
    condition: str = field(default="", name="if")
    in_background: bool = field(default=False, name="async")


def rules_for(text: str, kind: str, root: Path, setup: Setup) -> list[str]:
    """The rules for an entry of `allow`, `ask` or `deny`, where a path that starts with one slash starts at `root`."""
    if not (rule := re.fullmatch(r"(?s)([\w*.:-]+)\s*(?:\(([^\0]*)\))?", text.strip())):
        raise ValueError("it is not of the form Tool or Tool(pattern)")
    tool, pattern = rule[1].lower(), re.sub(r"\\([()])", r"\1", rule[2] or "").strip()
    if pattern in ("", "*") and (tool in CLAUDE_TOOLS or tool.startswith("mcp__") or (tool == "*" and kind != "allow")):
        return [*map(str.capitalize, CLAUDE_TOOLS.get(tool, ()))] or [rule[1]]  # `read` would name a program too
    if tool == "bash" and not re.match(r"(run_in_background|timeout|dangerouslyDisableSandbox):", pattern):
        return _of_command(pattern.replace("\xa0", " "), kind)  # as pasted from a web page
    if tool in (*READERS, *EDITORS) and pattern:
        return _of_path(pattern, kind, tool in READERS, root, setup)
    if tool == "webfetch" and (domain := re.fullmatch(r"domain: ?([^\s,]+)", pattern)):
        return [f"host({domain[1]})"]
    raise ValueError("Treadle has no such tool, or its rules cannot match that tool's arguments")


def sandbox_rules(kind: str, text: str, root: Path, setup: Setup) -> list[str]:
    """The rules for an entry of one of the sandbox's deny lists, where one slash starts at the disk's root."""
    if kind == "denieddomains":
        return rules_for(f"WebFetch(domain:{text})", "deny", root, setup)
    path = os.path.join(glob.escape(str(root)), os.path.expanduser(text))
    path = "/" + os.path.normpath(path).removesuffix("/**").lstrip("/")
    # There it binds only commands, and `allowRead` usually opens the project again.
    if any(folder.match(path) for folder in (setup.workspace, *setup.workspace.parents)):
        raise ValueError("a rule has no exceptions, and would close the whole project")
    return _of_path(f"/{path}", "deny", kind == "denyread", root, setup)


def _of_command(pattern: str, kind: str) -> list[str]:
    """`:*` or ` *` at the end makes a prefix of whole words. Any other star matches any text, and none is exact."""
    start = re.sub(r"(?<=.)[: ]\*$", "", pattern)
    wild = "*" in start and not pattern.endswith(":*")
    escaped = re.sub(r"[?[]" if wild else r"[*?[]", r"[\g<0>]", start)
    if kind == "allow" or not (wild or re.search(r"""[|&;<>()$`"'\\]|^\w+=""", start)):
        return [f"shell({shlex.join(shlex.split(escaped))}{'' if pattern.endswith('*') else ' $'})"]
    return [f"line({escaped})", *([f"line({escaped} *)"] if start != pattern else [])]


def _of_path(pattern: str, kind: str, reads: bool, root: Path, setup: Setup) -> list[str]:
    """Patterns are as in `.gitignore`, below `//` for the disk, `~/`, `/` for `root`, or the working folder."""
    if pattern.startswith("!"):
        raise ValueError("Treadle's rules have no exceptions, so the wider rule holds")
    path = pattern.removeprefix("/")
    if not pattern.startswith(("//", "~/")):
        base, rest = (root, path) if pattern[0] == "/" else (setup.cwd, path.removeprefix("./"))
        anywhere = pattern[0] != "/" and kind != "allow" and "/" not in rest.removesuffix("/**").rstrip("/")
        start = os.path.relpath(base, setup.workspace) if base.is_relative_to(setup.workspace) else str(base)
        path = f"{glob.escape(start)}/{'**/' if anywhere else ''}{rest}"
    if kind == "allow" and path.startswith(("/", "~", "./..")):
        raise ValueError("here that would open the path to commands too. For that, use `readable` or `writable`")
    rule = f"{'read' if reads else 'edit'}({path})"
    return [rule, f"edit({path})"] if reads and kind == "deny" else [rule]  # as there, the unreadable is unchangeable


def read_hooks(setup: Setup, file: Path, events: Any, plugin: Path | None = None) -> None:
    for event, groups in events.items() if isinstance(events, dict) else [("all", events)]:
        with setup.reading(file, f"{event} hooks", guard=True):
            for group in convert(groups, list[dict[str, Any]]):
                for entry in convert(group.get("hooks", [group]), list[Any]):
                    with setup.reading(file, f"{event} hooks", guard=letters_of(event) in BLOCKING) as use:
                        hook = convert(entry, _Hook, strict=False)
                        use({"hooks": _hook_layer(setup, event, str(group.get("matcher") or ""), hook, plugin)})
                        for key in sorted(entry.keys() - _Hook.__struct_encode_fields__):
                            setup.note(file, f"`{key}` of a hook")


def _hook_layer(setup: Setup, written: str, matcher: str, hook: _Hook, plugin: Path | None) -> dict[str, Any]:
    event, command = next((name for name in CLAUDE_EVENTS if letters_of(name) == letters_of(written)), ""), hook.command
    if not event or hook.type.lower() != "command":
        raise ValueError("Treadle runs only hooks that are commands" if event else "Treadle has no such event")
    if hook.args is not None:  # it is meant for no shell, which is left only these variables to fill in
        command = re.sub(r"\$\{CLAUDE_\w+\}", "'\"\\g<0>\"'", shlex.join([command, *hook.args]))
    if hook.in_background:  # its answer would come too late to count
        command = f"({command}\n) >/dev/null 2>&1 || true"
    command = f"export CLAUDE_PLUGIN_ROOT={shlex.quote(str(plugin))}; {command}" if plugin else command
    when = rules_for(hook.condition, "ask", setup.workspace, setup) if hook.condition else []
    when = [] if any(rule.startswith("host(") for rule in when) else when  # a host is known too late
    entry = {"command": command, "matcher": matcher, "timeout": hook.timeout or 600, "when": when}
    return {CLAUDE_EVENTS[event]: [entry | {"claude_event": event}]}
