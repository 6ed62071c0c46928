"""The one place where the parts are put together."""

from __future__ import annotations

import atexit
import os
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeVar

from msgspec.structs import replace

from treadle.api.thread import Thread
from treadle.base.config.folders import Folders, real_path, workspace_of
from treadle.base.config.layers import Layer, checked, environment_layer, file_layer, layered, thread_layer
from treadle.base.config.profiles import profile_named
from treadle.base.config.settings import HookEvent, Settings
from treadle.context.compaction import Compaction
from treadle.context.environment import EnvironmentPrompt
from treadle.context.instructions import Instructions
from treadle.context.memory import Memory
from treadle.context.skills import Skills
from treadle.context.titles import Titles
from treadle.journal.file import FileJournal, Header, MemoryJournal, read_header, read_state
from treadle.journal.threads import Threads
from treadle.kernel.approvals import Answer
from treadle.kernel.errors import ConfigError, TreadleError
from treadle.kernel.events import ApprovalRequested, QuestionAsked
from treadle.kernel.messages import new_id
from treadle.kernel.provider import Provider
from treadle.kernel.state import Journal, State
from treadle.kernel.tool import Tool
from treadle.limits.loops import LoopGuard
from treadle.limits.output import StructuredOutput
from treadle.limits.small_models import SmallModelSupport
from treadle.models.cooldown import Cooldown
from treadle.models.local import EngineProcess
from treadle.models.registry import Models
from treadle.runtime.budget import Budget
from treadle.runtime.confinement import Sandbox
from treadle.runtime.permissions import Permissions
from treadle.runtime.recovery import Recovery
from treadle.runtime.redaction import Redaction
from treadle.runtime.thread import Feature, ThreadContext
from treadle.runtime.toolbox import Function, as_tools
from treadle.runtime.truncation import Truncation
from treadle.runtime.undo.checkpoints import Checkpoints, forget_checkpoints
from treadle.tools.files.feature import Files

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

StrPath = str | os.PathLike[str]
IMPERSONAL = ("providers", "model")
"""All that a program takes from the user's `config.toml`, unless it asks for their personal settings."""


class Service(Protocol):
    """Something that all of an agent's threads share, such as its MCP servers."""

    def close(self) -> None: ...


S = TypeVar("S", bound=Service)


class Agent:
    """Starts and resumes threads in one folder. Any setting of `config.toml` can be given as a keyword."""

    def __init__(
        self,
        cwd: StrPath = ".",
        *,
        tools: Sequence[Tool | Function] = (),
        on_approval: Callable[[ApprovalRequested], Answer | bool | Awaitable[Answer | bool]] | None = None,
        on_question: Callable[[QuestionAsked], str | Awaitable[str | None] | None] | None = None,
        interactive: bool = False,
        personal: bool = False,
        custom_providers: Mapping[str, Provider] | None = None,
        callbacks: Mapping[HookEvent, Sequence[Callable[..., Any]]] | None = None,
        features: Sequence[type[Feature]] = (),
        home: StrPath | None = None,
        threads_home: StrPath | None = None,
        cooldown: Cooldown | None = None,
        face: str = "library",
        **settings: Any,
    ) -> None:
        self.cwd = _existing_folder(cwd)
        self.workspace = workspace_of(self.cwd)
        self.folders = Folders.find(home)
        self.tools = as_tools(tools)
        self.on_approval, self.on_question = on_approval, on_question
        self.interactive = interactive
        """Whether a subscriber answers prompts through the reply in their event."""
        self.personal = personal
        """Whether the user's own settings, grants, instructions, memory and MCP servers apply."""
        self.custom_providers = dict(custom_providers or {})
        self.callbacks = dict(callbacks or {})
        self.face = face
        self.loop: AbstractEventLoop | None = None
        """Where async tools and callbacks run. By default, on a loop of the agent's own."""
        self._features = tuple(features)
        self._given = checked({key: value for key, value in settings.items() if value is not None}, "Options")
        self.project_layer = self._project_layer()
        """What the project's own `config.toml` set, if it was trusted."""
        self.settings = layered(Settings(), self._user_layer(), self.project_layer, environment_layer(), self._given)
        self.threads = Threads(Folders.find(threads_home or home), self.cwd, forget_checkpoints)
        """The saved threads. With `threads_home`, they are kept there, apart from the user's own."""
        self.cooldown = cooldown or Cooldown()
        """The back-off from rate limits that its threads share. Other agents can be given the same one."""
        self._open: list[Thread] = []
        self._services: dict[object, Any] = {}
        self._lock = threading.RLock()
        self._closed = False
        self.models = Models(self.settings, self.folders, self.cwd, self.custom_providers, self._spawn_engine)
        self._process = os.getpid()
        atexit.register(self._close_at_exit)

    def thread(
        self,
        *,
        ephemeral: bool = False,
        cwd: StrPath | None = None,
        parent: ThreadContext | None = None,
        **settings: Any,
    ) -> Thread:
        """Start a thread. An ephemeral one leaves no journal, and one with a `parent` is its sub-agent."""
        folder = _existing_folder(cwd) if cwd else parent.cwd if parent else self.cwd
        header = Header(new_id(), str(folder), "agent" if parent else self.face, parent.header.id if parent else None)
        chosen = layered(parent.settings if parent else self.settings, thread_layer(settings))
        if chosen.profile:
            profile_named(chosen.profile, chosen)
        if ephemeral or (parent and not parent.journal_path):
            return self._assemble(header, MemoryJournal(), None, State(), chosen, parent)
        path = self.threads.new_path(header.id, sub_agent=bool(parent))
        return self._assemble(header, FileJournal(path, header), path, State(), chosen, parent)

    def resume(
        self,
        thread_id: str | None = None,
        *,
        cwd: StrPath | None = None,
        parent: ThreadContext | None = None,
        **settings: Any,
    ) -> Thread:
        """Open a saved thread: by default, this folder's latest. With `cwd`, it goes on there."""
        path = self.threads.path(thread_id)
        damage: list[str] = []
        if not (header := read_header(path)):
            header = Header(path.stem, str(self.cwd), self.face)
            damage.append(f"The first line of {path} is damaged. The thread goes on in {self.cwd}.")
        if cwd:
            header = replace(header, cwd=str(_existing_folder(cwd)))
        elif not os.path.isdir(header.cwd):
            damage.append(f"{header.cwd} is gone. The thread goes on in {self.cwd}.")
            header = replace(header, cwd=str(self.cwd))
        journal = FileJournal(path, report=damage.append)
        try:
            state = read_state(path, damage.append)
            chosen = self._resumed_settings(state, parent, thread_layer(settings))
            thread = self._assemble(header, journal, path, state, chosen, parent)
        except BaseException:
            journal.close()
            raise
        for warning in dict.fromkeys(damage):
            thread.scope.warn(warning)
        return thread

    def redact(self, text: str) -> str:
        with self.thread(ephemeral=True) as blank:
            return blank.redact(text)

    def service(self, kind: Callable[..., S], *arguments: object) -> S:
        """This agent's one instance of `kind`, made from `arguments` or else from the agent, and closed with it."""
        with self._lock:
            if self._closed:  # as a warm-up that outlasts its thread may find
                raise TreadleError("This agent is closed.")
            if kind not in self._services:
                self._services[kind] = kind(*arguments) if arguments else kind(self)
            service: S = self._services[kind]
            return service

    def close(self) -> None:
        """Close every thread, and stop every process."""
        atexit.unregister(self._close_at_exit)
        with self._lock:
            threads, self._open = self._open, []
        for thread in threads:
            thread.cancel()
        for thread in reversed(threads):
            thread.close()
        with self._lock:
            self._closed = True
            services, self._services = self._services, {}
        for service in reversed(services.values()):
            service.close()
        self.models.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _spawn_engine(self, command: list[str], *, stdin: bool) -> EngineProcess:
        from treadle.sandbox.unconfined import Unconfined

        return self.service(Unconfined, self.cwd).spawn(command, stdin=stdin)

    def _close_at_exit(self) -> None:
        if os.getpid() == self._process:  # a forked child has none of its workers
            self.close()

    def _user_layer(self) -> Layer:
        user = file_layer(self.folders.config / "config.toml")
        return user if self.personal else {key: user[key] for key in IMPERSONAL if key in user}

    def _project_layer(self) -> Layer:
        if (project := self.workspace / ".treadle/config.toml").exists():
            from treadle.policy.trust import is_trusted

            if is_trusted(self.folders, self.workspace):
                return file_layer(project)
        return {}

    def _resumed_settings(self, state: State, parent: ThreadContext | None, given: Layer) -> Settings:
        """What was chosen inside the thread beats the settings files, and flags and keywords beat that."""
        base, flags = (parent.settings, {}) if parent else (self.settings, self._given)
        chosen = layered(base, state.facts.get("settings", {}), flags, given)
        return layered(chosen, {"model": state.epoch.model}) if state.epoch and not chosen.model else chosen

    def _assemble(
        self,
        header: Header,
        journal: Journal,
        path: Path | None,
        state: State,
        settings: Settings,
        parent: ThreadContext | None,
    ) -> Thread:
        if self._closed:
            raise TreadleError("This agent is closed.")
        scope = ThreadContext(self, header, journal, path, state, settings, parent)
        thread = Thread(scope)
        with self._lock:
            self._open = [*(other for other in self._open if other.status != "closed"), thread]
        try:
            scope.fit_features()
            scope.engine.recover()
        except BaseException:
            thread.close()
            raise
        return thread

    def feature_kinds(self, settings: Settings) -> Iterator[type[Feature]]:
        """In the order in which their hooks run. A call passes through them from the top, and its result returns."""
        if settings.telemetry != "off":
            from treadle.integrations.telemetry import Telemetry

            yield Telemetry
        yield from (EnvironmentPrompt, Truncation, Redaction, Instructions, Skills, Memory)
        yield from self._features
        if settings.hooks or self.callbacks:
            from treadle.integrations.hooks import Hooks

            yield Hooks
        if settings.language_servers:
            from treadle.tools.language.feature import LanguageServers

            yield LanguageServers
        yield from (Files, Permissions, Checkpoints, Sandbox)
        if settings.mcp_servers or (self.workspace / ".mcp.json").is_file():
            from treadle.integrations.mcp.feature import Mcp

            yield Mcp
        yield from (Compaction, Recovery, LoopGuard, SmallModelSupport)
        if settings.until:
            from treadle.limits.until import Until

            yield Until
        yield from (StructuredOutput, Budget, Titles)


def _existing_folder(path: StrPath) -> Path:
    if not (folder := real_path(path)).is_dir():
        raise ConfigError(f"{folder} is not a folder.")
    if (shown := str(folder).encode(errors="surrogateescape").decode(errors="backslashreplace")) != str(folder):
        raise ConfigError(f"The path {shown} is not UTF-8, so a thread cannot record it. Rename the folder.")
    return folder
