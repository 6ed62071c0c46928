"""Landlock and seccomp. The runner confines itself, so nothing has to be installed."""

import os

from treadle.sandbox.caches import Caches
from treadle.sandbox.runner.rules import READ, SHARED, WRITE, Rules
from treadle.sandbox.runner_client import Launch, Runner

NEWEST_ABI = 6
"""Nothing newer is used: the broker covers Unix sockets and the network on every kernel alike."""
_OWNER_CAPABILITIES = 0b1011  # CHOWN, DAC_OVERRIDE and FOWNER


def capabilities(rules: Rules) -> int:
    """Root gives them all up, unless it could then not write the project, as in a container with a user's files."""
    roots = [path for path in rules.having(WRITE) if os.path.exists(path)]
    return _OWNER_CAPABILITIES if os.geteuid() == 0 and any(os.stat(path).st_uid for path in roots) else 0


class Landlock:
    name = "landlock"
    brokered, isolated = True, False

    def __init__(self, caches: Caches) -> None:
        self._caches = caches
        self.variables = caches.variables(overlaid=[])

    def complete(self, rules: Rules) -> None:
        rules.modes[self._caches.substitute] = WRITE
        for folder in map(os.path.realpath, ("/tmp", "/dev/shm")):
            if rules.mode(folder) == READ and folder not in rules.modes:
                rules.modes[folder] = SHARED
                rules.modes.setdefault(f"{folder}/.git", READ)  # The user's git would obey it anywhere below.

    def start(self, rules: Rules) -> Runner:
        return Runner(Launch(orders=[self.name, str(capabilities(rules)), str(NEWEST_ABI), *rules.words()]))

    def close(self) -> None:
        pass
