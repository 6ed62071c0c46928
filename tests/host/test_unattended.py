"""Pauses, and the hook that calls the user back."""

import json
import os
import signal
import threading
from datetime import UTC, datetime, timedelta

import pytest

from treadle.errors import ConfigError, ProviderError
from treadle.host import background
from treadle.kernel.errors import Unreachable
from treadle.limits import pauses
from treadle.testing import shell

from support.project import TREADLE
from support.server import Status

SPENT_TOKENS = {"x-ratelimit-reset-tokens": "1h59m59.5s", "x-ratelimit-remaining-tokens": "0"}


def test_a_usage_limit_pauses_a_thread_within_its_allowance(project, server, threads):
    server.replies(ProviderError("Limit reached.", "quota", 3600), ProviderError("Limit reached.", "quota", 7 * 3600))
    with threads.open() as client:
        next(updates := client.watch())
        client.send("go")
        next(event for _, event in updates if event.type == "retrying")
    status = threads.status(client.id)
    assert status.state == "paused" and "Limit reached." in status.doing

    threads.stop(client.id)

    assert "a wait of 7.0 hours" in threads.wait(threads.start(resume=client.id)).doing


@pytest.mark.parametrize(
    ("error", "headers"),
    [
        ({"type": "usage_limit_reached", "resets_in_seconds": 7200}, {}),
        ({"type": "usage_limit_reached", "resets_at": "EPOCH"}, {}),
        ({}, {"x-ratelimit-reset-requests": "9h", "x-ratelimit-remaining-requests": "5"} | SPENT_TOKENS),
        ({}, {"anthropic-ratelimit-tokens-reset": "DATE", "anthropic-ratelimit-tokens-remaining": "0"}),
        ({}, {"x-ratelimit-reset": "EPOCH000"}),
    ],
)
def test_a_limits_reset_time_is_read_from_the_providers_own_fields(project, server, error, headers):
    then = datetime.now(UTC) + timedelta(hours=2)
    said = json.dumps([{"error": {"message": "Limit", **error}}, headers]).replace("DATE", then.isoformat())
    server.replies(Status(429, *json.loads(said.replace("EPOCH", str(int(then.timestamp()))))))

    assert "a wait of 2.0 hours" in project.treadle("exec", "go").stderr


def test_a_paused_thread_whose_host_died_says_how_to_go_on(project, server, threads, kill):
    server.replies(ProviderError("Limit reached.", "quota", 3600), "done")
    with threads.open() as client:
        next(updates := client.watch())
        client.send("go")
        next(event for _, event in updates if event.type == "retrying")
    kill(client.id)

    listed = project.treadle("ps").stdout

    assert all(part in listed for part in ("interrupted", "It was paused until", f"start --resume {client.id}"))
    assert threads.wait(threads.start(resume=client.id)).text == "done"


def test_stop_ends_a_suspended_host(server, threads):
    with threads.open() as client:
        os.kill(client.view().pid, signal.SIGSTOP)

        threads.stop(client.id)

        assert threads.status(client.id).pid is None


def test_another_model_ends_a_pause_and_the_rest_of_it_is_not_counted(project, server, threads):
    limit = ProviderError("Limit reached.", "quota", 5 * 3600)
    server.replies(limit, limit, "done")
    with threads.open() as client:
        next(updates := client.watch())
        client.send("go")
        for model in ("test/second", "test/third"):
            next(event for _, event in updates if event.type == "retrying")
            threads.start(resume=client.id, model=model)

    assert threads.wait(client.id).text == "done"
    assert [request.body["model"] for request in server.requests] == ["m", "second", "third"]


@pytest.mark.parametrize(("reply", "state"), [("done", "done"), (ProviderError("Out of order."), "failed")])
def test_a_turn_goes_on_once_when_the_other_model_is_quicker_than_the_client(
    server, threads, monkeypatch, reply, state
):
    server.replies(ProviderError("Limit reached.", "quota", 5 * 3600), reply)
    call = background._call

    def slowly(journal, command, *deadline, **arguments):
        result = call(journal, command, *deadline, **arguments)
        call(journal, "wait")
        return result

    with threads.open() as client:
        next(updates := client.watch())
        client.send("go")
        next(event for _, event in updates if event.type == "retrying")
        monkeypatch.setattr(background, "_call", slowly)

        assert threads.start(resume=client.id, model="test/second") == client.id

        assert (threads.status(client.id).state, len(server.requests)) == (state, 2)


@pytest.mark.parametrize(("reply", "state"), [("done", "done"), (ProviderError("Out of order."), "failed")])
def test_a_turn_goes_on_once_when_a_new_host_is_quicker_than_the_client(
    server, threads, kill, monkeypatch, reply, state
):
    server.replies(threading.Event(), "first", reply)
    with threads.open() as client:
        client.send("go")
        server.wait_for(1)
        client.send("and then")
        kill(client.id)
    call = background._call

    def late(journal, command, **arguments):
        call(journal, "wait")
        return call(journal, command, **arguments)

    with monkeypatch.context() as patch:
        patch.setattr(background, "_call", late)
        threads.start(resume=client.id)

    assert (threads.wait(client.id).state, len(server.requests)) == (state, 3)


def test_a_finished_thread_has_no_turn_to_go_on_with(server, threads):
    server.replies("done")
    with threads.open() as client:
        client.send("go")
        threads.wait(client.id)

        with pytest.raises(ConfigError, match="no interrupted turn"):
            threads.start(resume=client.id, model="test/second")


def test_a_hosted_thread_goes_on_after_a_limit_and_a_lost_network(project, model, monkeypatch):
    monkeypatch.setattr(pauses, "MAX_BACKOFF_SECONDS", 0.01)
    lost = Unreachable("No route.", "transient")
    model.replies(shell("true"), lost, lost, ProviderError("Limit.", "quota", 0.01), "done", lost)

    assert project.agent(hosted=True, max_retries=0).thread().run("go").text == "done"
    assert project.agent(hosted=True, max_retries=0).thread().run("a wrong address").stop == "error"


def test_the_hook_hears_once_of_each_prompt_and_ending_and_may_answer(project, server, threads, home):
    hook = f'echo "$TREADLE_STATE: $TREADLE_MESSAGE" >> {home}/heard'
    answer = f'{TREADLE} answer "$TREADLE_THREAD" once; echo $? > {home}/answered'
    server.configure(f"hooks.notify = [{{command = '{hook}'}}, {{matcher = 'waiting', command = '{answer}'}}]")
    server.replies(shell("echo '$(x)'"), "All done.")
    with threads.open(approval="always") as client:
        next(updates := client.watch())
        client.send("go")
        next(event for _, event in updates if event.type == "turn_finished")
    threads.stop(client.id)

    assert (home / "heard").read_text().splitlines() == [
        f"waiting: Thread {client.id} needs approval for shell: echo '$(x)'",
        f"done: Thread {client.id} has finished. All done.",
    ]
    assert (home / "answered").read_text() == "0\n"
