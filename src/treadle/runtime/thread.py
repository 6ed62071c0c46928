"""What the features of one thread share, and the base class through which a feature joins in."""

from __future__ import annotations

import threading
from collections.abc import Coroutine, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from treadle.base.config.folders import workspace_of
from treadle.base.config.layers import layered, thread_layer
from treadle.base.config.profiles import SMALL_WINDOW, profile_named
from treadle.base.config.settings import Profile, SandboxMode, Settings
from treadle.base.tokens import TokenCounter
from treadle.journal.file import Header
from treadle.kernel.approvals import Answer, WorkClock
from treadle.kernel.cancel import CancelToken
from treadle.kernel.engine import Engine
from treadle.kernel.events import ApprovalRequested, Event, QuestionAsked, SettingsChanged, ThreadStarted, Warned
from treadle.kernel.hooks import StepConfig, TurnHooks
from treadle.kernel.provider import Model
from treadle.kernel.state import Journal, State
from treadle.kernel.tool import Tool
from treadle.runtime.prompt import system_prompt
from treadle.runtime.toolbox import Toolbox

if TYPE_CHECKING:
    from treadle.api.agent import Agent

F = TypeVar("F", bound="Feature")
STICKY = ("model", "profile", "effort")
"""Changes to these settings are kept with the thread, and hold again after a resume."""


class Feature(TurnHooks):
    """One capability of one thread. Constructing it must be cheap, since that delays the first request."""

    def __init__(self, scope: ThreadContext) -> None:
        self.scope = scope

    def instructions(self) -> str:
        """Its part of the system prompt, read when an epoch begins. What changes later goes in a note."""
        return ""

    def redact(self, text: str) -> str:
        """The text without what must not be sent, shown or stored."""
        return text

    def tools(self) -> Iterable[Tool]:
        """Tools that are known only while running."""
        return ()

    def tool(self, name: str) -> Tool | None:
        """One of its tools by name. It is called while a reply streams, so it must not block."""
        return next((tool for tool in self.tools() if tool.name == name), None)


class ThreadContext:
    """One thread's engine, settings, place and features."""

    def __init__(
        self,
        agent: Agent,
        header: Header,
        journal: Journal,
        path: Path | None,
        state: State,
        settings: Settings,
        parent: ThreadContext | None,
    ) -> None:
        self.agent = agent
        self.header = header
        self.records = journal.records
        self.journal_path = path
        """None for an ephemeral thread, which must leave nothing on the disk."""
        self.settings = settings
        """A frozen snapshot. It is replaced only between steps."""
        self.stand_in: str | None = None
        """A model that takes the place of the thread's own during an outage. It is not kept with the thread."""
        self.parent = parent
        self.root: ThreadContext = parent.root if parent else self
        self.folders = agent.folders
        self.cwd = Path(header.cwd)
        self.workspace = workspace_of(self.cwd)
        above = (parent.workspace, *parent.originals) if parent else (agent.workspace,)
        self.originals: tuple[Path, ...] = tuple(folder for folder in above if folder != self.workspace)
        """The workspaces of which this one is an isolated copy. What protects them holds here too."""
        self.toolbox = Toolbox(self)
        self.gauge = TokenCounter()
        """How full the window is. Only the thread's own worker reads it, between steps."""
        self.features: tuple[Feature, ...] = ()
        self.unheard: list[Event] | None = [ThreadStarted(header.id)]
        """What happened before anyone could subscribe."""
        self._by_kind: dict[type, Feature] = {}
        self._features_lock = threading.RLock()
        self.engine: Engine = Engine(header.id, journal, state, self, parent.engine.clock if parent else WorkClock())

    def feature(self, kind: type[F]) -> F:
        """This thread's instance of a feature. One that `agent.py` does not list joins when it is first wanted."""
        with self._features_lock:
            if kind not in self._by_kind:
                if not (found := next((f for f in self.features if isinstance(f, kind)), None)):
                    found = kind(self)
                    self.features = (*self.features, found)
                self._by_kind[kind] = found
            return cast(F, self._by_kind[kind])

    def fit_features(self) -> None:
        """Add the features that the settings now call for, each at its place in the order."""
        with self._features_lock:
            listed = [self.feature(kind) for kind in self.agent.feature_kinds(self.settings)]
            self.features = tuple(dict.fromkeys((*listed, *self.features)))

    def awaited(self, value: Any, cancel: CancelToken) -> Any:
        """What a function of the program's gave, once it is there: the function may be async."""
        if not isinstance(value, Coroutine):
            return value
        from treadle.base.coroutines import Coroutines

        return self.agent.service(Coroutines).run(value, cancel)

    @property
    def hooks(self) -> Sequence[TurnHooks]:
        return self.features

    @property
    def model(self) -> Model:
        name, profile = self.settings.model, self.settings.profile
        if profile and self.engine.state.facts.get("settings", {}).get("model") is None:
            name = profile_named(profile, self.settings).model or name
        return self.agent.models.resolve(self.stand_in or name)

    @property
    def profile_name(self) -> str:
        return self.settings.profile or ("minimal" if self.model.window <= SMALL_WINDOW else "default")

    @property
    def profile(self) -> Profile:
        return profile_named(self.profile_name, self.settings)

    @property
    def read_only(self) -> bool:
        """Whether the profile, or that of a thread above this one, forbids any change."""
        profile = profile_named(self.settings.profile or "default", self.settings)
        return profile.read_only or bool(self.parent and self.parent.read_only)

    @property
    def sandbox_mode(self) -> SandboxMode:
        return "read-only" if self.read_only else self.root.settings.sandbox

    @property
    def output_limit(self) -> int:
        """The most characters that one result may add to the history: about a tenth of the window, within bounds."""
        return max(2_000, min(40_000, self.model.window * 4 // 10))

    def setup(self) -> StepConfig:
        settings = self.settings
        return StepConfig(
            self.model,
            f"{self.profile_name} {settings.personality}".strip(),
            lambda: self.redact(system_prompt(self)),
            self.toolbox.listed(),
            self.toolbox.resolve,
            settings.parallel_tools,
            settings.effort,
            settings.service_tier,
        )

    def configure(self, **changes: Any) -> None:
        """Change settings: at once if the thread is idle, and otherwise for its next step."""
        layer = thread_layer(changes, opened=True)
        if name := layer.get("model"):
            self.agent.models.resolve(name)
        if name := layer.get("profile"):
            profile_named(name, layered(self.settings, layer))

        def change() -> None:
            if "model" in layer:
                self.stand_in = None
            if sticky := {key: layer[key] for key in STICKY if key in layer}:
                self.engine.remember("settings", self.engine.state.facts.get("settings", {}) | sticky)
            self.settings = layered(self.settings, layer)
            self.fit_features()
            self.emit(SettingsChanged(tuple(layer)))

        self.engine.change(change)

    def emit(self, event: Event) -> None:
        if (unheard := self.unheard) is None:
            self.engine.emit(event)
        else:
            unheard.append(event)

    def warn(self, message: str) -> None:
        self.emit(Warned(self.redact(message)))

    def redact(self, text: str) -> str:
        for feature in self.features:
            text = feature.redact(text)
        return text

    def approve(self, request: ApprovalRequested, cancel: CancelToken) -> Answer | None:
        """Ask the user, through the top thread. None if nobody can answer."""
        asks = self.agent.interactive or self.agent.on_approval
        return self.root.engine.ask(request, request.reply, cancel) if asks else None

    def question(self, question: QuestionAsked, cancel: CancelToken) -> str | None:
        """Ask the user, through the top thread. None if nobody can answer, or they decline."""
        asks = self.agent.interactive or self.agent.on_question
        return self.root.engine.ask(question, question.reply, cancel) if asks else None
