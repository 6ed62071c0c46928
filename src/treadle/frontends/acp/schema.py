"""The protocol's JSON objects. Unknown fields are passed over, and a field that is left at None is not sent."""

from contextlib import suppress
from typing import Any, Literal, Self

from msgspec import Struct, ValidationError, convert, field

Offer = dict[str, Any] | None
"""A capability that is offered by being present."""
CallStatus = Literal["in_progress", "completed", "failed"]
OptionKind = Literal["allow_once", "allow_always", "reject_once", "reject_always"]


class AcpObject(Struct, frozen=True, rename="camel", omit_defaults=True):
    """A JSON object of the protocol."""


class FileAccess(AcpObject, frozen=True):
    read_text_file: bool | None = None


class AuthOffers(AcpObject, frozen=True):
    terminal: bool | None = None


class SessionOffers(AcpObject, frozen=True):
    notices: Offer = None


class ElicitationOffers(AcpObject, frozen=True):
    form: Offer = None


class Capabilities(AcpObject, frozen=True):
    fs: FileAccess | None = None
    auth: AuthOffers | None = None
    session: SessionOffers | None = None
    elicitation: ElicitationOffers | None = None
    meta: Offer = field(default=None, name="_meta")

    @classmethod
    def among(cls, offered: object) -> Self:
        """The capabilities in `offered`. One that is malformed counts as not offered, as the schema asks."""
        if not isinstance(offered, dict):
            return cls()
        usable = {}
        for name, value in offered.items():
            with suppress(ValidationError):
                convert({name: value}, cls)
                usable[name] = value
        return convert(usable, cls)

    @property
    def buffers(self) -> bool:
        return bool(self.fs and self.fs.read_text_file)

    @property
    def notices(self) -> bool:
        return bool(self.session and self.session.notices is not None)

    @property
    def forms(self) -> bool:
        return bool(self.elicitation and self.elicitation.form is not None)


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


class Outcome(AcpObject, frozen=True):
    outcome: str
    option_id: str | None = None


class PermissionAnswer(AcpObject, frozen=True):
    outcome: Outcome


class FormAnswer(AcpObject, frozen=True):
    action: str
    content: dict[str, str | None] | None = None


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


class Update(AcpObject, frozen=True, tag_field="sessionUpdate"):
    """The content of a `session/update` notification."""


class UserChunk(Update, frozen=True, tag="user_message_chunk"):
    content: TextBlock | ImageBlock


class AgentChunk(Update, frozen=True, tag="agent_message_chunk"):
    content: TextBlock


class ThoughtChunk(Update, frozen=True, tag="agent_thought_chunk"):
    content: TextBlock


class CallUpdate(Update, frozen=True, tag="tool_call_update"):
    tool_call_id: str
    status: CallStatus | None = None
    title: str | None = None
    name: str | None = None
    kind: str | None = None
    content: list[BlockContent | DiffContent] | None = None
    locations: list[CallLocation] | None = None
    raw_input: dict[str, Any] | None = None


class CallStart(CallUpdate, frozen=True, tag="tool_call"):
    """The first update of a call."""


class PlanUpdate(Update, frozen=True, tag="plan"):
    entries: list[dict[str, str]]


class CommandsUpdate(Update, frozen=True, tag="available_commands_update"):
    available_commands: list[dict[str, object]]


class ModeUpdate(Update, frozen=True, tag="current_mode_update"):
    current_mode_id: str


class ConfigUpdate(Update, frozen=True, tag="config_option_update"):
    config_options: list[ConfigOption]


class TitleUpdate(Update, frozen=True, tag="session_info_update"):
    title: str


class UsageUpdate(Update, frozen=True, tag="usage_update"):
    used: int
    size: int
    cost: dict[str, object] | None = None


class Notice(Update, frozen=True, tag="notice"):
    severity: str
    title: str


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
