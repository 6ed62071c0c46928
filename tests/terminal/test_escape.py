"""Esc stops the work itself, whatever that is."""

import threading

import pytest

from treadle.testing import call, shell

from support.lifeline import Lifeline
from support.server import Status
from support.terminal import ESC, treadle_after


@pytest.mark.parametrize("during", ["a retry wait", "compaction", "a sub-agent"])
def test_esc_closes_the_stream_and_no_request_follows(app, server, project, during):
    held, message = ["so far", threading.Event()], "start"
    if during == "compaction":
        for answer in ("first answer", "second answer"):
            server.replies(f"{'word ' * 2000}\n{answer}")
            app.send("go")
            app.sees(answer)
            app.at_rest()
        message = "/compact"
    replies = {
        "a retry wait": [Status(429, "", {"Retry-After": "200"})],
        "compaction": [held],
        "a sub-agent": [[call("agent", task="look"), shell("touch queued")], held],
    }[during]
    expected = len(server.requests) + len(replies)
    server.replies(*replies)
    app.send(message)
    app.until(lambda: len(server.requests) == expected)

    app.type(ESC)

    app.sees("Cancelled")
    assert during == "a retry wait" or server.requests[-1].abandoned.wait(30)
    assert (len(server.requests), project.files()) == (expected, {})


def test_esc_reaches_the_turn_of_a_command_that_has_not_returned_yet(launch, server):
    lingers = "from treadle.frontends.terminal.commands import table; run = table.run\n"
    lingers += "table.run = lambda context, *a, **k: (run(context, *a, **k), context.cancel.sleep(600))"
    server.replies(["so far", threading.Event()])
    app = launch(command=treadle_after(lingers))
    app.send("/init")
    app.sees("so far")

    app.type(ESC)

    app.sees("Cancelled")


def test_esc_ends_a_command_and_the_call_behind_it_never_runs(long_grace, launch, server, project):
    app = launch("--ephemeral")
    app.at_rest()
    with Lifeline(project.root) as lifeline:
        server.replies([shell(lifeline.hold), shell("touch queued")])
        app.send("start")
        lifeline.wait_until_held()

        app.type(ESC)

        app.sees("Cancelled")
        assert (lifeline.released(), len(server.requests), project.files()) == (True, 1, {})
