"""One open thread, with its agent, its options, and the worker that tells the client what happens in it."""

import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, Literal, cast, get_args

from treadle import Agent, CancelToken, Compaction, ConfigError, Event, QuestionAsked, Thread
from treadle.base.config.settings import Effort, McpServer, profiles
from treadle.errors import Cancelled
from treadle.events import BaseEvent, Compacted, PendingAnswer, SettingsChanged
from treadle.features import Files
from treadle.frontends.acp import schema
from treadle.frontends.acp.client import Buffers, Client
from treadle.frontends.acp.schema import ConfigOption, ConfigValue, Place
from treadle.frontends.acp.translator import EventTranslator, up_to_date

UNSET = "default"
NO_MODEL = ConfigValue("none", "Choose a model")
PAUSE = 0.02
"""Seconds between bursts of updates. No eye sees it, and quick steps then cost few messages."""


class SharedAgent:
    """The agent, and so the processes, of the sessions in one folder with the same settings and MCP servers."""

    def __init__(self, agent: Agent, place: Place) -> None:
        self.agent = agent
        self.users = 0
        servers = {
            server.name: _as_setting(server)
            for server in place.mcp_servers or ()
            if server.name not in agent.settings.mcp_servers  # merged, one's keys would go to the other
        }
        roots = [str(absolute(folder)) for folder in place.additional_directories or ()]
        self.settings: dict[str, Any] = {"mcp_servers": servers, "writable_roots": roots}
        """What the client adds to each thread."""
        self.identity = agent.cwd, agent.settings, self.settings
        self._models: list[str] = []
        self._keys: dict[str, str] = {}
        self._finding = threading.Lock()

    @property
    def models(self) -> list[str]:
        """The usable models. Finding them is slow, so it is done again only after a login."""
        with self._finding:
            if (keys := self.agent.models.keys.stored()) != self._keys or not self._models:
                self._keys, self._models = keys, self.agent.models.usable(every=True)
            return self._models


class AgentPool:
    def __init__(self, make_agent: Callable[[Path], Agent]) -> None:
        self._make_agent = make_agent
        self._open: list[SharedAgent] = []
        self._lock = threading.Lock()

    def enter(self, place: Place) -> SharedAgent:
        """The agent for a place. Settings are read each time, so that a change needs no restart of the editor."""
        fresh = SharedAgent(self._make_agent(absolute(place.cwd)), place)
        with self._lock:
            if not (found := next((each for each in self._open if each.identity == fresh.identity), None)):
                self._open.append(found := fresh)
            found.users += 1
        if found is not fresh:
            fresh.agent.close()
        return found

    def leave(self, shared_agent: SharedAgent) -> None:
        with self._lock:
            shared_agent.users -= 1
            if shared_agent.users:
                return
            self._open = [each for each in self._open if each is not shared_agent]
        shared_agent.agent.close()

    def close(self) -> None:
        for shared_agent in self._open:
            shared_agent.agent.close()


def absolute(path: str) -> Path:
    if not path.startswith("/") or "\0" in path:
        raise ConfigError(f"{path!r:.200} is not an absolute path.")
    return Path(path).resolve()


def _as_setting(server: schema.ClientServer) -> McpServer:
    env, headers = ({pair.name: pair.value for pair in pairs or ()} for pairs in (server.env, server.headers))
    transport: Literal["sse", "http"] | None = "sse" if server.type == "sse" else "http" if server.url else None
    return McpServer(server.command, server.args or (), env, url=server.url, headers=headers, transport=transport)


class SessionConfig:
    """Offers profiles as modes, and the model and effort as config options."""

    def __init__(self, thread: Thread, models: Sequence[str]) -> None:
        self._thread, self._models = thread, models
        self._wanted: dict[str, Any] = {}
        """The changes made during a turn, which take effect at its next step but show at once."""

    def set(self, key: str, value: str) -> None:
        if not (option := next((option for option in self.all() if option.id == key), None)):
            raise ConfigError(f"There is no option `{key}`. Choose from: profile, model, effort.")
        if key == "model":
            value = self._thread.agent.models.resolve(value).id
        elif value not in (known := [item.value for item in option.options]):
            raise ConfigError(f"There is no {key} `{value}`. Choose from: {', '.join(known)}.")
        change: dict[str, Any] = {key: None if (key, value) == ("effort", UNSET) else value}
        self._wanted |= change
        self._thread.configure(**change)

    def settled(self) -> None:
        """Forget the changes that have taken effect."""
        for key, value in self._wanted.copy().items():
            if getattr(self._thread.settings, key) == value:
                self._wanted.pop(key, None)

    def modes(self) -> schema.Modes:
        known = profiles(self._thread.settings)
        current = self._wanted.get("profile") or self._thread.settings.profile
        with suppress(ConfigError):  # unless one is set it follows the model, and there may be none yet
            current = current or self._thread.profile
        modes = [schema.Mode(name, name.capitalize(), profile.description) for name, profile in known.items()]
        return schema.Modes(current if current in known else (current or UNSET).lower(), modes)

    def all(self) -> list[ConfigOption]:
        modes = self.modes()
        kinds = [ConfigValue(mode.id, mode.name, mode.description) for mode in modes.available_modes]
        effort = self._wanted.get("effort", self._thread.settings.effort) or UNSET
        efforts = [ConfigValue(level, level.capitalize()) for level in (UNSET, *get_args(Effort))]
        model, models = NO_MODEL, [ConfigValue(name, name) for name in self._models]
        with suppress(ConfigError):
            name = self._wanted.get("model") or self._thread.model.id
            model = ConfigValue(name, name)
        return [
            ConfigOption("profile", "Profile", "mode", modes.current_mode_id, kinds),
            ConfigOption("model", "Model", "model", model.value, models if model in models else [model, *models]),
            ConfigOption("effort", "Effort", "thought_level", effort, efforts),
        ]


class Deferred(BaseEvent, frozen=True):
    """Work that the relay does in its place among the events."""

    run: Callable[[], object]


class Session:
    def __init__(self, thread: Thread, client: Client, models: list[str], agent: SharedAgent, place: Place) -> None:
        self.thread, self.client, self.shared_agent, self.place = thread, client, agent, place
        self.config = SessionConfig(thread, models)
        self.commands: list[dict[str, object]] = []
        """The commands that the client last heard of."""
        self.closing = CancelToken()
        self._silent = CancelToken()
        self._hurry = threading.Event()
        self._introducer: threading.Thread | None = None
        self._events = thread.events()
        self._translator = EventTranslator(client, thread.cwd)
        if client.offers.buffers:
            thread.feature(Files).attach_editor(Buffers(thread, client).text)

    def start(self, introduce: Callable[["Session"], None]) -> None:
        """Begin to send updates. The client must know the session's id by now, or it would drop the first."""
        threading.Thread(target=self._relay, name=f"session {self.thread.id}", daemon=True).start()
        self._introducer = threading.Thread(target=introduce, args=(self,), name="introduction", daemon=True)
        self._introducer.start()

    def say(self, markdown: str) -> None:
        self._events.put(cast(Event, Deferred(lambda: self._translator.say(markdown))))

    def ask(self, question: str, options: Sequence[str], cancel: CancelToken) -> str | None:
        self._events.put(asked := QuestionAsked(PendingAnswer[str | None](), "", question, tuple(options)))
        return asked.reply.wait(cancel)

    def show_usage(self) -> None:
        """Send the usage of a history that has changed, and that no request has counted yet."""
        with suppress(ConfigError):  # there may be no model
            context = self.thread.feature(Compaction).usage()
            self.client.usage(context.tokens, context.window, self.thread.state.usage.cost)

    def flush(self) -> None:
        """Wait until everything so far has been sent."""
        reached = threading.Event()
        for work in (self._translator.settle, reached.set):
            self._events.put(cast(Event, Deferred(work)))
        self._hurry.set()
        with suppress(Cancelled):
            self._silent.wait(reached)

    def close(self) -> None:
        self.closing.cancel()
        if self._introducer:
            self._introducer.join()  # or it could start an MCP server that nothing would stop
        self.thread.close()

    def _relay(self) -> None:
        for first in self._events:
            self._hurry.clear()
            for event in up_to_date([first, *islice(self._events, self._events.unread)]):
                try:
                    self._tell(event)
                except Exception:  # one event that cannot be shown must not silence the session
                    traceback.print_exc()
            self.client.wait_for_room()
            self._hurry.wait(PAUSE)
        self._silent.cancel()

    def _tell(self, event: Event) -> None:
        match event:
            case Deferred():
                event.run()
            case SettingsChanged():
                self.config.settled()
                if {"profile", "model"}.intersection(event.keys):
                    self.client.update("current_mode_update", currentModeId=self.config.modes().current_mode_id)
                self.client.update("config_option_update", configOptions=self.config.all())
            case Compacted():
                self._translator.tell(event)
                self.show_usage()
            case _:
                self._translator.tell(event)
