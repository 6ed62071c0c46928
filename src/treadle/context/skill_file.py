"""A skill, and how one is read from `SKILL.md`."""

import re
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from msgspec import Struct

from treadle.base.config.foreign.setup import Place
from treadle.base.config.layers import letters_of

SKILL_OPENING = "<skill name="
MAX_DESCRIPTION_CHARACTERS = 1_024
MAX_FIELD_CHARACTERS = 10_000
SKILL_KEYS = ("dependencies", "dependson", "requires", "requiredskills", "skills")
SERVER_KEYS = ("mcp", "mcpservers", "requiredmcpservers")
OWN_KEYS = ("name", "description", "arguments", "metadata", "deprecated", "disablemodelinvocation")
USED_KEYS = {*OWN_KEYS, *SKILL_KEYS, *SERVER_KEYS}
INLINE = r"(?<!\S)!`(?P<line>[^`\n]+)`|```![ \t]*\n(?P<block>(?s:.*?))\n[ \t]*```"
PLACEHOLDER = r"(?P<escape>\\)?\$(?P<name>ARGUMENTS\[\d+\]|\{\w+\}|\w+|\$)"
PROSE = r"""["](?P<quoted>[^"\\]*)"|(?:[|>][+-]?\s*\n|(?!["'|>]))(?P<plain>.*)"""
KEY = r"""(?m)^["']?([A-Za-z][\w-]*)["']?[ \t]*:(?!//)"""
WORD = r"""(?:"[^"]*"|'[^']*'|\S)+"""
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
    place: Place = Place("skills", Path())
    front_matter: dict[str, str] = {}

    def filled(self, arguments: str, variables: dict[str, object], run: Callable[[str], str], *, called: bool) -> str:
        """The body, filled in one pass, so that neither an argument nor an output is taken for an inline command.

        Only if it was `called` do its arguments have places. After a mention they are just the rest of a sentence.
        """
        given = [re.sub(r"""(["'])(.*?)\1""", r"\2", it) for it in re.findall(WORD, arguments) if called]
        names = listed(value_of(self.front_matter.get("arguments", "")))
        values = {f"{{CLAUDE_{name}}}": str(value) for name, value in variables.items()} | dict.fromkeys(names, "")
        if self.place.kind == "prompts":  # Codex counts from 1
            values |= {"$": "$"} | dict.fromkeys("123456789", "") | {str(at): it for at, it in enumerate(given, 1)}
            values |= dict(word.split("=", 1) for word in given if re.match(r"[A-Z]\w*=", word))
        else:
            values |= {form.format(at): word for at, word in enumerate(given) for form in ("{}", "ARGUMENTS[{}]")}
        values |= dict(zip(names, given, strict=False)) | {"ARGUMENTS": arguments}

        def fill(match: re.Match[str]) -> str:
            if (name := match["name"]) is None:
                return run(re.sub(PLACEHOLDER, fill, match["line"] or match["block"] or ""))
            return match[0] if name not in values else f"${name}" if match["escape"] else values[name]

        return re.sub(f"{INLINE}|{PLACEHOLDER}", fill, self.body)


def front_matter(text: str) -> tuple[dict[str, str], str]:
    """The text of a Markdown file's fields, by their keys in lower case without dashes, and its body.

    Each is for `value_of` alone, because real front matter is often not valid YAML, and one slip must not cost it all.
    """
    from textwrap import dedent  # noqa: PLC0415

    if not (front := re.match(r"-{3,}[ \t]*\n((?:.*\n)*?)(?:-{3,}|\.{3})[ \t]*$", text, re.MULTILINE)):
        return {}, text
    parts = re.split(KEY, dedent(front[1].expandtabs(2)))
    fields = {
        letters_of(key): field[:MAX_FIELD_CHARACTERS] for key, field in zip(parts[1::2], parts[2::2], strict=True)
    }
    return fields, text[front.end() :].strip()


def value_of(field: str, key: str = "") -> Any:
    """What a field's text means. YAML is slow to load and to run, so it gets only what needs it."""
    text = re.sub(r"(?m)^#.*", "", field)
    text = text.strip().partition("\n")[0] if key == "name" else text
    # Prose stays as it was typed: to YAML, `Use when: x` is an error and `issue #12` ends at the hash.
    if key == "description" and (prose := re.fullmatch(PROSE, text.strip(), re.DOTALL)):
        return prose["quoted"] or prose["plain"] or ""
    if "\n" not in text.rstrip() and not text.lstrip().startswith(("'", '"', "|", ">", "[", "{")):
        return text.partition(" #")[0]
    import yaml  # noqa: PLC0415

    try:
        return yaml.load(f"value: {text}", getattr(yaml, "CBaseLoader", yaml.BaseLoader))["value"]
    except (yaml.YAMLError, RecursionError):
        return text.strip().lstrip("|>-").strip("'\"")


def listed(value: Any) -> list[str]:
    """The entries of a list, or of a text in which commas or spaces part them, outside brackets."""
    if isinstance(value, list):
        return [*filter(None, map(words, value))]
    return [entry.strip("'\"") for entry in re.findall(r"(?:[^\s,({]|\([^)]*\)|\{[^}]*\})+", words(value))]


def is_guard(key: str, field: str) -> bool:
    return key == "disallowedtools" or (key == "hooks" and "PreToolUse" in field)


def parse_skill(path: Path, text: str, place: Place) -> Skill:
    """A skill, or a command, which its path names. What the front matter lacks comes from the folder and the body."""
    written, body = front_matter(text)
    fields = {key: value_of(text, key) for key, text in written.items() if key in USED_KEYS}
    fields = _normal(fields.get("metadata")) | fields
    by_path = ":".join(path.with_suffix("").parts[len(place.path.parts) :]) or path.stem
    name = (skill_name(words(fields.get("name"))) or path.parent.name) if place.kind == "skills" else by_path
    first_line = next((line for line in body.splitlines() if line.strip() and not line.startswith(("#", "---"))), "")
    needs = [*_needs({key: fields[key] for key in (*SKILL_KEYS, *SERVER_KEYS) if key in fields}, "skill")]
    deprecated = words(fields.get("deprecated"))
    return Skill(
        skill_name(place.prefix + name),
        (words(fields.get("description")) or words(first_line))[:MAX_DESCRIPTION_CHARACTERS],
        body,
        path,
        tuple(skill_name(name) for kind, name in needs if kind == "skill"),
        tuple(name for kind, name in needs if kind == "mcp"),
        "" if deprecated.lower() in NO else deprecated,
        place.kind == "prompts" or words(fields.get("disablemodelinvocation")).lower() not in NO,
        place,
        written,
    )


def skill_name(text: str) -> str:
    """In the form in which it can be typed after `/` or `$`."""
    return re.sub(r"[^\w.:]+", "-", text.lower()).strip("-.:")[:64]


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
        if name := words(table.get("value") or table.get("name")):
            yield words(table.get("type")) or kind, name
        for key in (*SKILL_KEYS, "skill", "tools", *SERVER_KEYS):
            inner = "mcp" if key in SERVER_KEYS else "tool" if key == "tools" else "skill"
            yield from _needs(table.get(key), inner, depth + 1)


def _normal(table: Any) -> dict[str, Any]:
    return {letters_of(key): value for key, value in table.items()} if isinstance(table, dict) else {}


def words(value: Any) -> str:
    return " ".join(value.split()) if isinstance(value, str) else ""


@cache
def built_in_skill(name: str) -> Skill:
    heading, _, body = Path(__file__).with_name("built_in_skills").joinpath(f"{name}.md").read_text().partition("\n")
    return Skill(name, heading.removeprefix("# "), body.strip())
