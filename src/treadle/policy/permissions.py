from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from treadle.kernel.messages import Diff
from treadle.kernel.tool import Call
from treadle.scope import Feature


class Grant(Struct, frozen=True):
    """A remembered answer."""

    rule: str
    reach: Literal["thread", "project", "always"]
    allowed: bool = True


class Permissions(Feature):
    """UNBUILT beyond its interface."""

    def admit_host(self, call: Call, host: str, port: int) -> bool:
        """Whether the call may reach a host. It asks at most once, and a refusal is added to the turn's denials."""
        return False

    def confirm(self, call: Call, reason: str, diffs: Sequence[Diff] = ()) -> None:
        """Ask before a step that may lose work. Unless that is approved, raise a `ToolError` with status `denied`."""

    def grants(self) -> list[Grant]:
        return []

    def revoke(self, grant: Grant) -> None:
        """Forget a remembered answer."""

    def offer_retry(self, call: Call, blocked: object) -> None:
        """The sandbox stopped a call."""

    def hidden(self) -> None:
        """Tells the files that a rule keeps from being read. None if there is no such rule."""
