"""Tells whether a process lives, even in the sandbox. Its id would not: there, ids may be a namespace's own."""

import os
import select

PATIENCE = 30


class Lifeline:
    """A named pipe that a command writes one line to, and keeps open for as long as it runs."""

    def __init__(self, folder, name="lifeline"):
        os.mkfifo(path := folder / name)
        self._pipe = os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0)
        self.hold = f"exec 9>{name}; echo >&9; exec sleep 600"
        """Such a command, to run in `folder`."""
        self.script = f"trap '' TERM HUP; exec 3>{path}; echo >&3; sleep 100"
        """One that runs anywhere, and has to be killed."""
        self.silent_server = {"command": "sh", "args": ["-c", self.script]}

    def started(self):
        return self._next() == b"\n"

    def ended(self):
        return self._next() == b""

    def wait_until_held(self):
        assert self.started()

    def released(self):
        """Whether it has ended already."""
        return self._pipe.read(1) == b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._pipe.close()

    def _next(self):
        return self._pipe.read(1) if select.select([self._pipe], [], [], PATIENCE)[0] else None
