from urllib.parse import urlsplit

import pytest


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
