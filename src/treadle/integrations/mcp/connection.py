"""One session with a server. The SDK's event loop stays in here: other workers make blocking requests."""

from __future__ import annotations

import asyncio
import math
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

import anyio
import mcp_types as types
from mcp import Client, MCPError
from mcp.client import Transport
from mcp.client.oauth import AuthorizationRequiredError, OAuthError
from mcp.client.subscriptions import ListenNotSupportedError, SubscriptionLost
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError, UrlElicitationRequiredError
from mcp_types.methods import validate_server_result
from msgspec.structs import replace

from treadle.base.config.settings import selects
from treadle.base.version import __version__
from treadle.integrations.mcp.content import as_result, entry, of_block, of_resource, of_result
from treadle.integrations.mcp.elicitation import Elicitation
from treadle.integrations.mcp.server import START_SECONDS, Server
from treadle.integrations.mcp.tools import Caller, McpPrompt, McpTool, ServerStatus, SessionExpired, tool_name
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import Cancelled, ToolError, TreadleError
from treadle.kernel.messages import Content, ToolResult
from treadle.kernel.provider import ToolSpec
from treadle.runtime.tool import Call

MAX_PAGES = 200
BAD_ANSWERS = MCPError, ValueError
"""An error, or a result that the SDK finds malformed."""
STRICTEST_VERSION = "2025-11-25"
NO_ARGUMENTS: dict[str, Any] = {"type": "object", "properties": {}}
URI: dict[str, Any] = {"type": "object", "properties": {"uri": {"type": "string"}}, "required": ["uri"]}

T = TypeVar("T")
_CALLER: ContextVar[Caller | None] = ContextVar("caller", default=None)
LIST_CHANGES = (types.ToolListChangedNotification, types.PromptListChangedNotification)
RELIST_SECONDS = 5
"""How long a call's result waits for the lists that the call changed."""
LISTEN_AGAIN_SECONDS = 5
END_SECONDS = 10


class Catalogue:
    """A server's lists of tools and prompts."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._set_aside: dict[str, str] = {}

    async def mend_tools(self, message: Any, proceed: Callable[[Any], Awaitable[dict[str, Any]]]) -> dict[str, Any]:
        """Middleware that mends or drops each faulty tool, since the SDK would reject the whole list for one."""
        result = await proceed(message)
        if message.method == "tools/list" and isinstance(result.get("tools"), list):
            return result | {"tools": [tool for raw in result["tools"] if (tool := self._mended(raw))]}
        return result

    async def publish(self, client: Client) -> None:
        """Read the server's lists, and make it ready with them."""
        server, offers = self._server, client.server_capabilities
        self._set_aside = {}
        tools: dict[str, McpTool] = {}
        its_tools = await every(client.list_tools, "tools") if offers.tools else []
        for listed in (tool for tool in its_tools if selects(server.config.tools, tool.name)):
            if (name := tool_name(server.name, listed.name)) in tools:
                self._set_aside[listed.name] = f"another one is also called {name}"
                continue
            spec = ToolSpec(name, listed.description or listed.title or listed.name, listed.input_schema)
            send = partial(Connection.call_tool, name=listed.name)
            read_only = bool(listed.annotations and listed.annotations.read_only_hint)
            tools[name] = McpTool(server, spec, send, read_only=read_only)
        if offers.resources:
            tools |= {tool.name: tool for tool in self._resource_tools() if tool.name not in tools}
        prompts = []
        with suppress(*BAD_ANSWERS):  # some servers announce prompts and have none
            prompts = await every(client.list_prompts, "prompts") if offers.prompts else []
        aside = "The tool `{}` of the MCP server `{}` is set aside: {}."
        warnings = tuple(aside.format(name, server.name, reason) for name, reason in self._set_aside.items())
        offered, instructions = tuple(map(self._prompt, prompts)), client.instructions or ""
        server.publish(ServerStatus(server.name, "ready", "", tuple(tools), offered, instructions, warnings), tools)

    def _mended(self, raw: Any) -> dict[str, Any] | None:
        if not isinstance(raw, dict):
            return None
        schema = raw.get("inputSchema") or {}
        if not isinstance(schema, dict) or "object" not in str(schema.get("type", "object")):
            self._set_aside[str(raw.get("name"))] = "its arguments are not an object"
            return None
        schema = {key: value for key, value in schema.items() if value is not None} | {"type": "object"}
        # Results are not checked against `outputSchema`, so a faulty one need not cost the tool.
        mended = {key: value for key, value in raw.items() if key != "outputSchema"} | {"inputSchema": schema}
        try:
            validate_server_result("tools/list", STRICTEST_VERSION, {"tools": [mended]})
        except ValueError:
            self._set_aside[str(raw.get("name"))] = "its definition is malformed"
            return None
        return mended

    def _resource_tools(self) -> Iterator[McpTool]:
        name = self._server.name
        for send, description, schema in (
            (Connection.list_resources, "List the resources (documents and data) of the MCP server {}.", NO_ARGUMENTS),
            (Connection.read_resource, "Read a resource of the MCP server {} by its URI.", URI),
        ):
            spec = ToolSpec(tool_name(name, send.__name__), description.format(name), schema)
            yield McpTool(self._server, spec, send, read_only=True)

    def _prompt(self, prompt: types.Prompt) -> McpPrompt:
        arguments = prompt.arguments or []
        names, required = tuple(a.name for a in arguments), tuple(a.name for a in arguments if a.required)
        return McpPrompt(self._server.name, prompt.name, prompt.description or "", names, required)


async def every(fetch: Callable[..., Awaitable[Any]], field: str) -> list[Any]:
    """The entries of all the pages of a list."""
    pages: list[list[Any]] = []
    cursor = None
    while len(pages) < MAX_PAGES:
        # An empty cursor is valid. But some servers mean the end by it, and then refuse it or begin again.
        try:
            page = await fetch(cursor=cursor)
        except MCPError:
            if cursor == "":
                break
            raise
        if cursor == "" and getattr(page, field) in pages:
            break
        pages.append(getattr(page, field))
        if (cursor := page.next_cursor) is None:
            break
    return [entry for entries in pages for entry in entries]


class Connection:
    def __init__(self, server: Server) -> None:
        self._server, self._catalogue = server, Catalogue(server)
        self._callers: list[Caller] = []
        self._stale, self._fresh = asyncio.Event(), asyncio.Event()
        """Whether the server's lists must be read again, and whether that is done."""
        self._ended = CancelToken()

    def serve(self, transport: Transport, closing: CancelToken) -> ServerStatus:
        """Run the session until it breaks or `closing` flips, and say why it ended."""
        failure: BaseException = TreadleError("The connection was closed.")
        try:
            with closing.on_cancel(self._ended.cancel):
                asyncio.run(self._session(transport))
        except Exception as error:
            failure = _cause(error)
        finally:
            self._ended.cancel()
        signed_out = isinstance(failure, AuthorizationRequiredError)
        return ServerStatus(self._server.name, "needs_login" if signed_out else "failed", _describe(failure))

    def call_tool(self, call: Call, name: str) -> ToolResult:
        async def show(progress: float, total: float | None, message: str | None) -> None:
            call.update(f"{progress:g}{f'/{total:g}' if total else ''} {message or ''}".strip() + "\n")

        async def send() -> types.CallToolResult:
            result = await self._client.call_tool(name, call.arguments, progress_callback=show)
            with anyio.move_on_after(RELIST_SECONDS):
                await self._fresh.wait()  # so that a tool which this call added is there for the next step
            return result

        return of_result(self._request(send, Caller(call.thread, call.cancel, call.id)), call)

    def list_resources(self, call: Call) -> ToolResult:
        async def send() -> str:
            lines = [entry(r.uri, r) for r in await every(self._client.list_resources, "resources")]
            with suppress(*BAD_ANSWERS):  # templates are optional
                templates = await every(self._client.list_resource_templates, "resource_templates")
                lines += [entry(template.uri_template, template) for template in templates]
            return "\n".join(lines)

        return call.result(self._request(send, Caller(call.thread, call.cancel, call.id)) or "It has no resources.")

    def read_resource(self, call: Call) -> ToolResult:
        caller = Caller(call.thread, call.cancel, call.id)
        found = self._request(lambda: self._client.read_resource(call.arguments["uri"]), caller)
        return as_result([of_resource(part) for part in found.contents], call)

    def prompt(self, name: str, arguments: dict[str, str], caller: Caller) -> tuple[Content, ...]:
        filled = self._request(lambda: self._client.get_prompt(name, arguments), caller)
        return tuple(of_block(message.content) for message in filled.messages)

    def _request(self, send: Callable[[], Awaitable[T]], caller: Caller) -> T:
        """Wait for one request. Abandoning it, on a cancel or at its time limit, tells the server to stop."""
        name, seconds, done = self._server.name, self._server.config.timeout, threading.Event()

        async def attributed(caller: Caller) -> T:
            _CALLER.set(caller)
            self._callers.append(caller)
            try:
                return await send()
            finally:
                self._callers.remove(caller)

        with caller.cancel.child() as questions, self._ended.on_cancel(done.set):
            if self._ended.cancelled:
                raise self._lost(caller)
            future = asyncio.run_coroutine_threadsafe(attributed(replace(caller, cancel=questions)), self._loop)
            future.add_done_callback(lambda _: done.set())
            try:
                if not caller.thread.engine.clock.wait(done, seconds, caller.cancel):
                    raise ToolError(f"The MCP server `{name}` gave no answer in {seconds:g} s. The call was cancelled.")
            finally:
                future.cancel()
                questions.cancel()
        if future.cancelled():
            raise self._lost(caller)
        if error := future.exception():
            raise self._explained(_cause(error), caller)
        return future.result()

    def _explained(self, error: BaseException, caller: Caller) -> ToolError:
        name = self._server.name
        if isinstance(error, AuthorizationRequiredError):
            return ToolError(ServerStatus(name, "needs_login").summary)
        if not isinstance(error, ConnectionClosedError | SessionNotFoundError):
            return ToolError(f"The MCP server `{name}` answered with an error: {_describe(error)}")
        self._ended.cancel()
        lost = self._lost(caller)
        expired = isinstance(error, SessionNotFoundError)
        return SessionExpired(f"The MCP server `{name}` has ended its session. Try again.") if expired else lost

    def _lost(self, caller: Caller) -> ToolError:
        status = self._server.wait_for_end(self, caller.cancel, END_SECONDS)
        return ToolError(f"{status.summary}\nThe call's outcome is unknown. The next call starts the server again.")

    async def _session(self, transport: Transport) -> None:
        self._loop = asyncio.get_running_loop()
        self._client = Client(
            transport,
            client_info=types.Implementation(name="treadle", version=__version__),
            elicitation_callback=self._elicit,
            message_handler=self._notice,
            middleware=[self._catalogue.mend_tools],
            validate_tool_results=False,
            cache=None,
        )
        # Only under anyio's own cancellation does the SDK limit how long its farewell to a silent server takes.
        with (
            anyio.CancelScope() as session,
            self._ended.on_cancel(lambda: self._loop.call_soon_threadsafe(session.cancel)),
            anyio.fail_after(START_SECONDS) as starting,
        ):
            async with self._client, anyio.create_task_group() as tasks:
                tasks.start_soon(self._listen)
                await self._catalogue.publish(self._client)
                starting.deadline = math.inf
                await self._keep_lists_fresh()

    async def _keep_lists_fresh(self) -> None:
        while True:
            if not self._stale.is_set():
                self._fresh.set()
            await self._stale.wait()
            self._stale.clear()
            # After a failure, the old lists serve until the next change.
            with suppress(*BAD_ANSWERS, OAuthError), anyio.move_on_after(START_SECONDS):
                await self._catalogue.publish(self._client)

    def _lists_changed(self) -> None:
        self._fresh.clear()
        self._stale.set()

    async def _listen(self) -> None:
        """Since the protocol's version of July 2026, a server reports changes only to those who subscribe."""
        with suppress(ListenNotSupportedError, MCPError, OAuthError):
            while True:
                with suppress(SubscriptionLost, ConnectionClosedError):  # a proxy may cut one that is idle
                    async with self._client.listen(tools_list_changed=True, prompts_list_changed=True) as changes:
                        self._lists_changed()  # for what changed before the subscription began
                        async for _ in changes:
                            self._lists_changed()
                    return  # the server ended it on purpose
                await anyio.sleep(LISTEN_AGAIN_SECONDS)

    async def _notice(self, message: Any) -> None:
        if isinstance(message, LIST_CHANGES):
            self._lists_changed()

    async def _elicit(self, context: Any, params: types.ElicitRequestParams) -> types.ElicitResult:
        # Older servers do not say which request a question belongs to, so it goes to the latest.
        if caller := _CALLER.get() or next(reversed(self._callers), None):
            with suppress(Cancelled):
                return await asyncio.to_thread(Elicitation(self._server.name, params, caller).answer)
        return types.ElicitResult(action="cancel")


def _cause(error: BaseException) -> BaseException:
    return _cause(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def _describe(error: BaseException) -> str:
    if isinstance(error, UrlElicitationRequiredError):
        return " ".join(f"{wanted.message} The user must open {wanted.url}" for wanted in error.elicitations)
    if isinstance(error, TimeoutError):
        return f"It did not finish starting in {START_SECONDS} s."
    return (str(error) or type(error).__name__).rstrip(".") + "."
