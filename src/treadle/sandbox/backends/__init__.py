"""One module for each way to enforce the rules."""

import sys
from typing import Protocol

from treadle.sandbox.runner.rules import Rules
from treadle.sandbox.runner_client import Runner


def candidates(wanted: str) -> list[str]:
    """The backends to try, best first. Each is the class of its name in the module of its name."""
    if wanted != "auto":
        return [wanted]
    return ["seatbelt"] if sys.platform == "darwin" else ["bubblewrap", "landlock"]


class Backend(Protocol):
    name: str
    brokered: bool
    """Whether its runners put each connection to Treadle."""
    isolated: bool
    """Whether its commands have a loopback and a `/tmp` of their own."""

    @property
    def variables(self) -> dict[str, str]:
        """What its commands need in their environment. Known once a runner has started."""

    def complete(self, rules: Rules) -> None:
        """Add the rules that are its own."""

    def start(self, rules: Rules) -> Runner:
        """Raises `SandboxUnavailable`, with the reason, if it does not work here."""

    def close(self) -> None: ...
