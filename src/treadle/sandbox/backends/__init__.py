"""One module for each way to enforce the rules."""

import sys
from abc import ABC, abstractmethod
from contextlib import ExitStack

from treadle.sandbox.runner.rules import WRITE, Rules
from treadle.sandbox.runner_client import Runner
from treadle.sandbox.scratch import Caches


def candidates(wanted: str) -> list[str]:
    """The names of the backends to try, best first."""
    if wanted != "auto":
        return [wanted]
    return ["seatbelt"] if sys.platform == "darwin" else ["bubblewrap", "landlock"]


class Backend(ABC):
    """A way to start runners that the operating system confines."""

    name: str
    brokered = False
    """Whether its runners put each connection to Treadle."""
    isolated = False
    """Whether its commands have a loopback and a `/tmp` of their own."""

    def __init__(self, caches: Caches) -> None:
        self._caches = caches
        self._started = False
        self._overlaid: list[str] = []
        """The user's caches over which it lays a writable overlay."""
        self.variables: dict[str, str] = {}
        """What its commands need in their environment. Known once a runner has started."""
        self.at_close = ExitStack()

    def start(self, rules: Rules) -> Runner:
        """Start a runner under `rules`. Raises `SandboxUnavailable`, with the reason, if that does not work here."""
        runner = self._start(Rules(rules.scratch, rules.modes | {self._caches.substitute: WRITE}))
        if not self._started:
            self._started, self.variables = True, self._caches.variables(self._overlaid)
        return runner

    @abstractmethod
    def _start(self, rules: Rules) -> Runner:
        """Start a runner. It may add to `rules`, which are a copy."""
