"""Carries the SDK's messages to a local program or to a URL."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import anyio
import httpx2
import mcp_types as types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage

from treadle.config.settings import McpServer
from treadle.extensions.mcp.oauth import credentials
from treadle.extensions.mcp.program import Program
from treadle.kernel.errors import TreadleError

if TYPE_CHECKING:
    from treadle.agent import Agent

LARGEST_MESSAGE = 64 << 20
CONNECT_SECONDS = 30


@asynccontextmanager
async def over_stdio(program: Program) -> AsyncIterator[Any]:
    """The SDK's own transport would start the program itself, and it would then outlive a killed Treadle."""
    loop, lines = asyncio.get_running_loop(), asyncio.StreamReader(LARGEST_MESSAGE)
    stdout, stdin = os.fdopen(os.dup(program.stdout), "rb", 0), os.fdopen(os.dup(program.stdin), "wb", 0)
    reading, _ = await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(lines), stdout)
    writing, _ = await loop.connect_write_pipe(asyncio.Protocol, stdin)
    arrivals, incoming = anyio.create_memory_object_stream[SessionMessage | Exception]()
    outgoing, departures = anyio.create_memory_object_stream[SessionMessage]()

    async def read() -> None:
        try:
            while line := await lines.readline():
                with suppress(ValueError):  # many servers log to stdout too
                    message = types.jsonrpc_message_adapter.validate_json(line.decode(errors="replace"), by_name=False)
                    await arrivals.send(SessionMessage(message))
        except ValueError:
            raise TreadleError(f"It sent a message of over {LARGEST_MESSAGE >> 20} MiB.") from None
        raise TreadleError("It exited.")

    async def write() -> None:
        async for sent in departures:
            writing.write(sent.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n")

    try:
        async with arrivals, incoming, outgoing, departures, anyio.create_task_group() as tasks:
            tasks.start_soon(read)
            tasks.start_soon(write)
            yield incoming, outgoing
            tasks.cancel_scope.cancel()
    finally:
        reading.close()
        writing.close()


@asynccontextmanager
async def over_http(server: McpServer, agent: Agent) -> AsyncIterator[Any]:
    """Streamable HTTP, or the older transport if that is asked for or the URL ends in `/sse`."""
    url, headers = server.url or "", server.headers
    has_key = any(name.casefold() == "authorization" for name in headers)
    auth = None if has_key else credentials(url, agent.folders if agent.personal else None)
    if server.transport == "sse" or urlsplit(url).path.rstrip("/").endswith("/sse"):
        async with sse_client(url, headers, CONNECT_SECONDS, auth=auth, max_sse_event_size=LARGEST_MESSAGE) as streams:
            yield streams
        return
    async with (
        httpx2.AsyncClient(headers=headers, auth=auth, timeout=httpx2.Timeout(CONNECT_SECONDS, read=None)) as client,
        streamable_http_client(url, http_client=client, max_sse_event_size=LARGEST_MESSAGE) as streams,
    ):
        yield streams
