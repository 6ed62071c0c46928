"""Reads Codex's MCP servers, hooks and restricting rules, and finds its skills and prompts."""

import glob
import os
import re
import shlex
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal

import tomli
from msgspec import Meta, Struct, convert

from treadle.base.config.foreign.guards import read_hooks
from treadle.base.config.foreign.setup import Place, Setup
from treadle.base.config.layers import parsed_file
from treadle.base.config.mcp import parse_json, server_entry


class _Server(Struct):
    """The keys with which Codex passes on variables and headers."""

    env: dict[str, Any] = {}
    env_vars: list[str] = []
    bearer_token_env_var: str = ""
    http_headers: dict[str, str] = {}
    env_http_headers: dict[str, str] = {}


class _PrefixRule(Struct):
    pattern: Annotated[list[str | list[str]], Meta(min_length=1)]
    decision: Literal["allow", "prompt", "forbidden"] = "allow"


def read(setup: Setup) -> None:
    for folder, project in setup.folders("codex").items():
        setup.places.append(Place("skills", folder / "skills", project))
        setup.places.append(Place("prompts", folder / "prompts", project, "prompts:"))
        for key, value in setup.load(file := folder / "config.toml", tomli.loads, "TOML").items():
            if key != "mcp_servers" or not isinstance(value, dict):
                guard = key in ("permissions", "hooks") or (key, value) == ("sandbox_mode", "read-only")
                setup.note(file, key, "Treadle reads only the MCP servers of this file", guard=guard)
                continue
            for name, entry in value.items():
                with setup.reading(file, f"server {name}", guard=True) as use:
                    settings, unused = server_entry(name, _in_common_terms(entry))
                    use({"mcp_servers": {name: settings}})
                    setup.note_unused(file, unused)
        read_hooks(setup, file := folder / "hooks.json", setup.load(file, parse_json, "JSON").get("hooks", {}))
        for file in sorted(filter(Path.is_file, folder.glob("rules/*.rules"))):
            with setup.reading(file, "everything", guard=True):
                _read_rules(setup, file)


def _in_common_terms(entry: Any) -> Any:
    own = convert(entry, _Server, strict=False)
    headers = {header: f"${{{name}}}" for header, name in own.env_http_headers.items() if os.getenv(name)}
    headers |= {"Authorization": f"Bearer ${{{own.bearer_token_env_var}}}"} if own.bearer_token_env_var else {}
    env = {name: f"${{{name}}}" for name in own.env_vars if name in os.environ} | own.env
    return entry | dict.fromkeys(_Server.__struct_fields__) | {"env": env, "headers": own.http_headers | headers}


def _read_rules(setup: Setup, file: Path) -> None:
    """The file is Starlark, which Python can parse. Only calls with literal arguments are understood."""
    import ast  # noqa: PLC0415

    for statement in ast.parse(parsed_file(file, str, "Starlark")).body:
        guard = bool(re.search("(?i)forbidden|prompt|deny", ast.unparse(statement)))
        with setup.reading(file, f"line {statement.lineno}", guard=guard) as use:
            call = statement.value if isinstance(statement, ast.Expr) else None
            if not isinstance(call, ast.Call) or sum(isinstance(node, ast.Name) for node in ast.walk(call)) > 1:
                raise ValueError("it is not a `prefix_rule` with literal arguments")
            given = (*zip(("pattern", "decision"), call.args, strict=False), *((k.arg, k.value) for k in call.keywords))
            rule = convert({name: ast.literal_eval(value) for name, value in given}, _PrefixRule)
            if rule.decision == "allow":
                raise ValueError("it would let a command out of the sandbox")
            lines = product(*([word] if isinstance(word, str) else word for word in rule.pattern))
            rules = [f"shell({shlex.join(map(glob.escape, words))})" for words in lines]
            use({"deny" if rule.decision == "forbidden" else "ask": rules}, restricts=True)
