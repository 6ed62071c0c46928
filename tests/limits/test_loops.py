import os
from itertools import count, cycle

import pytest

from treadle import tool
from treadle.events import ToolStarted
from treadle.limits.loops import NUDGE
from treadle.testing import call, shell

from support.hosted import Hosted


@pytest.mark.parametrize("labels", ["a", "ab", "abc"])
def test_a_loop_gets_a_nudge_and_then_a_stop(project, server, labels):
    rounds = cycle(labels)
    server.script = lambda _: call("mark", label=next(rounds))

    result = Hosted(project).run("go")

    assert (result.stop, len(server.requests)) == ("limit", 7 + len(labels))
    assert server.requests[-1].text.count(NUDGE) == 1


def test_waiting_for_a_background_job_takes_one_request(project, server):
    os.mkfifo(gate := project.root / "gate")
    hosted = Hosted(project)
    server.replies(shell("cat gate; exit 7", background=True), call("job", id=1), "done")

    for event in hosted.thread.stream("go"):
        if isinstance(event, ToolStarted) and event.name == "job":
            gate.write_text("released")

    assert len(server.requests) == 3
    assert all(word in server.results[-1] for word in ("released", "7"))


def test_fifty_similar_calls_are_no_loop(project, server):
    server.replies(*(call("mark", label=f"file{number}") for number in range(50)), "done")

    assert Hosted(project).run("go").text == "done"
    assert NUDGE not in server.requests[-1].text


@pytest.mark.parametrize(("report", "stop"), [("{} passed", "end_turn"), ("1 failed in 0.{}s", "limit")])
def test_one_call_is_a_loop_only_if_it_brings_no_news(project, server, report, stop):
    runs = count()

    @tool
    def check() -> str:
        """Run the tests."""
        return report.format(next(runs))

    server.replies(*[call("check")] * 12, "done")

    assert Hosted(project, tools=[check]).run("go").stop == stop
