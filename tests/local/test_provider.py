import os
import sys

import pytest

from treadle import TextDelta
from treadle.events import Preparing
from treadle.models.local import provider

from support import engine


@pytest.fixture
def agent(project, monkeypatch):
    monkeypatch.setattr(provider, "ENGINE", (sys.executable, "-P", engine.__file__))
    monkeypatch.setattr(provider, "require_extra", lambda: None)
    return project.agent(model="local")


def test_progress_is_shown_and_a_call_runs_under_the_minimal_profile(agent):
    thread = agent.thread()

    events = list(thread.stream('<tool_call>\n{"name": "shell", "arguments": {"command": "echo ran"}}\n</tool_call>'))

    assert [event.message for event in events if isinstance(event, Preparing)] == ["Downloading"]
    assert events[-1].text.strip() == "ran"
    assert thread.profile == "minimal"


def test_a_cancelled_reply_leaves_the_model_loaded_and_nothing_behind(agent):
    thread = agent.thread()
    pid = thread.run("pid").text

    for event in thread.stream("ramble"):
        if isinstance(event, TextDelta):
            thread.cancel()

    assert event.stop == "cancelled"
    assert thread.run("pid").text == pid


def test_a_crash_is_reported_with_the_end_of_its_log_and_the_engine_starts_again(agent):
    thread = agent.thread()

    error = thread.run("crash").error

    assert "code 7" in error and "out of memory" in error
    assert thread.run("hello").text == "hello"


def test_a_failed_request_costs_only_itself(agent):
    thread = agent.thread()

    assert "the template failed" in thread.run("fail").error
    assert thread.run("hello").text == "hello"


def test_a_thread_that_waits_for_the_engine_can_be_cancelled(agent):
    first, second = agent.thread(), agent.thread()
    rambling = first.stream("ramble")
    next(event for event in rambling if isinstance(event, TextDelta))

    for event in second.stream("hello"):
        if getattr(event, "status", None) == "thinking":
            second.cancel()

    assert event.stop == "cancelled"
    first.cancel()
    assert list(rambling)[-1].stop == "cancelled"


def test_the_engine_ends_with_the_agent_even_while_it_is_busy(project, agent):
    os.mkfifo(project.root / "lifeline")
    agent.thread().send("hang")

    with open(project.root / "lifeline") as lifeline:
        agent.close()
        assert lifeline.read() == ""
