"""An MCP server over `http` or `sse`, at a URL that does not tell which. It prints the URL, and wants a key."""

import socket
import sys

import uvicorn
from mcp.server.mcpserver import MCPServer
from starlette.responses import Response

server = MCPServer("remote", log_level="ERROR")


@server.tool()
def add(a: int, b: int) -> int:
    return a + b


@server.prompt()
def greet() -> str:
    return "Hello."


app = server.sse_app(sse_path="/mcp") if sys.argv[1] == "sse" else server.streamable_http_app()


async def guarded(scope, receive, send):
    admitted = scope["type"] != "http" or (b"authorization", b"made-up") in scope["headers"]
    await (app if admitted else Response(status_code=403))(scope, receive, send)


listener = socket.create_server(("127.0.0.1", 0))
print(f"http://127.0.0.1:{listener.getsockname()[1]}/mcp", flush=True)
uvicorn.Server(uvicorn.Config(guarded, log_level="error")).run([listener])
