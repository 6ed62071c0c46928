"""What a client sends, as far as Treadle reads it. Unknown fields are passed over, as the protocol asks."""

from contextlib import suppress
from typing import Any, Self

from msgspec import Struct, ValidationError, convert, field

from treadle.base.jsonrpc import Id

Offer = dict[str, Any] | None
"""A capability that is offered by being present."""


class Shape(Struct, frozen=True, rename="camel", omit_defaults=True):
    """A JSON object of the protocol."""


class FileAccess(Shape, frozen=True):
    read_text_file: bool | None = None


class AuthOffers(Shape, frozen=True):
    terminal: bool | None = None


class SessionOffers(Shape, frozen=True):
    notices: Offer = None


class ElicitationOffers(Shape, frozen=True):
    form: Offer = None


class Capabilities(Shape, frozen=True):
    fs: FileAccess | None = None
    auth: AuthOffers | None = None
    session: SessionOffers | None = None
    elicitation: ElicitationOffers | None = None
    meta: Offer = field(default=None, name="_meta")

    @classmethod
    def among(cls, offered: object) -> Self:
        """A capability that is malformed counts as not offered, as the schema asks."""
        usable = {}
        for name, value in offered.items() if isinstance(offered, dict) else ():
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


class Initialize(Shape, frozen=True):
    protocol_version: int
    client_capabilities: Any = None


class Authenticate(Shape, frozen=True):
    method_id: str


class Pair(Shape, frozen=True):
    name: str
    value: str


class ClientServer(Shape, frozen=True):
    """An MCP server, over stdio, HTTP or SSE."""

    name: str
    type: str | None = None
    command: str | None = None
    args: tuple[str, ...] | None = None
    env: tuple[Pair, ...] | None = None
    url: str | None = None
    headers: tuple[Pair, ...] | None = None


class Place(Shape, frozen=True):
    """Where a session works, and with what."""

    cwd: str
    mcp_servers: tuple[ClientServer, ...] | None = None
    additional_directories: tuple[str, ...] | None = None


class ListSessions(Shape, frozen=True):
    cwd: str | None = None
    cursor: str | None = None


class AboutRequest(Shape, frozen=True):
    request_id: Id


class AboutSession(Shape, frozen=True):
    session_id: str


class SetTitle(Shape, frozen=True):
    title: str


class SetMode(Shape, frozen=True):
    mode_id: str


class SetOption(Shape, frozen=True):
    config_id: str
    value: str


class TextBlock(Shape, frozen=True, tag="text"):
    text: str


class ImageBlock(Shape, frozen=True, tag="image"):
    data: bytes
    mime_type: str


class LinkBlock(Shape, frozen=True, tag="resource_link"):
    uri: str


class Resource(Shape, frozen=True):
    uri: str
    text: str | None = None
    blob: bytes = b""
    mime_type: str | None = None


class ResourceBlock(Shape, frozen=True, tag="resource"):
    resource: Resource


Block = TextBlock | ImageBlock | LinkBlock | ResourceBlock


class Prompt(Shape, frozen=True):
    prompt: tuple[Block, ...]


class Outcome(Shape, frozen=True):
    outcome: str
    option_id: str | None = None


class PermissionAnswer(Shape, frozen=True):
    outcome: Outcome


class FormAnswer(Shape, frozen=True):
    action: str
    content: dict[str, str | None] | None = None


class BufferText(Shape, frozen=True):
    content: str
