"""What Treadle sends to a client. A field that is left at None is not sent."""

from typing import Any, Literal

from msgspec import field

from treadle.frontends.acp.inbound import ImageBlock, Shape, TextBlock

CallStatus = Literal["in_progress", "completed", "failed"]
OptionKind = Literal["allow_once", "allow_always", "reject_once", "reject_always"]


class Shown(Shape, frozen=True, tag="content"):
    content: TextBlock | ImageBlock


class Hunk(Shape, frozen=True, tag="diff"):
    path: str
    old_text: str | None
    new_text: str


class Location(Shape, frozen=True):
    path: str
    line: int | None = None


class PlanEntry(Shape, frozen=True):
    content: str
    status: str
    priority: str


class Hint(Shape, frozen=True):
    hint: str


class CommandInfo(Shape, frozen=True):
    name: str
    description: str
    input: Hint | None = None


class Cost(Shape, frozen=True):
    amount: float
    currency: str


class Mode(Shape, frozen=True):
    id: str
    name: str
    description: str


class Modes(Shape, frozen=True):
    current_mode_id: str
    available_modes: list[Mode]


class MenuItem(Shape, frozen=True):
    value: str
    name: str
    description: str | None = None


class Menu(Shape, frozen=True, tag="select"):
    id: str
    name: str
    category: str
    current_value: str
    options: list[MenuItem]


# Updates


class Update(Shape, frozen=True, tag_field="sessionUpdate"):
    pass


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
    content: list[Shown | Hunk] | None = None
    locations: list[Location] | None = None
    raw_input: dict[str, Any] | None = None


class CallStart(CallUpdate, frozen=True, tag="tool_call"):
    pass


class PlanUpdate(Update, frozen=True, tag="plan"):
    entries: list[PlanEntry]


class CommandsUpdate(Update, frozen=True, tag="available_commands_update"):
    available_commands: list[CommandInfo]


class ModeUpdate(Update, frozen=True, tag="current_mode_update"):
    current_mode_id: str


class MenusUpdate(Update, frozen=True, tag="config_option_update"):
    config_options: list[Menu]


class TitleUpdate(Update, frozen=True, tag="session_info_update"):
    title: str


class UsageUpdate(Update, frozen=True, tag="usage_update"):
    used: int
    size: int
    cost: Cost | None = None


class Notice(Update, frozen=True, tag="notice"):
    severity: str
    title: str


class SessionUpdate(Shape, frozen=True):
    session_id: str
    update: Update


# Requests


class PermissionOption(Shape, frozen=True):
    option_id: str
    name: str
    kind: OptionKind


class AskPermission(Shape, frozen=True):
    session_id: str
    tool_call: dict[str, Any]
    """A `CallUpdate` without its tag."""
    options: list[PermissionOption]


class AskForm(Shape, frozen=True, tag_field="mode", tag="form"):
    session_id: str
    message: str
    requested_schema: dict[str, Any]


class ReadBuffer(Shape, frozen=True):
    session_id: str
    path: str


# Responses


class AuthMethod(Shape, frozen=True):
    id: str
    name: str
    description: str
    type: Literal["terminal"] | None = None
    args: list[str] | None = None
    meta: dict[str, Any] | None = field(default=None, name="_meta")


class Implementation(Shape, frozen=True):
    name: str
    title: str
    version: str


class Initialized(Shape, frozen=True):
    protocol_version: int
    agent_info: Implementation
    agent_capabilities: dict[str, Any]
    auth_methods: list[AuthMethod]


class Opened(Shape, frozen=True):
    config_options: list[Menu]
    modes: Modes | None = None
    session_id: str | None = None


class SessionInfo(Shape, frozen=True):
    session_id: str
    cwd: str
    title: str
    updated_at: str


class Listed(Shape, frozen=True):
    sessions: list[SessionInfo]
    next_cursor: str | None = None


class Stopped(Shape, frozen=True):
    stop_reason: str


class Titled(Shape, frozen=True):
    title: str
