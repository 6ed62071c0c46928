"""The methods that a client calls."""

import sys
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import treadle
from treadle import Agent, ConfigError
from treadle.base.config.folders import Folders
from treadle.base.jsonrpc import RpcError
from treadle.features import Files, ThreadInfo, Threads, saved_threads
from treadle.frontends.acp import schema
from treadle.frontends.acp.client import Buffers, Client
from treadle.frontends.acp.prompting import announce, answer, introduce
from treadle.frontends.acp.rpc import AUTH_REQUIRED, NOT_FOUND, ClientPeer, Method, RpcRequest
from treadle.frontends.acp.session import AgentPool, JoinedSession, Session, SharedAgent, absolute
from treadle.host import Background, Commands

VERSION = 1
INFO = {"name": "treadle", "title": "Treadle", "version": treadle.__version__}
CAPABILITIES = {
    "loadSession": True,
    "promptCapabilities": {"image": True, "embeddedContext": True},
    "mcpCapabilities": {"http": True, "sse": True},
    "sessionCapabilities": {key: {} for key in ("list", "resume", "close", "delete", "title", "additionalDirectories")},
}
PAGE = 100
LOGIN = "login", "Store a provider's key", "Anthropic, OpenAI, Google and others. It is typed in a terminal."
FOUND = schema.AuthMethod(
    "found",
    "Use a key or a local model that is set up",
    "Run `treadle login` in a terminal, or start Ollama, LM Studio, llama.cpp or vLLM. Then choose this.",
)


class AcpServer:
    def __init__(self, peer: ClientPeer, make_agent: Callable[[Path], Agent], folder: Path) -> None:
        self._peer, self._make_agent, self._folder = peer, make_agent, folder
        self._offers = schema.Capabilities()
        self._agents = AgentPool(make_agent)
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
            "session/prompt": lambda request: {"stopReason": answer(self._session(request), request)},
        }

    def detach(self) -> None:
        """Leave the threads of other processes, before the editor's exit cancels what it has asked of them."""
        for session in self._sessions.copy().values():
            if session.client.joined:
                session.close()

    def close(self) -> None:
        self._peer.close()
        self._agents.close()

    def _initialize(self, request: RpcRequest) -> object:
        request.param("protocolVersion", int)  # any is answered with ours, and the client decides
        self._offers = schema.Capabilities(request.param("clientCapabilities", object))
        about = {"protocolVersion": VERSION, "agentInfo": INFO, "agentCapabilities": CAPABILITIES}
        return {**about, "authMethods": auth_methods(self._offers)}

    def _authenticate(self, request: RpcRequest) -> None:
        """Look for a model again, whatever the method: a key is typed in a terminal, and never passes the editor."""
        if (chosen := request.param("methodId", str)) not in (m.id for m in auth_methods(self._offers)):
            raise ConfigError(f"There is no auth method `{chosen}`.")
        with self._make_agent(self._folder) as agent:
            if not agent.models.usable():
                raise no_model(agent)

    def _new(self, request: RpcRequest) -> schema.SessionOptions:
        session = self._open(request)
        return schema.SessionOptions(session.config.all(), session.config.modes(), session.id)

    def _load(self, request: RpcRequest) -> schema.SessionOptions:
        opened, session = self._resume(request), self._session(request)
        session.replay()
        session.show_usage()
        return opened

    def _resume(self, request: RpcRequest) -> schema.SessionOptions:
        place = request.params(schema.Place)
        saved = _saved(request, cwd := absolute(place.cwd))
        if Path(saved.cwd) != cwd and Path(saved.cwd).is_dir():
            raise ConfigError(f"This thread works in {saved.cwd}, not in {cwd}.")
        if (session := self._sessions.get(saved.id)) and (session.client.joined or session.place != place):
            self._close(request)
        if session := self._sessions.get(saved.id):
            session.commands = []
            request.afterwards = partial(announce, session)
        else:
            session = self._open(request, saved.id)
        return schema.SessionOptions(session.config.all(), session.config.modes())

    def _open(self, request: RpcRequest, thread_id: str = "") -> Session:
        """A session on a saved thread, or on a new one."""
        shared_agent = self._agents.enter(place := request.params(schema.Place))
        try:
            session = self._session_on(shared_agent, thread_id)
        except BaseException:
            self._agents.leave(shared_agent)
            raise
        request.session_id = session.id  # so that requests about it wait until it has started
        self._sessions[session.id], session.place = session, place
        request.afterwards = lambda: session.start(introduce)
        return session

    def _session_on(self, shared_agent: SharedAgent, id: str) -> Session:
        agent, settings, models = shared_agent.agent, shared_agent.settings, shared_agent.models
        if id and ((status := (threads := Background(agent.cwd)).status(id)).pid or status.state == "waiting"):
            return JoinedSession(threads, id, Client(self._peer, self._offers, id, joined=True), shared_agent)
        # A download is offered, but never presumed.
        if not id and all(map(agent.models.is_built_in, models)) and not agent.models.usable():
            raise no_model(agent)
        thread = agent.resume(id, **settings) if id else agent.thread(**settings)
        client = Client(self._peer, self._offers, thread.id)
        if self._offers.buffers:
            thread.feature(Files).attach_editor(Buffers(thread, client).text)
        session = Session(Commands(thread), thread.events(), thread.close, client, shared_agent)
        thread.listen(session.catch_cancelled)
        return session

    def _list(self, request: RpcRequest) -> object:
        cwd, cursor = request.param("cwd", str, ""), request.param("cursor", str, "") or "0"
        if not cursor.isdecimal() or len(cursor) > 9:
            raise ConfigError("This is not a cursor that Treadle gave out.")
        threads, end = _threads(absolute(cwd or "/")), int(cursor) + PAGE
        found = threads.list(end + 1, everywhere=not cwd)
        page = []
        for each in found[end - PAGE : end]:
            updated = datetime.fromtimestamp(each.updated, UTC).isoformat(timespec="milliseconds")
            page.append({"sessionId": each.id, "cwd": cwd or each.cwd, "title": each.title, "updatedAt": updated})
        return {"sessions": page, "nextCursor": str(end)} if len(found) > end else {"sessions": page}

    def _close(self, request: RpcRequest) -> None:
        session = self._session(request)
        request.end_earlier()
        del self._sessions[session.id]
        try:
            session.close()
        finally:
            self._agents.leave(session.shared_agent)

    def _delete(self, request: RpcRequest) -> None:
        if request.param("sessionId", str) in self._sessions:
            self._close(request)
        with suppress(RpcError):  # what is not there is as good as deleted
            _threads().delete(_saved(request).id)

    def _set_title(self, request: RpcRequest) -> object:
        saved, title = _saved(request), request.param("title", str)
        if session := self._sessions.get(saved.id):
            session.thread.rename(title)
        else:
            _threads().rename(saved.id, title)
        return {"title": _threads().get(saved.id).title}

    def _set_mode(self, request: RpcRequest) -> None:
        self._session(request).config.set("profile", request.param("modeId", str))

    def _set_option(self, request: RpcRequest) -> schema.SessionOptions:
        config = self._session(request).config
        config.set(request.param("configId", str), request.param("value", str))
        return schema.SessionOptions(config.all())

    def _session(self, request: RpcRequest) -> Session:
        id = request.param("sessionId", str)
        if not (session := self._sessions.get(id)):
            raise RpcError(NOT_FOUND, f"No session {id!r:.100} is open. Load or resume it first.")
        return session


def _threads(cwd: Path = Path("/")) -> Threads:
    return saved_threads(Folders.find(), cwd)


def _saved(request: RpcRequest, cwd: Path = Path("/")) -> ThreadInfo:
    """The saved thread with this whole id. The start of one, as on the command line, could name another's thread."""
    id = request.param("sessionId", str)
    with suppress(ConfigError, OSError):
        if (saved := _threads(cwd).get(id)).id == id:
            return saved
    raise RpcError(NOT_FOUND, f"There is no thread {id!r:.100}.")


def auth_methods(offers: schema.Capabilities) -> list[schema.AuthMethod]:
    if offers.terminal_auth:
        return [schema.AuthMethod(*LOGIN, "terminal", ["--login"]), FOUND]
    if offers.older_terminal_auth:  # here the agent names the whole command
        command = {"command": sys.executable, "args": ["-P", "-m", "treadle", "login"], "label": "Treadle login"}
        return [schema.AuthMethod(*LOGIN, meta={"terminal-auth": command}), FOUND]
    return [FOUND]


def no_model(agent: Agent) -> RpcError:
    try:
        agent.models.resolve(agent.settings.model)
    except ConfigError as cause:
        return RpcError(AUTH_REQUIRED, str(cause))
    return RpcError(AUTH_REQUIRED, "No model can be used. Run `treadle login`.")
