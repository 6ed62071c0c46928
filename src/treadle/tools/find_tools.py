"""Deferred tools are found and called through these two, so that the list of tools in a request never changes."""

from typing import Any

from treadle.integrations.mcp.feature import Mcp
from treadle.kernel.tool import Call
from treadle.runtime.function import tool

WAIT_SECONDS = 5


@tool(kind="search", read_only=True, safe=True)
def find_tools(query: str, call: Call, mcp: Mcp) -> str:
    """Search more tools: background jobs, plan, memory, ask_user, fetch a URL, web search, language servers \
(definition, references, rename), recall of past output, MCP servers. Use them with call_tool."""
    from treadle.integrations.tool_search import search

    servers = mcp.status(call.cancel, wait=WAIT_SECONDS)
    return search(query, mcp.scope, servers)


@tool(read_only=True, safe=True)
def call_tool(name: str, arguments: dict[str, Any] | None = None) -> str:
    """Call a tool that find_tools showed."""
    raise AssertionError("The toolbox unwraps this call, so that hooks and rules see the tool that is meant.")
