import os
import signal
from contextlib import suppress
from urllib.parse import urlsplit

import pytest

from treadle import Background


class Site:
    """A running `treadle web`."""

    def __init__(self, project, port, options):
        self.process = project.start("web", "--port", port, *options)
        self.address = self.process.stdout.readline().strip()
        assert self.address, self.process.stderr.read()
        self.port, self.secret = urlsplit(self.address).port, self.address.partition("=")[2]
        self.origin = f"http://127.0.0.1:{self.port}"

    def kill(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture
def serve(project, server):
    return lambda port=0, options=("--no-open",): Site(project, port, options)


@pytest.fixture
def threads(project, server):
    """The project's threads in the background. No host outlives the test."""
    yield (background := Background(project.root))
    for status in background.active(everywhere=True):
        if status.pid not in (None, os.getpid()):
            with suppress(ProcessLookupError):
                os.kill(status.pid, signal.SIGKILL)
