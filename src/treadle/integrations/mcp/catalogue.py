"""Lists what a server offers, and sets aside the tools that cannot be used."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import mcp_types as types
from mcp import Client, MCPError
from mcp_types.methods import validate_server_result

from treadle.integrations.mcp.tools import McpPrompt, McpTool, ServerStatus, tool_name
from treadle.kernel.messages import ToolResult
from treadle.kernel.provider import ToolSpec
from treadle.runtime.tool import Call, Tool

if TYPE_CHECKING:
    from treadle.integrations.mcp.connection import Connection
    from treadle.integrations.mcp.server import Server

MAX_PAGES = 200
BAD_ANSWERS = MCPError, ValueError
"""An error, or a result that the SDK finds malformed."""
STRICTEST_VERSION = "2025-11-25"
URI = {"type": "object", "properties": {"uri": {"type": "string"}}, "required": ["uri"]}


class Catalogue:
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
        tools = await self._own_tools(client) if offers.tools else {}
        if offers.resources:
            tools |= {name: tool for name, tool in self._resource_tools().items() if name not in tools}
        prompts = []
        with suppress(*BAD_ANSWERS):  # some servers announce prompts and have none
            prompts = await every(client.list_prompts, "prompts") if offers.prompts else []
        warnings = tuple(
            f"The tool `{name}` of the MCP server `{server.name}` is set aside: {reason}."
            for name, reason in self._set_aside.items()
        )
        offered = tuple(map(self._prompt, prompts))
        server.publish(
            ServerStatus(server.name, "ready", "", tuple(tools), offered, client.instructions or "", warnings), tools
        )

    async def _own_tools(self, client: Client) -> dict[str, Tool]:
        tools: dict[str, Tool] = {}
        for listed in await every(client.list_tools, "tools"):
            if (name := tool_name(self._server.name, listed.name)) in tools:
                self._set_aside[listed.name] = f"another one is also called {name}"
                continue
            spec = ToolSpec(name, listed.description or listed.title or listed.name, listed.input_schema)
            read_only = bool(listed.annotations and listed.annotations.read_only_hint)
            tools[name] = McpTool(self._server, spec, partial(_call, listed.name), read_only=read_only)
        return tools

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

    def _resource_tools(self) -> dict[str, Tool]:
        server = self._server
        listing = ToolSpec(
            tool_name(server.name, "list_resources"),
            f"List the resources (documents and data) of the MCP server {server.name}.",
            {"type": "object", "properties": {}},
        )
        reading = ToolSpec(
            tool_name(server.name, "read_resource"), f"Read a resource of the MCP server {server.name} by its URI.", URI
        )
        return {
            listing.name: McpTool(server, listing, lambda live, call: live.list_resources(call), read_only=True),
            reading.name: McpTool(server, reading, lambda live, call: live.read_resource(call), read_only=True),
        }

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


def _call(remote_name: str, connection: Connection, call: Call) -> ToolResult:
    return connection.call_tool(remote_name, call)
