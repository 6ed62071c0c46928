"""The tools that a thread has now: the program's own, and those of its features."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from treadle.base.config.settings import selects
from treadle.base.logs import mute_library_logs
from treadle.kernel.errors import ToolError
from treadle.kernel.hooks import TurnHooks
from treadle.kernel.messages import Arguments, map_strings
from treadle.kernel.provider import ToolSpec
from treadle.runtime.feature import Feature
from treadle.runtime.thread import ThreadContext
from treadle.runtime.tool import Tool


class Toolbox(TurnHooks):
    """A thread's tools, less those that its profile, or a mode, takes away.

    The program's tools, and those of its `own_features`, are in every profile, and replace built-in ones of their name.
    """

    def __init__(
        self, thread: ThreadContext, own: dict[str, Tool], own_features: Sequence[type], parent: Toolbox | None
    ) -> None:
        self._thread, self._own_features, self._parent = thread, tuple(own_features), parent
        self.given: dict[str, Tool] = parent.given if parent else own
        self._named: dict[str, Tool] | None = None
        self._own: dict[str, Tool] = {}
        self._listed: tuple[object, tuple[ToolSpec, ...]] = (None, ())
        self._offered: dict[str, Tool] = {}
        """What the latest request could offer. Its features may have left some of these unlisted."""

    def warm_up(self) -> None:
        mute_library_logs(own_process=self._thread.agent.face != "library")

    def replace(self, given: dict[str, Tool]) -> None:
        self.given, self._named = given, None

    def listed(self) -> tuple[ToolSpec, ...]:
        """What a request offers. It depends on nothing that changes by itself, so the prompt cache stays warm."""
        thread, named = self._thread, self._collect()
        profile = thread.profile
        key = thread.settings, thread.root.settings, profile, thread.model, thread.read_only, named
        if key != self._listed[0]:
            usual = [name for name, tool in named.items() if not tool.traits.deferred]
            names = [*usual, *profile.tools] if profile.listed is None else profile.listed
            names = [*names, *(name for name in usual if name in self._own)]
            offered = [named[name] for name in dict.fromkeys(names) if name in named and self._lists(named[name])]
            unlisted = [tool for feature in self._features for tool in feature.unlisted(offered)]
            specs = tuple(tool.spec for tool in offered if tool not in unlisted)
            self._offered = {tool.name: tool for tool in offered if self.permits(tool)}
            self._listed = key, map_strings(specs, thread.redact)
            if thread.profile_name in thread.settings.profiles.keys() - thread.project.setup.layer.get("profiles", ()):
                self._warn_of_unknown([*profile.tools, *(profile.listed or ())])
        return self._listed[1]

    def searchable(self) -> list[Tool]:
        """The tools that can be called though a request does not offer them."""
        late = (tool for feature in self._features for tool in feature.late_tools())
        others = (tool for tool in (*self._by_name.values(), *late) if tool.name not in self._offered)
        return [*filter(self.permits, others)]

    @property
    def can_search(self) -> bool:
        """Whether the model has a way to call those."""
        return any(tool.traits.forward and self.permits(tool) for tool in self._by_name.values())

    def find(self, name: str) -> Tool | None:
        """The tool of that name. It is called while a reply streams, so it does not block."""
        if tool := self._offered.get(name):
            return tool
        late = (tool for feature in self._features for tool in feature.late_tools(name) if tool.name == name)
        tool = self._by_name.get(name) or next(late, None)
        return tool if tool and self.permits(tool) else None

    def resolve(self, name: str, arguments: Arguments) -> tuple[Tool, Arguments]:
        """The tool and arguments that a call really means, or a `ToolError`."""
        if not (tool := self.find(name)):
            if (tool := self._by_name.get(name)) and self._thread.read_only and self._allows(tool):
                raise ToolError(f"`{name}` cannot be used now: the thread is read-only, as in plan mode.")
            names = ", ".join(spec.name for spec in self.listed())
            search = " Or search with find_tools." if self.can_search else ""
            raise ToolError(f"There is no tool `{name}` here. Use one of: {names}.{search}")
        if adapt := tool.traits.adapt:
            arguments = adapt(arguments)
        if (forward := tool.traits.forward or tool.traits.redirect) and (meant := forward(tool.validate(arguments))):
            return self.resolve(*meant)
        return tool, arguments

    def permits(self, tool: Tool) -> bool:
        traits = tool.traits
        confined = traits.reach != "anywhere" and traits.kind != "edit"  # the sandbox keeps it from writing
        return (traits.read_only or confined or not self._thread.read_only) and self._allows(tool)

    def _allows(self, tool: Tool) -> bool:
        return (tool.traits.safe or not self._thread.root.settings.restricted) and self._in_profile(tool.name)

    def _lists(self, tool: Tool) -> bool:
        """A tool that only the mode forbids stays listed if another list would cost the cache."""
        thread = self._thread
        keeps = thread.model.cache_seconds or thread.state.usage.cached_tokens
        return self._allows(tool) if keeps and not thread.parent else self.permits(tool)

    @property
    def _features(self) -> list[Feature]:
        return [part for part in self._thread.engine.config.hooks if isinstance(part, Feature)]

    @property
    def _by_name(self) -> dict[str, Tool]:
        return self._named or self._collect()

    def _collect(self) -> dict[str, Tool]:
        built_in: dict[str, Tool] = {}
        own: dict[str, Tool] = {}
        for feature in self._features:
            (own if isinstance(feature, self._own_features) else built_in).update((t.name, t) for t in feature.tools())
        self._own = own | self.given
        self._named = built_in | self._own
        return self._named

    def _in_profile(self, name: str) -> bool:
        """A sub-agent has no tool that its parent lacks."""
        own = name in self._by_name and name in self._own
        has = own or selects(self._thread.profile.tools, name)
        return has and (not self._parent or self._parent._in_profile(name))

    def _warn_of_unknown(self, patterns: Iterable[str]) -> None:
        for pattern in patterns:
            if pattern.startswith(("mcp__", "!")) or "*" in pattern:
                continue  # a server's tools are not known yet
            if not any(fnmatchcase(name, pattern) for name in self._by_name):
                problem = f"The profile `{self._thread.profile_name}` names `{pattern}`, which is not a tool."
                self._thread.warn_once(f"{problem} Choose from: {', '.join(self._by_name)}.")
