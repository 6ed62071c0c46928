"""An agent may close at any point of a server's start. Each test holds the start at one such point."""

import threading
from importlib import import_module

import pytest

from treadle import Mcp
from treadle.integrations.mcp.server import Servers
from treadle.sandbox.runner_client import Runner

from support.lifeline import Lifeline
from support.mcp import raw_server

PATIENCE = 30


class Hold:
    """Stops the worker that starts the server at a function, until the test lets it go on."""

    def __init__(self, monkeypatch, place):
        module, _, names = place.partition(":")
        kind, _, name = names.rpartition(".")
        owner = import_module(f"treadle.{module}")
        owner = getattr(owner, kind) if kind else owner
        function, self.arrived, self._released = getattr(owner, name), threading.Event(), threading.Event()

        worker = "warm-up" if name in ("status", "start") else "mcp s"

        def held(*arguments, **options):
            greeting = name == "_reply" and not hasattr(arguments[0], "pid")  # which comes before the program starts
            if not greeting and not self.arrived.is_set() and threading.current_thread().name == worker:
                self._worker = threading.current_thread()
                self.arrived.set()
                self._released.wait(PATIENCE)
            return function(*arguments, **options)

        monkeypatch.setattr(owner, name, held)

    def reached(self):
        return self.arrived.wait(PATIENCE)

    def ends_once_released(self):
        self._released.set()
        self._worker.join(PATIENCE)
        return not self._worker.is_alive()


@pytest.fixture
def made(monkeypatch):
    """Every runner and every set of servers."""
    made = []
    for kind in (Runner, Servers):

        def init(self, *arguments, original=kind.__init__):
            original(self, *arguments)
            made.append(self)

        monkeypatch.setattr(kind, "__init__", init)
    return made


def still_open(made):
    return [each for each in made if not (each.closed if isinstance(each, Runner) else each.closing.cancelled)]


@pytest.mark.parametrize(
    "place",
    [
        "integrations.mcp.feature:Mcp.status",
        "integrations.mcp.server:Server.start",
        "integrations.mcp.server:expanded",
        "integrations.mcp.server:scrubbed",
        "sandbox.runner_client:WorkerConnection.ask",
        "sandbox.runner_client:WorkerConnection._reply",
    ],
)
def test_closing_before_the_program_runs_leaves_nothing(project, model, monkeypatch, made, place):
    hold = Hold(monkeypatch, place)
    agent = project.agent(mcp_servers={"s": {"command": "sleep", "args": ["100"]}})
    model.replies(["Hm", hold.arrived, "done"])
    agent.thread().run("go")
    assert hold.reached()

    agent.close()

    assert hold.ends_once_released()
    assert still_open(made) == []


@pytest.mark.parametrize(
    "place",
    [
        "integrations.mcp.connection:Connection.__init__",
        "integrations.mcp.connection:asyncio.run",
        "integrations.mcp.connection:Client",
        "integrations.mcp.transports:asyncio.StreamReaderProtocol",
    ],
)
def test_closing_ends_the_program_though_its_worker_is_still_busy(project, tmp_path, monkeypatch, made, place):
    hold, lifeline = Hold(monkeypatch, place), Lifeline(tmp_path)
    agent = project.agent(mcp_servers={"s": lifeline.silent_server})
    agent.thread().feature(Mcp).status()
    assert hold.reached()
    assert lifeline.started()

    agent.close()

    assert lifeline.ended()
    assert hold.ends_once_released()
    assert still_open(made) == []


def test_a_ready_server_gets_the_end_of_its_input_and_time_to_tidy_up(project, tmp_path, monkeypatch):
    monkeypatch.setattr("treadle.integrations.mcp.server.GOODBYE_SECONDS", PATIENCE)
    agent = project.agent(mcp_servers={"s": raw_server(tmp_path, "echo", env={"FAREWELL": str(tmp_path / "bye")})})
    agent.thread().feature(Mcp).status(wait=PATIENCE)

    agent.close()

    assert (tmp_path / "bye").exists()
