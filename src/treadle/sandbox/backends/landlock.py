"""Landlock and seccomp. The runner confines itself, so nothing has to be installed."""

import os

from treadle.sandbox.backends import Backend
from treadle.sandbox.runner.rules import READ, SHARED, SHARED_FOLDERS, WRITE, Rules
from treadle.sandbox.runner_client import Runner

NEWEST_ABI = 6
"""The newest Landlock that is used. The broker covers Unix sockets and the network on every kernel alike."""
_OWNER_CAPABILITIES = 0b1011  # CHOWN, DAC_OVERRIDE and FOWNER


def capabilities(rules: Rules) -> int:
    """The mask of capabilities to keep: none, unless root could then not write a user's project, as in a container."""
    roots = [path for path in rules.having(WRITE) if os.path.exists(path)]
    return _OWNER_CAPABILITIES if os.geteuid() == 0 and any(os.stat(path).st_uid for path in roots) else 0


class Landlock(Backend):
    name = "landlock"
    brokered = True

    def _prefers(self, without_stand_ins: Rules) -> bool:
        return without_stand_ins.kernel_decides_reading()

    def _start(self, rules: Rules) -> Runner:
        for folder in map(os.path.realpath, SHARED_FOLDERS):
            if rules.mode(folder) == READ and folder not in rules.modes:
                rules.modes[folder] = SHARED
                rules.modes.setdefault(f"{folder}/.git", READ)  # The user's git would obey it anywhere below.
        return Runner(jail=[self.name, str(capabilities(rules)), str(NEWEST_ABI), *rules.words()])
