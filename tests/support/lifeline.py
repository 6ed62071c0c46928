"""Tells whether a process in the sandbox lives. Its id would not: there, ids may be a namespace's own."""

import os
import select

PATIENCE = 30


class Lifeline:
    """A named pipe that the command `hold` keeps open for as long as it runs."""

    def __init__(self, project, name="lifeline"):
        os.mkfifo(project.root / name)
        self._pipe = os.open(project.root / name, os.O_RDONLY | os.O_NONBLOCK)
        self.hold = f"exec 9>{name}; echo >&9; exec sleep 600"

    def wait_until_held(self):
        assert select.select([self._pipe], [], [], PATIENCE)[0]
        assert os.read(self._pipe, 1) == b"\n"

    def released(self):
        try:
            return os.read(self._pipe, 1) == b""
        except BlockingIOError:
            return False

    def __enter__(self):
        return self

    def __exit__(self, *_):
        os.close(self._pipe)
