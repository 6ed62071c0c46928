"""The tools that a thread has now: built in, the user's own, and those of its features."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from importlib import import_module
from typing import TYPE_CHECKING, Any, cast

from treadle.kernel.errors import ConfigError, ToolError
from treadle.kernel.provider import ToolSpec
from treadle.kernel.tool import Arguments, Tool
from treadle.tools.specs import stored_specs

if TYPE_CHECKING:
    from treadle.runtime.thread import ThreadContext

Function = Callable[..., Any]

# Each tool's module under `treadle.tools`. A module is imported when its tool is first wanted.
LISTED = {
    "shell": "tools.commands.shell",
    "read": "tools.read",
    "write": "tools.write",
    "edit": "tools.edit",
    "apply_patch": "tools.apply_patch",
    "grep": "tools.grep",
    "glob": "tools.glob",
    "agent": "tools.agent",
    "find_tools": "tools.find_tools",
    "call_tool": "tools.find_tools",
}
DEFERRED = {
    "job": "tools.commands.job",
    "recall": "context.recall",
    "skill": "tools.skill",
    "plan": "context.plan",
    "memory": "tools.memory",
    "ask_user": "tools.ask_user",
    "confirm": "tools.ask_user",
    "fetch": "tools.fetch",
    "web_search": "tools.web_search",
    "diagnostics": "tools.language.tools",
    "definition": "tools.language.tools",
    "references": "tools.language.tools",
    "rename": "tools.language.tools",
}
BUILT_IN = LISTED | DEFERRED


def built_in(name: str) -> Tool:
    tool: Tool = getattr(import_module(f"treadle.{BUILT_IN[name]}"), name)
    return tool


def as_tools(given: Iterable[Tool | Function]) -> dict[str, Tool]:
    """By name. A bare function is taken as if it had `@tool`."""
    tools: dict[str, Tool] = {}
    for each in given:
        from treadle.runtime.function import tool

        if not (hasattr(each, "traits") or callable(each)):
            raise ConfigError(f"`tools` takes functions, not {each!r}. A profile chooses among the built-in tools.")
        made = cast(Tool, each) if hasattr(each, "traits") else tool(each)
        if tools.setdefault(made.name, made) is not made:
            raise ConfigError(f"Two tools are named `{made.name}`. Rename one with tool(name=...).")
    return tools


class Toolbox:
    def __init__(self, scope: ThreadContext) -> None:
        self._scope = scope
        self.own = scope.agent.tools
        """The user's tools, which every profile has. One takes the place of a built-in tool of its name."""
        self._listed: tuple[object, tuple[ToolSpec, ...]] = (None, ())

    def listed(self) -> tuple[ToolSpec, ...]:
        """What a request offers. It depends on nothing that changes by itself, so the prompt cache stays warm."""
        scope = self._scope
        profile, patches = scope.profile, scope.model.patches
        if (key := (scope.settings, profile, patches, scope.read_only, self.own)) != self._listed[0]:
            names = [*(LISTED if profile.listed is None else profile.listed)]
            if profile.listed is None:
                names += (name for name in profile.tools if name in DEFERRED)
            names += (name for name, tool in self.own.items() if not tool.traits.deferred)
            if {"edit", "apply_patch"} <= {name for name in names if self._in_profile(name)}:
                names.remove("edit" if patches else "apply_patch")
            self._listed = key, tuple(filter(None, map(self._spec, dict.fromkeys(names))))
            if scope.profile_name in scope.settings.profiles:
                self._warn_of_unknown(dict.fromkeys([*profile.tools, *(profile.listed or ())]))
        return self._listed[1]

    def all(self) -> list[Tool]:
        """Every tool that can be called, deferred ones too."""
        named = filter(None, map(self.find, BUILT_IN | self.own))
        of_features = (tool for feature in self._scope.features for tool in feature.tools())
        return [*named, *filter(self._permitted, of_features)]

    def find(self, name: str) -> Tool | None:
        tool = self.own.get(name)
        if not tool and name in BUILT_IN:
            tool = built_in(name)
        tool = tool or next(filter(None, (feature.tool(name) for feature in self._scope.features)), None)
        return tool if tool and self._permitted(tool) else None

    def resolve(self, name: str, arguments: Arguments) -> tuple[Tool, Arguments]:
        """The tool that a call means, looking through `call_tool`."""
        if not (tool := self.find(name)):
            names = ", ".join(spec.name for spec in self.listed())
            search = " Or search with find_tools." if "find_tools" in names else ""
            raise ToolError(f"There is no tool `{name}` here. Use one of: {names}.{search}")
        if name != "call_tool":
            return tool, arguments
        inner = tool.validate(arguments)
        return self.resolve(inner["name"], inner["arguments"] or {})

    def _warn_of_unknown(self, patterns: Iterable[str]) -> None:
        scope = self._scope
        known = [*BUILT_IN, *self.own]
        for pattern in patterns:
            if pattern.startswith("mcp__") or "*" in pattern or any(fnmatchcase(name, pattern) for name in known):
                continue  # a server's tools are not known yet
            if not any(feature.tool(pattern) for feature in scope.features):
                problem = f"The profile `{scope.profile_name}` names `{pattern}`, which is not a tool."
                scope.warn(f"{problem} Choose from: {', '.join(known)}.")

    def _spec(self, name: str) -> ToolSpec | None:
        scope = self._scope
        traits_matter = scope.read_only or scope.root.settings.restricted
        if name in LISTED and name not in self.own and not traits_matter:
            return stored_specs()[name] if self._in_profile(name) else None
        return tool.spec if (tool := self.find(name)) else None

    def _permitted(self, tool: Tool) -> bool:
        scope, traits = self._scope, tool.traits
        # What a built-in tool executes, the sandbox keeps from writing.
        confined = tool.name not in self.own and tool.name in BUILT_IN and traits.kind != "edit"
        if scope.read_only and not (traits.read_only or confined):
            return False
        return (traits.safe or not scope.root.settings.restricted) and self._in_profile(tool.name)

    def _in_profile(self, name: str) -> bool:
        """A sub-agent has no tool that its parent lacks."""
        scope = self._scope
        has = name in self.own or any(fnmatchcase(name, pattern) for pattern in scope.profile.tools)
        return has and (not scope.parent or scope.parent.toolbox._in_profile(name))
