"""`Agent`: what a program's threads share, and the ways to open one."""

from __future__ import annotations

import atexit
import os
import threading
from collections.abc import Awaitable, Callable, Collection, Coroutine, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack

from msgspec.structs import replace

from treadle.api.preflight import TurnInput, check_input, check_settings
from treadle.api.serving.listener import Listener
from treadle.api.thread import Thread
from treadle.api.wiring import wire
from treadle.base.config.folders import Folders, real_path, workspace_of
from treadle.base.config.foreign import read_settings
from treadle.base.config.foreign.setup import Setup
from treadle.base.config.layers import Layer, checked, environment_layer, file_layer, layered, merged, thread_layer
from treadle.base.config.managed import ManagedSettings
from treadle.base.config.settings import Settings, profile_named
from treadle.base.descriptors import allow_open_files
from treadle.context.agent_files import read_agents
from treadle.integrations.hooks.feature import Callbacks
from treadle.journal import moves
from treadle.journal.copies import copy_of
from treadle.journal.file import FileJournal, Header, MemoryJournal, read_header, read_state
from treadle.journal.status import AWAITED, require_no_prompt
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import ConfigError, TreadleError
from treadle.kernel.events import Answer, ApprovalRequested, QuestionAsked
from treadle.kernel.messages import new_id
from treadle.kernel.provider import Provider
from treadle.kernel.state import Journal, State
from treadle.models.local import EngineProcess
from treadle.models.registry import Cooldown, Models
from treadle.policy.trust import is_trusted
from treadle.runtime import terms
from treadle.runtime.feature import Feature
from treadle.runtime.function import Function, as_tools
from treadle.runtime.thread import Own, Project, Service, ThreadContext
from treadle.runtime.tool import Tool
from treadle.runtime.undo.checkpoints import saved_threads

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from treadle.api.options import AgentOptions, OwnOptions

StrPath = str | os.PathLike[str]

IMPERSONAL = ("providers", "model")
"""All that a program takes from the user's `config.toml`, unless it asks for their personal settings."""
MAX_IDLE = 8
"""The idle threads that keep their processes and descriptors. Those that were used longer ago go dormant."""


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
        callbacks: Callbacks | None = None,
        features: Sequence[type[Feature]] = (),
        home: StrPath | None = None,
        threads_home: StrPath | None = None,
        cooldown: Cooldown | None = None,
        face: str = "library",
        hosted: bool = False,
        **settings: Unpack[AgentOptions],
    ) -> None:
        self.cwd = _existing_folder(cwd)
        self.workspace = workspace_of(self.cwd)
        self.folders = Folders.find(home)
        self.tools = as_tools(tools)
        self.on_approval, self.on_question = on_approval, on_question
        self.can_approve, self.can_answer = bool(interactive or on_approval), bool(interactive or on_question)
        self.personal = personal
        """Whether the user's own settings, grants, instructions, memory and MCP servers apply."""
        self.custom_providers = dict(custom_providers or {})
        self.face = face
        self.hosted = hosted
        """Whether this process is a host, whose threads go on in the next one under the very same terms."""
        self.loop: AbstractEventLoop | None = None
        """Where async tools and callbacks run. By default, on a loop of the agent's own."""
        self._features, self._callbacks = tuple(features), dict(callbacks or {})
        keywords = checked({key: value for key, value in settings.items() if value is not None}, "Options")
        user = file_layer(self.folders.config / "config.toml")
        self._user = user if personal else {key: user[key] for key in IMPERSONAL if key in user}
        self._keywords, self._given = keywords, merged(environment_layer(), keywords)
        self.managed = ManagedSettings()
        self._project, self._wanted = self._read_project(self.workspace, self.cwd)
        self.settings = self.managed.enforced(self._wanted)
        self.threads = saved_threads(Folders.find(threads_home or home), self.cwd)
        """The saved threads. With `threads_home`, they are kept there, apart from the user's own."""
        self.cooldown = cooldown or Cooldown()
        """The back-off from rate limits that its threads share. Other agents can be given the same one."""
        self.models = Models(
            self.settings, self.folders, self.cwd, self.custom_providers, self._spawn_engine, self.managed
        )
        self._open: list[ThreadContext] = []
        self._services: dict[object, Any] = {}
        self._lock = threading.RLock()
        self._closed = False
        self._process = os.getpid()
        atexit.register(self._close_at_exit)
        allow_open_files()

    def thread(
        self,
        *,
        ephemeral: bool = False,
        cwd: StrPath | None = None,
        is_copy: bool = False,
        worktree: bool = False,
        for_turn: TurnInput | None = None,
        **options: Unpack[OwnOptions],
    ) -> Thread:
        """Start a thread. An ephemeral one leaves no journal. With `worktree`, it works in a copy until it is landed.

        With a `cwd` in another project, it follows that project's settings, unless that `is_copy` of the agent's own.
        """
        if ephemeral and worktree:
            raise ConfigError("An ephemeral thread leaves nothing on the disk, so it can have no copy to land.")
        folder, (own, given) = _existing_folder(cwd) if cwd else self.cwd, self._split(dict(options))
        if for_turn:
            base = self._inherited(self.cwd if is_copy else folder, None)[1]
            self._check(own, State(), layered(base, given), for_turn)
        context = self._start(folder, given, None, own, ephemeral=ephemeral, is_copy=is_copy, worktree=worktree)
        return self._served(context)

    def resume(
        self,
        thread_id: str | None = None,
        *,
        cwd: StrPath | None = None,
        lift: Collection[str] = (),
        worktree: bool = False,
        for_turn: TurnInput | None = None,
        **options: Unpack[OwnOptions],
    ) -> Thread:
        """Open a saved thread: by default, this folder's latest. It goes on in `cwd`, or in its copy if it has one.

        Its restrictions still hold, except for those that are given anew, or whose settings are named in `lift`.
        If the turn that `for_turn` describes would be refused, that is raised here, before anything is saved.
        """
        lifted = [lift] if isinstance(lift, str) else lift
        own, given = self._split(dict(options))
        return self._served(self._resume(thread_id, cwd, given, None, own, lifted, worktree, for_turn))

    def redact(self, text: str) -> str:
        """The text without the secrets that a thread here would know."""
        with self.thread(ephemeral=True) as blank:
            return blank.redact(text)

    def service(self, kind: Callable[..., Service], *arguments: Any) -> Service:
        """This agent's one instance of `kind`, made from `arguments` when first wanted, and closed with the agent."""
        with self._lock:
            self._require_open()  # a warm-up may outlast its thread
            if kind not in self._services:
                self._services[kind] = kind(*arguments)
            service: Service = self._services[kind]
            return service

    def awaited(self, value: Any, cancel: CancelToken) -> Any:
        """What a function of the program's gave, once it is there: the function may be async."""
        if not isinstance(value, Coroutine):
            return value
        from treadle.base.coroutines import Coroutines

        return self.service(Coroutines, self.loop).run(value, cancel)

    def close(self) -> None:
        """Close every thread, and stop every process."""
        atexit.unregister(self._close_at_exit)
        with self._lock:
            threads, self._open = self._open, []
        for thread in threads:
            thread.engine.cancel()
        for thread in reversed(threads):
            thread.engine.shutdown()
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

    def _split(self, options: dict[str, Any]) -> tuple[Own, Layer]:
        """A thread's keywords, as what is its own and its settings. A rate limit on its key holds no other back."""
        tools, keys, context = (options.pop(name, None) for name in ("tools", "keys", "context"))
        models, cooldown = (self.models.with_keys(keys), Cooldown()) if keys else (self.models, self.cooldown)
        return Own(models, cooldown, as_tools(tools or ()), context), thread_layer(options)

    def _served(self, context: ThreadContext) -> Thread:
        context.feature(Listener).listen(thread := Thread(self, context))
        self._release_idle()
        return thread

    def _start(
        self,
        cwd: Path,
        given: Layer,
        parent: ThreadContext | None,
        own: Own,
        *,
        ephemeral: bool,
        is_copy: bool = False,
        worktree: bool = False,
    ) -> ThreadContext:
        header = Header(new_id(), str(cwd), "agent" if parent else self.face, parent.header.id if parent else None)
        project, base = self._inherited(self.cwd if is_copy else cwd, parent)
        settings = layered(base, given)
        if settings.profile:
            profile_named(settings.profile, settings)
        journal: Journal = MemoryJournal()
        copy = None
        if not ephemeral:
            elsewhere = None if project.workspace == self.workspace else parent.root.cwd if parent else cwd
            path = self.threads.new_path(header.id, sub_agent=bool(parent), cwd=elsewhere)
            copy = self._copy(path, header, settings, make=True) if worktree else None
            journal = FileJournal(path, header)
        kept, given = (parent.get(terms.RESTRICTIONS), given) if parent else ({}, merged(self._given, given))
        kept = terms.restrictions_after(kept, given, settings)
        thread = ThreadContext(self, project, header, journal, State(), settings, parent, own, copy)
        return self._assemble(thread, journal, kept, given)

    def _resume(
        self,
        id: str | None,
        cwd: StrPath | None,
        given: Layer,
        parent: ThreadContext | None,
        own: Own,
        lift: Collection[str],
        worktree: bool = False,
        for_turn: TurnInput | None = None,
    ) -> ThreadContext:
        path, warnings = self.threads.path(id), list[str]()
        header = self._header_of(path, cwd, warnings.append)
        project, base = self._inherited(Path(header.cwd), parent)
        journal = FileJournal(path, report=warnings.append)
        try:
            state = read_state(path, warnings.append)
            # What was chosen inside the thread beats the files, and flags and keywords beat that.
            choices = terms.without(terms.CHOICES.get(state), lift)
            earlier = terms.without(terms.GIVEN.get(state), lift) if self.hosted and not parent else {}
            settings = layered(base, earlier, choices, {} if parent else self._keywords, given)
            if state.epoch and not settings.model:
                settings = layered(settings, {"model": state.epoch.model})
            given = given if parent else merged(self._given, given)
            kept = terms.without(terms.RESTRICTIONS.get(parent.state if parent else state), lift)
            if binding := terms.binding(kept, given, settings):
                settings = layered(settings, binding)
                warnings.append(terms.notice(binding))
            if worktree and state.suspended and not copy_of(path):
                raise ConfigError(f"Thread {path.stem} waits for an answer, so it cannot move to a copy now.")
            if for_turn and not (self.can_approve or self.can_answer):
                require_no_prompt(path.stem, state)
            # A host goes on by itself with what the last one left, and refuses a model as an open thread does.
            if for_turn or (self.hosted and not parent and (state.suspended or state.queued or "model" in given)):
                self._check(own, state, settings, for_turn)
            copy = None if cwd and not worktree else self._copy(path, header, settings, make=worktree)
            thread = ThreadContext(self, project, header, journal, state, settings, parent, own, copy)
            thread.set(terms.CHOICES, {key: getattr(settings, key) for key in choices})
        except BaseException:
            journal.close()
            raise
        for warning in warnings:
            thread.warn_once(warning)
        return self._assemble(thread, journal, terms.restrictions_after(kept, given, settings), merged(earlier, given))

    def _check(self, own: Own, state: State, settings: Settings, turn: TurnInput | None) -> None:
        check_settings(own.models, state, self.managed.enforced(settings))
        if turn:
            check_input(state, turn, unfinished=bool(AWAITED.get(state)))  # a lost job interrupts its thread

    def _copy(self, journal: Path, header: Header, settings: Settings, *, make: bool) -> Path | None:
        """The working folder in the thread's copy, if it has one or is to get one."""
        if not (saved := copy_of(journal)) and make:
            from treadle.workspace.lasting import LastingWorktree

            saved = LastingWorktree.make(journal, Path(header.cwd), self.folders, sandboxed=settings.sandbox != "off")
        return (Path(saved.cwd) if os.path.isdir(saved.cwd) else saved.existing_root(journal)) if saved else None

    def _header_of(self, path: Path, cwd: StrPath | None, warn: Callable[[str], object]) -> Header:
        """A saved thread's header, with the folder in which it is to go on."""
        if not (header := read_header(path)):
            header = Header(path.stem, str(self.cwd), self.face)
            warn(f"The first line of {path} is damaged. The thread goes on in {self.cwd}.")
        if not cwd:
            moves.require_same(self.folders, Path(header.cwd), self.cwd)
        if not (cwd or os.path.isdir(header.cwd)):
            if copy := copy_of(path):
                raise ConfigError(f"{header.cwd} is gone. The thread's work is in {copy.root}, until you discard it.")
            warn(f"{header.cwd} is gone. The thread goes on in {(cwd := self.cwd)}.")
        return replace(header, cwd=str(_existing_folder(cwd))) if cwd else header

    def _spawn(self, parent: ThreadContext, id: str | None, cwd: Path, given: Layer) -> ThreadContext:
        if id:
            return self._resume(id, cwd, thread_layer(given), parent, parent.own, ())
        return self._start(cwd, thread_layer(given), parent, parent.own, ephemeral=not parent.journal_path)

    def _assemble(self, thread: ThreadContext, journal: Journal, restrictions: Layer, given: Layer) -> ThreadContext:
        try:
            with self._lock:
                self._require_open()
                pipeline = wire(thread, self.tools | thread.own.tools, self._features, self._callbacks, self._spawn)
                if not thread.state.suspended:  # such a turn can still be carried on
                    thread.engine.recover()
                if self.hosted and not thread.parent:
                    thread.set(terms.GIVEN, given)
                thread.set(terms.RESTRICTIONS, restrictions)
                thread.engine.start(pipeline, self._release_idle)
                self._open = [*(other for other in self._open if other.engine.status != "closed"), thread]
        except BaseException:
            journal.close()
            raise
        return thread

    def _release_idle(self) -> None:
        awake = (thread.engine for thread in self._open if not (thread.parent or thread.engine.dormant))
        idle = (engine for engine in awake if not (engine.in_use or engine.lasting_workers()))
        for engine in sorted(idle, key=lambda engine: engine.last_used)[:-MAX_IDLE]:
            engine.release()

    def _inherited(self, cwd: Path, parent: ThreadContext | None) -> tuple[Project, Settings]:
        """The project and the settings that a thread starts from."""
        if parent:
            return parent.project, parent.settings
        moves.follow(self.folders, workspace := workspace_of(cwd))
        if workspace == self.workspace or (cwd.is_relative_to(self.workspace) and not (workspace / ".git").exists()):
            return self._project, self._wanted
        return self._read_project(workspace, cwd)

    def _read_project(self, workspace: Path, cwd: Path) -> tuple[Project, Settings]:
        trusted = is_trusted(self.folders, workspace)
        layer = file_layer(workspace / ".treadle/config.toml") if trusted else {}
        own = merged(self._user, layer, self._given)
        setup = Setup(workspace, cwd, trusted, self.personal, own, self.managed.layer)
        if (own | self.managed.layer).get("other_agents", True):
            read_settings(setup)
            read_agents(setup)
        wanted = layered(Settings(), self.managed.layer, setup.layer, own)
        return Project(workspace, layered(Settings(), *setup.granted.values(), layer), setup), wanted

    def _spawn_engine(self, command: list[str], *, stdin: bool) -> EngineProcess:
        from treadle.sandbox.process import Unconfined

        return self.service(Unconfined, self.cwd).spawn(command, stdin=stdin)

    def _require_open(self) -> None:
        if self._closed:
            raise TreadleError("This agent is closed.")

    def _close_at_exit(self) -> None:
        if os.getpid() == self._process:  # a forked child has none of its workers
            self.close()


def _existing_folder(path: StrPath) -> Path:
    if not (folder := real_path(path)).is_dir():
        raise ConfigError(f"{folder} is not a folder.")
    if (shown := str(folder).encode(errors="surrogateescape").decode(errors="backslashreplace")) != str(folder):
        raise ConfigError(f"The path {shown} is not UTF-8, so a thread cannot record it. Rename the folder.")
    return folder
