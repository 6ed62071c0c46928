"""Claude Code's sub-agents, each a Markdown file, as profiles."""

from functools import partial
from pathlib import Path
from typing import Any

from treadle.base.config.foreign.setup import Place, Setup
from treadle.base.config.settings import CLAUDE_TOOLS
from treadle.context.section import read_source
from treadle.context.skill_file import front_matter, is_guard, listed, skill_name, value_of, words

KEYS = ("name", "description", "tools", "disallowedtools", "permissionmode")


def read_agents(setup: Setup) -> None:
    """A profile gives no right that its thread lacks, so a project's need no trust."""
    for place in dict.fromkeys(setup.places):
        if place.kind == "agents":
            for file in place.files():
                _read_agent(setup, place, file)


def _read_agent(setup: Setup, place: Place, file: Path) -> None:
    text = read_source(file, partial(setup.note, file, "everything", guard=True), place.project)
    fields, body = front_matter(text.replace("${CLAUDE_PLUGIN_ROOT}", str(place.plugin)) if place.plugin else text)
    name, description, given, withheld, mode = (value_of(fields.get(key, ""), key) for key in KEYS)
    name, plans = place.prefix + skill_name(words(name) or file.stem), words(mode) == "plan"
    with setup.reading(place.path, name) as use:
        if not words(description):
            raise ValueError("it has no `description`")
        tools = [*_tools(given), "find_tools", "call_tool"] if str(given).strip() else ["*"]
        tools += (f"!{tool}" for tool in _tools(withheld))
        profile = {"description": words(description), "prompt": body, "read_only": plans, "tools": tools}
        use({"profiles": {name: profile}}, restricts=True)
        for key, field in fields.items():
            if key not in KEYS or (key == "permissionmode" and not plans):
                setup.note(file if is_guard(key, field) else place.path, f"the key `{key}`", guard=is_guard(key, field))
        for tool in (it for it in listed(given) if it.lower() not in CLAUDE_TOOLS and not it.startswith("mcp__")):
            setup.note(place.path, f"the tool or pattern {tool}", guard="(" in tool)


def _tools(value: Any) -> list[str]:
    """A tool is had or lacked whole, whatever pattern follows its name."""
    names = (entry.partition("(")[0] for entry in listed(value))
    return [tool for name in names for tool in CLAUDE_TOOLS.get(name.lower(), (name, f"{name}__*"))]
