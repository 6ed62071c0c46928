"""The protocol's JSON objects. Unknown fields are passed over, and a field that is left at None is not sent."""

from typing import Any, Literal

from msgspec import Struct, field

CallStatus = Literal["in_progress", "completed", "failed"]
OptionKind = Literal["allow_once", "allow_always", "reject_once", "reject_always"]


class AcpObject(Struct, frozen=True, rename="camel", omit_defaults=True):
    """A JSON object of the protocol."""


class Capabilities:
    """The optional parts of the protocol that a client offers. A malformed one is not offered, as the schema asks."""

    def __init__(self, offered: object = None) -> None:
        def at(group: str, name: str) -> object:
            members = offered.get(group) if isinstance(offered, dict) else None
            return members.get(name) if isinstance(members, dict) else None

        self.buffers = at("fs", "readTextFile") is True
        self.notices = isinstance(at("session", "notices"), dict)
        self.forms = isinstance(at("elicitation", "form"), dict)
        self.terminal_auth = at("auth", "terminal") is True
        self.older_terminal_auth = bool(at("_meta", "terminal-auth"))


class Pair(AcpObject, frozen=True):
    name: str
    value: str


class ClientServer(AcpObject, frozen=True):
    """An MCP server, over stdio, HTTP or SSE."""

    name: str
    type: str | None = None
    command: str | None = None
    args: tuple[str, ...] | None = None
    env: tuple[Pair, ...] | None = None
    url: str | None = None
    headers: tuple[Pair, ...] | None = None


class Place(AcpObject, frozen=True):
    """The folders and MCP servers of a session."""

    cwd: str
    mcp_servers: tuple[ClientServer, ...] | None = None
    additional_directories: tuple[str, ...] | None = None


class TextBlock(AcpObject, frozen=True, tag="text"):
    text: str


class ImageBlock(AcpObject, frozen=True, tag="image"):
    data: bytes
    mime_type: str


class LinkBlock(AcpObject, frozen=True, tag="resource_link"):
    uri: str


class Resource(AcpObject, frozen=True):
    uri: str
    text: str | None = None
    blob: bytes = b""
    mime_type: str | None = None


class ResourceBlock(AcpObject, frozen=True, tag="resource"):
    resource: Resource


Block = TextBlock | ImageBlock | LinkBlock | ResourceBlock


class BlockContent(AcpObject, frozen=True, tag="content"):
    content: TextBlock | ImageBlock


class DiffContent(AcpObject, frozen=True, tag="diff"):
    path: str
    old_text: str | None
    new_text: str


class CallLocation(AcpObject, frozen=True):
    path: str
    line: int | None = None


class Mode(AcpObject, frozen=True):
    id: str
    name: str
    description: str


class Modes(AcpObject, frozen=True):
    current_mode_id: str
    available_modes: list[Mode]


class ConfigValue(AcpObject, frozen=True):
    value: str
    name: str
    description: str | None = None


class ConfigOption(AcpObject, frozen=True, tag="select"):
    id: str
    name: str
    category: str
    current_value: str
    options: list[ConfigValue]


class CallUpdate(AcpObject, frozen=True):
    tool_call_id: str
    status: CallStatus | None = None
    title: str | None = None
    name: str | None = None
    kind: str | None = None
    content: list[BlockContent | DiffContent] | None = None
    locations: list[CallLocation] | None = None
    raw_input: dict[str, Any] | None = None


class PermissionOption(AcpObject, frozen=True):
    option_id: str
    name: str
    kind: OptionKind


class AuthMethod(AcpObject, frozen=True):
    id: str
    name: str
    description: str
    type: Literal["terminal"] | None = None
    args: list[str] | None = None
    meta: dict[str, Any] | None = field(default=None, name="_meta")


class SessionOptions(AcpObject, frozen=True):
    config_options: list[ConfigOption]
    modes: Modes | None = None
    session_id: str | None = None
