"""Carries the SDK's messages to a local program or to a URL, and signs in. A browser opens only if the user asks."""

import asyncio
import os
import re
import sys
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager, closing, suppress
from subprocess import DEVNULL, Popen
from typing import Any
from urllib.parse import urlsplit

import anyio
import httpx2
import mcp_types as types
import msgspec
from mcp.client import Transport, oauth
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage

from treadle.base.config.folders import Folders, private_folder
from treadle.base.config.settings import McpServer
from treadle.base.jsonrpc import PARSE_ERROR, whole_characters
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import TreadleError
from treadle.runtime.thread import AgentContext

MAX_MESSAGE_BYTES = 64 << 20
TOO_LARGE = "It sent a message of over {} MiB."
CONNECT_SECONDS = 30


class _PreRegistered(oauth.OAuthSteps):
    """Signs in as a client that the user registered. The SDK's setting for one needs its issuer, which few know."""

    def __init__(self, client_id: str, secret: str | None) -> None:
        self._id, self._secret = client_id, secret

    async def get_client(self, _: Any, found: oauth.Discovery, __: Sequence[str], /) -> oauth.RegisteredClient:
        issuer = found.authorization_server.issuer
        # As `dynamic`, it is stored with the tokens, whose renewal needs its secret.
        return oauth.RegisteredClient(issuer=issuer, client_id=self._id, client_secret=self._secret, kind="dynamic")


def credentials(server: McpServer, folders: Folders | None) -> oauth.UserAuth:
    """Adds the stored token to the server's requests, and renews it. Without `folders` there is none."""
    store = oauth.FileOAuthStore(private_folder(folders.data / "mcp"), encryption_key=None) if folders else None
    url, steps = server.url or "", _PreRegistered(server.client_id, server.client_secret) if server.client_id else None
    redirect = server.redirect_uri and re.sub(r"^(http://[\w.]+)/", r"\1:0/", server.redirect_uri)  # any free port
    fixed = {url: oauth.ServerSettings(redirect_uri=redirect, allow_fixed_redirect_uri=True)} if redirect else None
    app = oauth.OAuthApp("Treadle", store=store or oauth.InMemoryOAuthStore(), server_settings=fixed, steps=steps)
    return app.auth(url, user_id="local")


def login(server: McpServer, agent: AgentContext, cancel: CancelToken, show: Callable[[str], object]) -> None:
    async def open_url(address: str) -> None:
        show(address)
        # In a process of its own, so that a browser cannot draw on the user's terminal.
        argv = [sys.executable, "-I", "-m", "webbrowser", "-t", address]
        opener = Popen(argv, stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True)
        threading.Thread(target=opener.wait, name="browser", daemon=True).start()

    run_sign_in(oauth.authorize_in_browser(credentials(server, agent.folders), open_url=open_url), agent, cancel)


def run_sign_in(flow: Coroutine[Any, Any, object], agent: AgentContext, cancel: CancelToken) -> None:
    try:
        agent.awaited(flow, cancel)
    except (oauth.OAuthError, httpx2.HTTPError) as error:
        raise TreadleError(f"The sign-in failed: {error}") from None


@asynccontextmanager
async def over_stdio(stdin: int, stdout: int) -> AsyncIterator[Any]:
    """The SDK's own transport would start the program itself, and it would then outlive a killed Treadle."""
    lines = asyncio.StreamReader(MAX_MESSAGE_BYTES)
    arrivals, incoming = anyio.create_memory_object_stream[SessionMessage | Exception]()
    outgoing, departures = anyio.create_memory_object_stream[SessionMessage]()

    async def read() -> None:
        try:
            while line := await lines.readline():
                if message := _message_in(line):
                    await arrivals.send(SessionMessage(message))
        except ValueError:
            raise TreadleError(TOO_LARGE.format(MAX_MESSAGE_BYTES >> 20)) from None
        raise TreadleError("It exited.")

    async def write(pipe: asyncio.WriteTransport) -> None:
        async for sent in departures:
            pipe.write(sent.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n")

    with arrivals, incoming, outgoing, departures:
        async with _pipes(stdin, stdout, lines) as pipe, anyio.create_task_group() as tasks:
            tasks.start_soon(read)
            tasks.start_soon(write, pipe)
            yield incoming, outgoing
            tasks.cancel_scope.cancel()


@asynccontextmanager
async def _pipes(stdin: int, stdout: int, lines: asyncio.StreamReader) -> AsyncIterator[asyncio.WriteTransport]:
    """Feeds the program's output to `lines`, and gives its input."""
    loop = asyncio.get_running_loop()
    with open(os.dup(stdout), "rb", 0) as source, open(os.dup(stdin), "wb", 0) as sink:
        reading, _ = await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(lines), source)
        with closing(reading):
            writing, _ = await loop.connect_write_pipe(asyncio.Protocol, sink)
            try:
                yield writing
            finally:
                if not writing.is_closing():
                    writing.abort()  # `close` would wait for the program to read


def _message_in(line: bytes) -> types.JSONRPCMessage | None:
    """None for a line of a log, which many servers write to stdout. A malformed answer becomes an error."""
    text = whole_characters(line).decode(errors="replace")
    with suppress(ValueError):
        return types.jsonrpc_message_adapter.validate_json(text, by_name=False)
    with suppress(ValueError, RecursionError):
        match msgspec.json.decode(text):
            case {"jsonrpc": _, "id": int() | str() as id} as fields if "method" not in fields:
                error = types.ErrorData(code=PARSE_ERROR, message=f"Its answer is malformed: {text[:500].strip()}")
                return types.JSONRPCError(jsonrpc="2.0", id=id, error=error)
    return None


class Remote:
    """A server at a URL."""

    def __init__(self, server: McpServer, agent: AgentContext) -> None:
        self._url, self._headers = server.url or "", server.headers
        has_key = any(name.casefold() == "authorization" for name in server.headers)
        self._auth = None if has_key else credentials(server, agent.folders if agent.personal else None)
        ends_in_sse = urlsplit(self._url).path.rstrip("/").endswith("/sse")
        self.prefers_sse = server.transport == "sse" if server.transport else ends_in_sse
        self.refusal: httpx2.Response | None = None
        """The response to the latest message, if that was an HTTP error. The SDK does not tell its status."""

    def over_sse(self) -> Transport:
        limit = MAX_MESSAGE_BYTES
        return sse_client(self._url, self._headers, CONNECT_SECONDS, auth=self._auth, max_sse_event_size=limit)

    @asynccontextmanager
    async def over_http(self) -> AsyncIterator[Any]:
        timeout, hooks = httpx2.Timeout(CONNECT_SECONDS, read=None), {"response": [self._note_refusal, _limit_body]}
        async with (
            httpx2.AsyncClient(headers=self._headers, auth=self._auth, timeout=timeout, event_hooks=hooks) as client,
            streamable_http_client(self._url, http_client=client, max_sse_event_size=MAX_MESSAGE_BYTES) as streams,
        ):
            yield streams

    async def _note_refusal(self, response: httpx2.Response) -> None:
        if response.request.method == "POST":
            self.refusal = response if response.is_error else None


async def _limit_body(response: httpx2.Response) -> None:
    """The SDK limits each event of a stream, but reads any other body whole."""
    if not response.headers.get("content-type", "").lower().startswith("text/event-stream"):
        assert isinstance(response.stream, httpx2.AsyncByteStream)
        response.stream = _Limited(response.stream)


class _Limited(httpx2.AsyncByteStream):
    def __init__(self, stream: httpx2.AsyncByteStream) -> None:
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._stream:
            if (size := size + len(chunk)) > MAX_MESSAGE_BYTES:
                raise TreadleError(TOO_LARGE.format(MAX_MESSAGE_BYTES >> 20))
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()
