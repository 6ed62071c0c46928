"""Claude Code's sub-agents, each a Markdown file, as profiles."""

from functools import partial
from typing import Any

from treadle.base.config.foreign.setup import Setup
from treadle.base.config.settings import CLAUDE_TOOLS
from treadle.context.section import read_source
from treadle.context.skill_file import front_matter, is_guard, listed, skill_name, words


def read_agents(setup: Setup) -> None:
    """A profile gives no right that its thread lacks, so a project's need no trust."""
    for place, file in ((it, file) for it in dict.fromkeys(setup.places) if it.kind == "agents" for file in it.files()):
        text = read_source(file, partial(setup.note, file, "everything", guard=True), place.project)
        fields, body = front_matter(text.replace("${CLAUDE_PLUGIN_ROOT}", str(place.plugin)) if place.plugin else text)
        name = place.prefix + skill_name(words(fields.pop("name", "")) or file.stem)
        with setup.reading(place.path, name) as use:
            if not (description := words(fields.pop("description", ""))):
                raise ValueError("it has no `description`")
            given, withheld = fields.pop("tools", ""), _tools(fields.pop("disallowedtools", ""))
            tools = [*_tools(given), "find_tools", "call_tool"] if str(given).strip() else ["*"]
            tools += (f"!{tool}" for tool in withheld)
            plans = words(fields.get("permissionmode")) == "plan" and bool(fields.pop("permissionmode"))
            profile = {"description": description, "prompt": body, "read_only": plans, "tools": tools}
            use({"profiles": {name: profile}}, restricts=True)
            for key, value in fields.items():
                setup.note(file if is_guard(key, value) else place.path, f"the key `{key}`", guard=is_guard(key, value))
            for tool in (it for it in listed(given) if it.lower() not in CLAUDE_TOOLS and not it.startswith("mcp__")):
                setup.note(place.path, f"the tool or pattern {tool}", guard="(" in tool)


def _tools(value: Any) -> list[str]:
    """A tool is had or lacked whole, whatever pattern follows its name."""
    names = (entry.partition("(")[0] for entry in listed(value))
    return [tool for name in names for tool in CLAUDE_TOOLS.get(name.lower(), (name, f"{name}__*"))]
