"""The methods that a client calls."""

from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import treadle
from treadle import Agent, ConfigError, Thread, ThreadInfo, Threads, forget_checkpoints
from treadle.base.config.folders import Folders
from treadle.base.jsonrpc import RpcError
from treadle.frontends.acp import commands, inbound, outbound as out
from treadle.frontends.acp.auth import auth_methods, no_model
from treadle.frontends.acp.client import Client
from treadle.frontends.acp.connection import Connection
from treadle.frontends.acp.dispatch import NOT_FOUND, Method, Request
from treadle.frontends.acp.menus import Menus
from treadle.frontends.acp.places import SharedAgent, Workplaces, absolute
from treadle.frontends.acp.prompting import answer
from treadle.frontends.acp.replay import replay
from treadle.frontends.acp.session import Session

VERSION = 1
CAPABILITIES = {
    "loadSession": True,
    "promptCapabilities": {"image": True, "embeddedContext": True},
    "mcpCapabilities": {"http": True, "sse": True},
    "sessionCapabilities": {key: {} for key in ("list", "resume", "close", "delete", "title", "additionalDirectories")},
}
PAGE = 100
DONE = inbound.Shape()


class Server:
    def __init__(self, peer: Connection, make_agent: Callable[[Path], Agent], folder: Path) -> None:
        self._peer, self._make_agent, self._folder = peer, make_agent, folder
        self._offers = inbound.Capabilities()
        self._workplaces = Workplaces(make_agent)
        self._sessions: dict[str, Session] = {}
        self.methods: dict[str, Method] = {
            "initialize": self._initialize,
            "authenticate": self._authenticate,
            "session/new": self._new,
            "session/load": self._load,
            "session/resume": self._resume,
            "session/list": self._list,
            "session/close": self._close,
            "session/delete": self._delete,
            "session/set_title": self._set_title,
            "session/set_mode": self._set_mode,
            "session/set_config_option": self._set_option,
            "session/prompt": self._prompt,
        }

    def close(self) -> None:
        self._peer.close()
        self._workplaces.close()

    def _initialize(self, request: Request) -> out.Initialized:
        self._offers = inbound.Capabilities.among(request.params(inbound.Initialize).client_capabilities)
        about = out.Implementation("treadle", "Treadle", treadle.__version__)
        return out.Initialized(VERSION, about, CAPABILITIES, auth_methods(self._offers))

    def _authenticate(self, request: Request) -> object:
        """A key never travels through the editor, so every method comes down to looking for a model again."""
        if (chosen := request.params(inbound.Authenticate).method_id) not in (m.id for m in auth_methods(self._offers)):
            raise ConfigError(f"There is no auth method `{chosen}`.")
        with self._make_agent(self._folder) as agent:
            if not agent.models.usable():
                raise no_model(agent)
        return DONE

    def _new(self, request: Request) -> out.Opened:
        def start(workplace: SharedAgent) -> Thread:
            models = workplace.agent.models
            # A download is offered, but never presumed.
            if all(map(models.is_built_in, workplace.models)) and not models.usable():
                raise no_model(workplace.agent)
            return workplace.agent.thread(**workplace.settings)

        session = self._open(request, start)
        return out.Opened(session.menus.all(), session.menus.modes(), session.thread.id)

    def _load(self, request: Request) -> out.Opened:
        opened = self._resume(request)
        session = self._session(request)
        replay(session.thread, session.client)
        session.show_usage()
        return opened

    def _resume(self, request: Request) -> out.Opened:
        place = request.params(inbound.Place)
        saved = _saved(request, cwd := absolute(place.cwd))
        if Path(saved.cwd) != cwd and Path(saved.cwd).is_dir():
            raise ConfigError(f"This thread works in {saved.cwd}, not in {cwd}.")
        if (session := self._sessions.get(saved.id)) and session.place != place:
            self._close(request)
        if session := self._sessions.get(saved.id):
            session.commands = []
            request.afterwards = partial(commands.announce, session)
        else:
            session = self._open(request, lambda workplace: workplace.agent.resume(saved.id, **workplace.settings))
        return out.Opened(session.menus.all(), session.menus.modes())

    def _open(self, request: Request, get_thread: Callable[[SharedAgent], Thread]) -> Session:
        workplace = self._workplaces.enter(place := request.params(inbound.Place))
        try:
            models = workplace.models
            thread = get_thread(workplace)
        except BaseException:
            self._workplaces.leave(workplace)
            raise
        request.session_id = thread.id  # so that requests about it wait until it has started
        client = Client(self._peer, self._offers, thread.id)
        session = self._sessions[thread.id] = Session(thread, client, Menus(thread, models), workplace, place)
        request.afterwards = lambda: session.start(commands.introduce)
        return session

    def _list(self, request: Request) -> out.Listed:
        wanted = request.params(inbound.ListSessions)
        if not (cursor := wanted.cursor or "0").isdecimal() or len(cursor) > 9:
            raise ConfigError("This is not a cursor that Treadle gave out.")
        threads, end = _threads(absolute(wanted.cwd or "/")), int(cursor) + PAGE
        found = threads.list(end + 1, everywhere=not wanted.cwd)
        page = [
            out.SessionInfo(each.id, wanted.cwd or each.cwd, each.title, _timestamp(each.updated))
            for each in found[end - PAGE : end]
        ]
        return out.Listed(page, str(end) if len(found) > end else None)

    def _close(self, request: Request) -> object:
        session = self._session(request)
        request.end_earlier()
        del self._sessions[session.thread.id]
        try:
            session.close()
        finally:
            self._workplaces.leave(session.workplace)
        return DONE

    def _delete(self, request: Request) -> object:
        if request.params(inbound.AboutSession).session_id in self._sessions:
            self._close(request)
        with suppress(RpcError):  # what is not there is as good as deleted
            _threads().delete(_saved(request).id)
        return DONE

    def _set_title(self, request: Request) -> out.Titled:
        saved, title = _saved(request), request.params(inbound.SetTitle).title
        if session := self._sessions.get(saved.id):
            session.thread.rename(title)
        else:
            _threads().rename(saved.id, title)
        return out.Titled(_threads().get(saved.id).title)

    def _set_mode(self, request: Request) -> object:
        self._session(request).menus.set("profile", request.params(inbound.SetMode).mode_id)
        return DONE

    def _set_option(self, request: Request) -> out.Opened:
        menus, change = self._session(request).menus, request.params(inbound.SetOption)
        menus.set(change.config_id, change.value)
        return out.Opened(menus.all())

    def _prompt(self, request: Request) -> out.Stopped:
        return out.Stopped(answer(self._session(request), request))

    def _session(self, request: Request) -> Session:
        id = request.params(inbound.AboutSession).session_id
        if not (session := self._sessions.get(id)):
            raise RpcError(NOT_FOUND, f"No session {id!r:.100} is open. Load or resume it first.")
        return session


def _threads(cwd: Path = Path("/")) -> Threads:
    return Threads(Folders.find(), cwd, forget_checkpoints)


def _saved(request: Request, cwd: Path = Path("/")) -> ThreadInfo:
    """By its whole id. The start of one, which is enough on the command line, could name another's thread."""
    id = request.params(inbound.AboutSession).session_id
    with suppress(ConfigError, OSError):
        if (saved := _threads(cwd).get(id)).id == id:
            return saved
    raise RpcError(NOT_FOUND, f"There is no thread {id!r:.100}.")


def _timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")
