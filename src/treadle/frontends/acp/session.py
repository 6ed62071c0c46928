"""One open thread, with its agent, its options, and the worker that tells the client what happens in it."""

import threading
import traceback
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal, cast, get_args

from treadle import Agent, CancelToken, ConfigError, Event, Image, QuestionAsked, TreadleError, events
from treadle.base.config.settings import Effort, McpServer, profiles
from treadle.errors import Cancelled, SteerRefused
from treadle.events import BaseEvent, Compacted, PendingAnswer, SettingsChanged, Subscription, TurnFinished
from treadle.frontends.acp import schema
from treadle.frontends.acp.client import Client
from treadle.frontends.acp.schema import ConfigOption, ConfigValue, Place
from treadle.frontends.acp.translator import EventTranslator, up_to_date
from treadle.host import Background, Commands, ThreadSnapshot

UNSET = "default"
NO_MODEL = ConfigValue("none", "Choose a model")
PAUSE = 0.02
"""Seconds between bursts of updates. No eye sees it, and quick steps then cost few messages."""


class SharedAgent:
    """The agent, and so the processes, of the sessions in one folder with the same settings and MCP servers."""

    def __init__(self, agent: Agent, place: Place) -> None:
        self.agent, self.users = agent, 0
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

    def __init__(self, thread: Commands, agent: SharedAgent) -> None:
        self._thread, self._agent, self._models = thread, agent.agent, agent.models
        self._wanted: dict[str, Any] = {}
        """The changes made during a turn, which take effect at its next step but show at once."""

    def set(self, key: str, value: str) -> None:
        if not (option := next((option for option in self.all() if option.id == key), None)):
            raise ConfigError(f"There is no option `{key}`. Choose from: profile, model, effort.")
        if key == "model":
            value = self._agent.models.resolve(value).id
        elif value not in (known := [item.value for item in option.options]):
            raise ConfigError(f"There is no {key} `{value}`. Choose from: {', '.join(known)}.")
        change: dict[str, Any] = {key: None if (key, value) == ("effort", UNSET) else value}
        self._wanted |= change
        self._thread.configure(**change)

    def settled(self) -> None:
        """Forget the changes that have taken effect."""
        for key, value in self._wanted.copy().items():
            if getattr(self._thread.view().settings, key) == value:
                self._wanted.pop(key, None)

    def modes(self) -> schema.Modes:
        known = profiles((view := self._thread.view()).settings)
        current = self._wanted.get("profile") or view.settings.profile or view.profile  # the last follows the model
        modes = [schema.Mode(name, name.capitalize(), profile.description) for name, profile in known.items()]
        return schema.Modes(current if current in known else (current or UNSET).lower(), modes)

    def all(self) -> list[ConfigOption]:
        modes, view = self.modes(), self._thread.view()
        kinds = [ConfigValue(mode.id, mode.name, mode.description) for mode in modes.available_modes]
        effort = self._wanted.get("effort", view.settings.effort) or UNSET
        efforts = [ConfigValue(level, level.capitalize()) for level in (UNSET, *get_args(Effort))]
        model = ConfigValue(name, name) if (name := self._wanted.get("model") or view.model) else NO_MODEL
        models = [ConfigValue(name, name) for name in self._models]
        return [
            ConfigOption("profile", "Profile", "mode", modes.current_mode_id, kinds),
            ConfigOption("model", "Model", "model", model.value, models if model in models else [model, *models]),
            ConfigOption("effort", "Effort", "thought_level", effort, efforts),
        ]


class Deferred(BaseEvent, frozen=True):
    """Work that the relay does in its place among the events."""

    run: Callable[[], object]


class Session:
    def __init__(
        self, thread: Commands, feed: Subscription, release: Callable[[], object], client: Client, agent: SharedAgent
    ) -> None:
        self.thread, self.client, self.shared_agent = thread, client, agent
        self.id, self.cwd = (view := thread.view()).id, view.cwd
        self.config, self.place = SessionConfig(thread, agent), Place(str(self.cwd))
        self.commands: list[dict[str, object]] = []
        """The commands that the client last heard of."""
        self.closing = CancelToken()
        self._silent = CancelToken()
        self._hurry = threading.Event()
        self._introducer: threading.Thread | None = None
        self._events, self._release = feed, release
        self._outcomes: dict[str, PendingAnswer[TurnFinished]] = {}
        self.queuing = CancelToken()
        """The token of the latest prompt, whose turn may be in the queue before its id is known here."""
        self._translator = EventTranslator(client, self.cwd)

    def start(self, introduce: Callable[["Session"], None]) -> None:
        """Begin to send updates. The client must know the session's id by now, or it would drop the first."""
        threading.Thread(target=self._relay, name=f"session {self.id}", daemon=True).start()
        self._introducer = threading.Thread(target=introduce, args=(self,), name="introduction", daemon=True)
        self._introducer.start()

    def replay(self) -> None:
        EventTranslator(self.client, self.cwd).replay(chain(*self.thread.transcript().values()), self.thread.view())

    def send(self, text: str, images: Sequence[Image]) -> str:
        """Give the thread a message, and return the id of the turn that answers it."""
        return self.thread.send(text, images=images)

    def outcome(self, turn_id: str, cancel: CancelToken, waiting: Callable[[], object]) -> TurnFinished:
        """Wait for a turn's end. From the moment that `waiting` is called, a cancel reaches the turn."""
        with cancel.on_cancel(partial(self._cancel, turn_id)):
            outcome = self._outcomes.setdefault(turn_id, PendingAnswer())
            waiting()
            return outcome.wait(self._silent)

    def catch_cancelled(self, event: Event) -> None:
        """A listener that stops a turn as it starts, if its prompt was cancelled on the way to `outcome`."""
        if isinstance(event, events.TurnStarted) and self.queuing.cancelled and event.turn_id not in self._outcomes:
            self._cancel(event.turn_id)

    def _cancel(self, turn_id: str) -> None:
        self.thread.cancel_turn(turn_id)

    def say(self, markdown: str) -> None:
        self._events.put(cast(Event, Deferred(lambda: self._translator.say(markdown))))

    def ask(self, question: str, options: Sequence[str], cancel: CancelToken) -> str | None:
        self._events.put(asked := QuestionAsked(PendingAnswer[str | None](), "", question, tuple(options)))
        return asked.reply.wait(cancel)

    def show_usage(self) -> None:
        """Send the usage of a history that has changed, and that no request has counted yet."""
        with suppress(ConfigError):  # there may be no model
            context = self.thread.context()[0]
            self.client.usage(context.tokens, context.window, self.thread.view().usage.cost)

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
        self._release()

    def _relay(self) -> None:
        for first in self._events:
            self._hurry.clear()
            for event in up_to_date([first, *islice(self._events, self._events.unread)]):
                try:
                    self._tell(event)
                except Exception:  # one event that cannot be shown must not silence the session
                    traceback.print_exc()
            self.client.drain()
            self._hurry.wait(PAUSE)
        self._silent.cancel()

    def _tell(self, event: Event) -> None:
        self._translator.tell(event)
        match event:
            case Deferred():
                event.run()
            case SettingsChanged():
                self.config.settled()
                if {"profile", "model"}.intersection(event.keys):
                    self.client.update("current_mode_update", currentModeId=self.config.modes().current_mode_id)
                self.client.update("config_option_update", configOptions=self.config.all())
            case TurnFinished():
                self._outcomes.setdefault(event.turn_id, PendingAnswer()).send(event)
            case Compacted():
                self.show_usage()


class JoinedSession(Session):
    """A session on a thread of another process. The editor is one more client, and the thread goes on without it."""

    def __init__(self, threads: Background, id: str, client: Client, agent: SharedAgent) -> None:
        self._threads, thread = threads, threads.attach(id, face="acp")
        super().__init__(thread, Subscription(lambda: None, None), thread.close, client, agent)
        updates = (update for _, update in thread.watch())
        self._found = found = cast(ThreadSnapshot, next(updates))
        self._turn = found.turn.turn_id if found.turn else ""
        threading.Thread(target=self._watch, args=(chain(found.step, found.prompts, updates),), daemon=True).start()

    def replay(self) -> None:
        self._translator.replay([*self.thread.history(0, self._found.earlier), *self._found.history], self._found.view)

    def send(self, text: str, images: Sequence[Image]) -> str:
        """Words answer an open prompt, or else steer the running turn."""
        if (turn := self._turn) and (prompts := self._threads.status(self.id).prompts) and not images:
            self._threads.answer(self.id, text, prompt_id=prompts[0].id)
            return turn
        with suppress(SteerRefused):
            self.thread.steer(text, images=images, turn_id=turn)
            return turn
        return super().send(text, images)

    def _cancel(self, turn_id: str) -> None:
        def cancel() -> None:
            with suppress(TreadleError, OSError):
                if not self.thread.cancel_turn(turn_id):  # another client has taken it back
                    self._events.put(TurnFinished(turn_id, "cancelled"))

        threading.Thread(target=cancel, daemon=True).start()  # a cancel must not wait for another process

    def _watch(self, updates: Iterable[Event | ThreadSnapshot]) -> None:
        with suppress(TreadleError, OSError):
            for update in updates:
                if isinstance(update, events.TurnStarted | TurnFinished):
                    self._turn = update.turn_id if isinstance(update, events.TurnStarted) else ""
                if not isinstance(update, ThreadSnapshot):
                    self._events.put(update)
                elif self._turn or update.turn:  # it fell behind, since an undo's snapshot comes between turns
                    break
        if not self.closing.cancelled:
            self._events.put(events.Warned("The editor has lost touch with this thread. Load it again."))
        self._events.close()
        self._release()
