"""A project's sandbox, used directly or through the model."""

import shlex
import socket
import sys
import threading
from functools import cached_property

import pytest

from benchmarks.harness.loopback import LoopbackServer, QuietHandler
from treadle.base.access import SandboxUnavailable
from treadle.kernel.events import Answer
from treadle.runtime.sandbox import ThreadSandbox
from treadle.sandbox.runner_client import ready
from treadle.testing import shell

PATIENCE = 60


def python(code):
    return shlex.join([sys.executable, "-I", "-S", "-c", code])


def sandboxed(thread):
    """The thread, with its sandbox running. The test is skipped where that sandbox does not work."""
    try:
        thread.feature(ThreadSandbox).open().require()
    except SandboxUnavailable as error:
        pytest.skip(str(error))
    return thread


class Box:
    """Set `settings` and `answer` before the first command."""

    def __init__(self, project, backend):
        self.project = project
        self.backend = backend
        self.settings = {"sandbox_backend": backend}
        self.answer = "deny"
        self.prompts = []

    @cached_property
    def thread(self):
        return sandboxed(self.project.agent(on_approval=self._asked, **self.settings).thread())

    @property
    def sandbox(self):
        return self.thread.feature(ThreadSandbox).open()

    def run(self, command, input=b"", **options):
        return self.sandbox.spawn(command, stdin=bool(input), **options).finish(timeout=PATIENCE, input=input)

    def out(self, command, **options):
        finished = self.run(command, **options)
        assert finished.code == 0, finished.text
        return finished.text

    def blocked(self, command, **options):
        """Why a command that must fail did."""
        process = self.sandbox.spawn(command, **options)
        finished = process.finish(timeout=PATIENCE)
        assert finished.code, finished.text
        return self.sandbox.explain(process, finished.text).blocked

    def call(self, *calls):
        return self.project.call(*calls, thread=self.thread)

    def shell(self, command, **arguments):
        return self.call(shell(command, **arguments))

    def _asked(self, request):
        self.prompts.append(request)
        return Answer(self.answer)


def first_line(process):
    data = b""
    for piece in process.output(timeout=PATIENCE):
        if b"\n" in (data := data + piece):
            break
    return data.decode().strip()


def was_reached(listener):
    return bool(ready([listener.fileno()], 0))


class Site(LoopbackServer):
    """A web server on the user's loopback. It serves `pages`, and `hello` for any other path."""

    def __init__(self):
        super().__init__(_Page)
        self.port = self.server_port
        self.pages = {}
        self.requests = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Page(QuietHandler):
    def do_GET(self):
        self.server.requests.append((self.path, dict(self.headers)))
        kind, body = self.server.pages.get(self.path, ("text/plain", b"hello"))
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def resolve_to_loopback(monkeypatch):
    """Make every name that Treadle looks up mean this machine."""
    real = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *rest, **more: real("127.0.0.1", *rest, **more))
