"""One open thread as its stages, features and tools see it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from treadle.base.config.folders import Folders, workspace_of
from treadle.base.config.foreign.setup import Setup
from treadle.base.config.layers import FIXED_AT_OPENING, Layer, layered, merged, thread_layer
from treadle.base.config.managed import ManagedSettings
from treadle.base.config.settings import SMALL_WINDOW, Profile, SandboxMode, Settings, profile_named
from treadle.base.secret_files import PublicValues
from treadle.base.secrets import KnownSecrets, secrets_in
from treadle.base.tokens import TokenCounter
from treadle.journal.file import Header
from treadle.journal.threads import Threads
from treadle.kernel import events
from treadle.kernel.cancel import CancelToken, WorkClock
from treadle.kernel.engine import Engine
from treadle.kernel.errors import ConfigError
from treadle.kernel.hooks import TurnHooks
from treadle.kernel.messages import map_strings
from treadle.kernel.provider import Model, Provider
from treadle.kernel.state import Journal, Slot, State
from treadle.models.registry import Cooldown, Models
from treadle.runtime.terms import CHOICES, CHOSEN, GIVEN, RESTRICTIONS, model_name, restrictions_after

if TYPE_CHECKING:
    from treadle.runtime.tool import Tool

T = TypeVar("T")
Part = TypeVar("Part", bound=TurnHooks)


class Closable(Protocol):
    def close(self) -> None: ...


Service = TypeVar("Service", bound=Closable)


class AgentContext(Protocol):
    """What all of an agent's threads share. `Agent` is the one implementation."""

    cwd: Path
    folders: Folders
    personal: bool
    hosted: bool
    face: str
    custom_providers: dict[str, Provider]
    threads: Threads
    settings: Settings
    managed: ManagedSettings
    can_approve: bool
    can_answer: bool

    def service(self, kind: Callable[..., Service], *arguments: Any) -> Service: ...

    def awaited(self, value: Any, cancel: CancelToken) -> Any: ...


class Project(NamedTuple):
    """The workspace whose own settings a thread follows. A thread in a copy of it still does."""

    workspace: Path
    settings: Settings
    """What holds only because it is trusted."""
    setup: Setup


class Own(NamedTuple):
    """What a program gives one thread, and with it its sub-agents. None of it is saved."""

    models: Models
    """The agent's, with the thread's own keys."""
    cooldown: Cooldown
    tools: dict[str, Tool]
    context: object = None


class ThreadContext:
    """One thread's engine, settings and place, and its ways to reach the user."""

    def __init__(
        self,
        agent: AgentContext,
        project: Project,
        header: Header,
        journal: Journal,
        state: State,
        settings: Settings,
        parent: ThreadContext | None,
        own: Own,
        copy: Path | None = None,
    ) -> None:
        """`copy` is the folder in the thread's own copy of the workspace that stands for the header's."""
        self.agent, self.project, self.header, self.parent = agent, project, header, parent
        self.own, self.models = own, own.models
        self.root: ThreadContext = parent.root if parent else self
        self.records = journal.records
        self.journal_path = Path(journal.path) if journal.path else None
        """None for an ephemeral thread, which must leave nothing on the disk."""
        self._warned: set[str] = set()
        self._unheard: list[events.Event] | None = [events.ThreadStarted(header.id)]
        self.settings = agent.managed.enforced(settings, self.warn_once)
        """A frozen snapshot. It is replaced only between steps."""
        self.folders = agent.folders
        skills = (place for place in project.setup.places if place.kind == "skills" and not place.project)
        self.skill_folders = tuple(str(place.plugin or place.path) for place in skills)
        self.cwd = copy or Path(header.cwd)
        self.workspace = workspace_of(self.cwd)
        self.checkout = workspace_of(Path(header.cwd)) if copy else self.workspace
        """The workspace under which the user's answers and notes are filed, which a lasting copy does not change."""
        above = (parent.workspace, *parent.originals) if parent else (project.workspace,)
        self.originals: tuple[Path, ...] = tuple(folder for folder in above if folder != self.workspace)
        """The workspaces of which this one is an isolated copy. What protects them holds here too."""
        public = parent.secrets.public if parent else PublicValues(self.workspace)
        folders = (self.cwd, self.workspace, self.root.workspace)
        self.secrets: KnownSecrets = KnownSecrets(self._configured_secrets, folders, public)
        self.redact = self.secrets.redact
        self.tokens = TokenCounter()
        """How full the window is. Only the thread's own worker reads it, between steps."""
        self.engine: Engine = Engine(
            header.id, journal, state, self.redact, parent.engine.clock if parent else WorkClock()
        )
        self._fallback: str | None = None

    def feature(self, kind: type[Part]) -> Part:
        """This thread's instance of a stage or feature. They are all chosen when it opens."""
        for part in self.engine.config.hooks:
            if isinstance(part, kind):
                return part
        raise ConfigError(
            f"This thread has no {kind.__name__}. Give it to the agent: Agent(features=[{kind.__name__}])"
        )

    # State and settings

    @property
    def state(self) -> State:
        return self.engine.state

    def get(self, slot: Slot[T]) -> T:
        return slot.get(self.engine.state)

    def set(self, slot: Slot[T], value: T) -> None:
        self.engine.set_state(slot, value)

    @property
    def model(self) -> Model:
        chosen = bool(self.settings.profile and self.get(CHOICES).get("model"))
        return self.models.resolve(self._fallback or model_name(self.settings, chosen=chosen))

    @cached_property
    def profile_name(self) -> str:
        return self.settings.profile or ("minimal" if self.model.window <= SMALL_WINDOW else "default")

    @property
    def profile(self) -> Profile:
        return profile_named(self.profile_name, self.settings)

    @cached_property
    def read_only(self) -> bool:
        """Whether the profile, or that of a thread above this one, forbids any change."""
        profile = profile_named(self.settings.profile or "default", self.settings)
        return profile.read_only or bool(self.parent and self.parent.read_only)

    @property
    def sandbox_mode(self) -> SandboxMode:
        return "read-only" if self.read_only else self.root.settings.sandbox

    @cached_property
    def output_limit(self) -> int:
        """The most characters that one result may add to the history: about a tenth of the window, within bounds."""
        return max(2_000, min(40_000, self.model.window * 4 // 10))

    def refresh(self) -> None:
        """Work out anew what follows from the settings and the model. In between, it is frozen."""
        for name in ("profile_name", "read_only", "output_limit"):
            vars(self).pop(name, None)

    def settings_after(self, layer: Layer) -> Settings:
        return self.agent.managed.enforced(layered(self.settings, layer))

    def configure(self, changes: Layer) -> None:
        """Change settings: at once if the thread is idle, and otherwise for its next step."""
        after = self.settings_after(layer := thread_layer(changes))
        if fixed := [key for key in FIXED_AT_OPENING if getattr(after, key) != getattr(self.settings, key)]:
            advice = "Give it to `agent.thread` or `agent.resume`."
            if self.agent.hosted:
                advice = f"Leave it as it was, or first run: treadle stop {self.header.id}"
            raise ConfigError(f"`{fixed[0]}` is fixed when a thread opens. {advice}")
        if name := layer.get("model"):
            self.models.resolve(name)
        if name := layer.get("profile"):
            profile_named(name, after)

        def change() -> None:
            settings = self.agent.managed.enforced(layered(self.settings, layer), self.warn)
            self.set(CHOICES, self.get(CHOICES) | {key: layer[key] for key in CHOSEN if key in layer})
            self.set(RESTRICTIONS, restrictions_after(self.get(RESTRICTIONS), layer, settings))
            if self.agent.hosted:
                self.set(GIVEN, merged(self.get(GIVEN), layer))
            self.settings = settings
            if "model" in layer:
                self._fallback = None
            self.refresh()
            self.emit(events.SettingsChanged(tuple(layer)))

        self.engine.change(change)

    def fall_back(self, model: str | None) -> None:
        """Use another model during an outage, or with None the thread's own again. It is not kept with the thread."""
        if model != self._fallback:
            self._fallback = model
            self.refresh()
            self.emit(events.SettingsChanged(("model",)))

    # Reaching the user. All of it is redacted on the way.

    def emit(self, event: events.Event) -> None:
        if (unheard := self._unheard) is not None:
            unheard.append(event)
        elif isinstance(event, events.Warned):
            self.engine.warn(event.message)
        else:
            self.engine.emit(map_strings(event, self.redact))

    def warn(self, message: str) -> None:
        self.emit(events.Warned(message))

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self.warn(message)

    def announce(self) -> None:
        """Emit what happened before anyone could subscribe."""
        unheard, self._unheard = self._unheard, None
        for event in unheard or ():
            self.emit(event)

    def approve(
        self, request: events.ApprovalRequested, cancel: CancelToken, *, resumable: bool = False
    ) -> events.Answer | None:
        """The user's answer, got through the top thread. None if nobody can give one."""
        if not self.agent.can_approve:
            return None
        answer = self.root.engine.prompts.ask(map_strings(request, self.redact), cancel, resumable=resumable)
        if isinstance(answer, events.Answer) and (answer.allowed or answer.choice in ("deny", "never")):
            return answer
        self.warn(f"The call is denied, because {answer!r} is no answer. Choose from: {', '.join(request.choices)}.")
        return events.Answer("deny")

    def question(self, question: events.QuestionAsked, cancel: CancelToken, *, resumable: bool = False) -> str | None:
        """The user's answer, got through the top thread. None if nobody can give one, or they decline."""
        if not self.agent.can_answer:
            return None
        said: str | None = self.root.engine.prompts.ask(map_strings(question, self.redact), cancel, resumable=resumable)
        return said

    def _configured_secrets(self) -> Iterator[tuple[str, str]]:
        yield from secrets_in(self.settings)
        yield from self.models.keys.given.items()
        with suppress(ConfigError):  # whoever needs a key reports that their file is damaged
            yield from self.models.keys.stored().items()
