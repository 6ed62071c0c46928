"""Starts a host's process. It imports next to nothing, so that the host can load while its launcher does."""

import _socket
import os
import sys

START = "import gc; gc.disable(); from treadle.host.__main__ import main; main()"
"""Imports leave no garbage, and looking for it would take a tenth of their time."""


def spawn_host() -> tuple[int, int]:
    """The descriptor of a connection to a new host, and the id of the child that becomes it."""
    near, far = _socket.socketpair()
    try:
        # Without -P, a module in the workspace could stand in for one of Treadle's, outside the sandbox.
        command, actions = [sys.executable, "-P", "-c", START], [(os.POSIX_SPAWN_DUP2, far.fileno(), 0)]
        child = os.posix_spawn(sys.executable, command, os.environ, file_actions=actions)
        return near.detach(), child
    finally:
        far.close()
