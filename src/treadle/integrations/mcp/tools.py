"""An MCP server as the rest of Treadle sees it, without the SDK: its status, its prompts and its tools.

Its tools take the same path as any other call, and each needs approval.
"""

from __future__ import annotations

import re
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal

import msgspec
from msgspec import Struct

from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import ToolError
from treadle.kernel.messages import Arguments, ToolResult
from treadle.kernel.provider import ToolSpec
from treadle.runtime.thread import ThreadContext
from treadle.runtime.tool import Call, Effects, Traits

if TYPE_CHECKING:
    from treadle.integrations.mcp.connection import Connection
    from treadle.integrations.mcp.server import Server

MAX_NAME_CHARS = 64
MAX_SERVER_NAME_CHARS = 32
ServerState = Literal["starting", "ready", "failed", "needs_login", "disabled"]
Send = Callable[["Connection", Call], ToolResult]


class McpPrompt(Struct, frozen=True):
    """A message that a server can write for the user."""

    server: str
    name: str
    description: str = ""
    arguments: tuple[str, ...] = ()
    required: tuple[str, ...] = ()


class ServerStatus(Struct, frozen=True):
    name: str
    state: ServerState
    problem: str = ""
    """Why it is not ready."""
    tools: tuple[str, ...] = ()
    prompts: tuple[McpPrompt, ...] = ()
    instructions: str = ""
    warnings: tuple[str, ...] = ()
    """A warning for each tool that was set aside."""

    @property
    def summary(self) -> str:
        """One sentence for a person or a model."""
        said = {
            "starting": "is still starting.",
            "ready": f"is ready, with {len(self.tools)} {'tool' if len(self.tools) == 1 else 'tools'}.",
            "failed": f"failed: {self.problem}",
            "needs_login": f"needs a sign-in. Run: treadle mcp login {self.name}",
            "disabled": "is disabled.",
        }
        return f"The MCP server `{self.name}` {said[self.state]}"


class Caller(Struct, frozen=True):
    """Who waits for a request, and so gets its progress and its questions."""

    thread: ThreadContext
    cancel: CancelToken
    call_id: str = ""


class SessionExpired(ToolError):
    """A request that the server refused unread, because it no longer knows the session."""


def tool_name(server: str, tool: str) -> str:
    """`mcp__server__tool`, in the form that every provider accepts in a history."""
    return _fitted(f"mcp__{_fitted(server, MAX_SERVER_NAME_CHARS)}__{tool}", MAX_NAME_CHARS)


def _fitted(name: str, longest: int) -> str:
    plain = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    if len(plain) <= longest and name.isascii():
        return plain
    return f"{plain[: longest - 9]}_{zlib.crc32(name.encode(errors='replace')):08x}"


class McpTool:
    def __init__(self, server: Server, spec: ToolSpec, send: Send, *, read_only: bool) -> None:
        self.name, self.spec, self._server, self._send = spec.name, spec, server, send
        # A `path` argument means whatever the server says, not a file of the workspace.
        self.traits = Traits(read_only=read_only, needs_approval=True, deferred=True, effects=lambda _: Effects())

    def validate(self, arguments: Arguments) -> Arguments:
        schema = self.spec.schema
        if problem := schema_problem(arguments, schema):
            # Many models send null for an argument that they mean to leave out.
            arguments = {name: value for name, value in arguments.items() if value is not None}
            if schema_problem(arguments, schema):
                shape = msgspec.json.encode(schema).decode()[:4000]
                raise ToolError(f"Invalid arguments for {self.name}: {problem}. They must fit: {shape}")
        return arguments

    def run(self, call: Call) -> ToolResult:
        with suppress(SessionExpired):
            return self._send(self._server.connection(call.cancel), call)
        return self._send(self._server.connection(call.cancel), call)


def schema_problem(value: Any, schema: dict[str, Any]) -> str:
    """Why the value does not fit, or nothing."""
    from jsonschema import Draft202012Validator, exceptions, validators  # noqa: PLC0415
    from referencing import Registry  # noqa: PLC0415

    try:
        # The empty registry keeps a `$ref` from being fetched.
        validator = validators.validator_for(schema, Draft202012Validator)(schema, registry=Registry())
        error = exceptions.best_match(validator.iter_errors(value))
    except Exception:  # the fault is the schema's, so the server is left to judge the value
        return ""
    return error.message[:300] + (f" at {error.json_path}" if error.absolute_path else "") if error else ""
