"""One module for each way to enforce the rules."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

from treadle.sandbox.runner.rules import HIDE, WRITE, Rules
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

    def __init__(self, caches: Caches, roots: Sequence[str]) -> None:
        """No program is taken from the `roots`. Even a read-only workspace was writable before."""
        self.caches, self._roots = caches, roots
        self.variables: dict[str, str] = {}
        """What its commands need in their environment. Known once a runner has started."""

    def start(self, rules: Rules, spare: Iterable[str] = ()) -> Runner:
        """Start a runner, or raise `SandboxUnavailable`. It may change `rules` to hide the `spare` stand-ins' files."""
        hidden = dict.fromkeys(spare, HIDE)
        if self._prefers(Rules(rules.scratch, rules.modes | hidden)):
            rules.modes |= hidden
        return self._start(Rules(rules.scratch, rules.modes | {self.caches.substitute: WRITE}))

    def _prefers(self, without_stand_ins: Rules) -> bool:
        return not self.brokered

    def cover(self, runner: Runner, path: str, stand_in: str) -> None:  # noqa: B027 (most rules are fixed at the start)
        """Put a stand-in in a file's place for the commands that are running, if that can be done."""

    def close(self) -> None:  # noqa: B027 (most keep nothing)
        """Free what it keeps from one runner to the next."""

    @abstractmethod
    def _start(self, rules: Rules) -> Runner:
        """Start a runner. It may add to `rules`, which are a copy."""
