"""A skill, and how one is read from `SKILL.md`."""

import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from msgspec import Struct

SKILL_OPENING = "<skill name="
MAX_DESCRIPTION_CHARACTERS = 1_024
MAX_FIELD_CHARACTERS = 10_000
SKILL_KEYS = ("dependencies", "dependson", "requires", "requiredskills", "skills")
SERVER_KEYS = ("mcp", "mcpservers", "requiredmcpservers")
NO = ("", "false", "no", "off", "0", "null", "none", "~")


class Skill(Struct, frozen=True):
    name: str
    description: str
    body: str
    path: Path | None = None
    """None if it is built in."""
    skills: tuple[str, ...] = ()
    servers: tuple[str, ...] = ()
    """The skills and MCP servers that it depends on."""
    deprecated: str = ""
    user_only: bool = False
    """It loads only when the user mentions it."""


def parse_skill(path: Path, text: str) -> Skill:
    """Whatever the front matter lacks comes from the folder's name and the first line of the body."""
    front = re.match(r"-{3,}[ \t]*\n(.*?)^(?:-{3,}|\.{3})[ \t]*$", text, re.DOTALL | re.MULTILINE)
    fields = _fields(front[1]) if front else {}
    fields = _normal(fields.get("metadata")) | fields
    body = text[front.end() :].strip() if front else text
    first_line = next((line for line in body.splitlines() if line.strip() and not line.startswith(("#", "---"))), "")
    needs = [*_needs({key: fields[key] for key in (*SKILL_KEYS, *SERVER_KEYS) if key in fields}, "skill")]
    deprecated = _words(fields.get("deprecated"))
    return Skill(
        skill_name(_words(fields.get("name"))) or skill_name(path.parent.name),
        (_words(fields.get("description")) or _words(first_line))[:MAX_DESCRIPTION_CHARACTERS],
        body,
        path,
        tuple(skill_name(name) for kind, name in needs if kind == "skill"),
        tuple(name for kind, name in needs if kind == "mcp"),
        "" if deprecated.lower() in NO else deprecated,
        _words(fields.get("disablemodelinvocation")).lower() not in NO,
    )


def skill_name(text: str) -> str:
    """In the form in which it can be typed after `/` or `$`."""
    return re.sub(r"[^\w.:]+", "-", text.lower()).strip("-.:")[:64]


def _fields(front: str) -> dict[str, Any]:
    """Each key is read alone, because real front matter is often not valid YAML, and one slip must not cost it all."""
    from textwrap import dedent  # noqa: PLC0415

    parts = re.split(r"""^["']?([A-Za-z][\w-]*)["']?[ \t]*:(?!//)""", dedent(front.expandtabs(2)), flags=re.MULTILINE)
    return {_key(key): _value(_key(key), text) for key, text in zip(parts[1::2], parts[2::2], strict=True)}


def _value(key: str, text: str) -> Any:
    text = re.sub(r"(?m)^#.*", "", text[:MAX_FIELD_CHARACTERS])
    if key == "name":
        text = text.strip().partition("\n")[0]
    # Prose stays as it was typed: to YAML, `Use when: x` is an error and `issue #12` ends at the hash.
    if not text.lstrip().startswith(("'", '"', "|", ">")):
        if key == "description":
            return text
        if "\n" not in text.rstrip() and not text.lstrip().startswith(("[", "{")):
            return text.partition(" #")[0]
    import yaml  # noqa: PLC0415

    try:
        return yaml.load(f"value: {text}", yaml.BaseLoader)["value"]
    except (yaml.YAMLError, RecursionError):
        return text.strip().lstrip("|>-").strip("'\"")


def _needs(value: Any, kind: str, depth: int = 0) -> Iterator[tuple[str, str]]:
    """Each dependency and its kind, from a string, a list, or a table of either."""
    if isinstance(value, str):
        for entry in filter(None, map(str.strip, value.split(","))):
            # Some skills list packages here, such as `pandas>=2`. Those are not ours to resolve.
            if (named := re.fullmatch(r"(?:(mcp|skill): ?)?[$/]?([\w .:-]+)", entry)) and entry.lower() not in NO:
                yield named[1] or kind, named[2]
    elif depth < 4 and isinstance(value, list):
        for entry in value[:30]:
            yield from _needs(entry, kind, depth + 1)
    elif depth < 4 and (table := _normal(value)):
        if name := _words(table.get("value") or table.get("name")):
            yield _words(table.get("type")) or kind, name
        for key in (*SKILL_KEYS, "skill", "tools", *SERVER_KEYS):
            inner = "mcp" if key in SERVER_KEYS else "tool" if key == "tools" else "skill"
            yield from _needs(table.get(key), inner, depth + 1)


def _normal(table: Any) -> dict[str, Any]:
    return {_key(key): value for key, value in table.items()} if isinstance(table, dict) else {}


def _key(text: str) -> str:
    return text.lower().replace("-", "").replace("_", "")


def _words(value: Any) -> str:
    return " ".join(value.split()) if isinstance(value, str) else ""


@cache
def built_in_skill(name: str) -> Skill:
    heading, _, body = Path(__file__).with_name("built_in_skills").joinpath(f"{name}.md").read_text().partition("\n")
    return Skill(name, heading.removeprefix("# "), body.strip())
