"""Work that goes on beside or after a turn: ports, jobs that wake the model, and sub-agents in the background."""

import os
import socket
import sys
import threading
import urllib.request
from types import SimpleNamespace

import pytest

from treadle.testing import call, shell

SERVE = f"{sys.executable} -m http.server -b 127.0.0.1"


@pytest.fixture
def gate(project):
    """A job's command, which ends when the test calls `gate.open()`."""
    os.mkfifo(fifo := project.root / "gate")
    return SimpleNamespace(command="cat gate; exit 3", open=lambda: fifo.write_text("opened"))


@pytest.mark.skipif(sys.platform != "linux", reason="Seatbelt shares the user's ports")
def test_two_threads_listen_on_one_port_and_each_reaches_its_own(project, server, threads, backend):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    places = {}
    for name in ("first", "second"):
        serve = shell(f"echo {name} > who; mkfifo up; {SERVE} {port} > up & head -1 up")
        server.replies(serve, shell(f"curl -sS localhost:{port}/who"), "Up.")
        status = threads.wait(threads.start("serve", worktree=True, sandbox_backend=backend))
        assert server.results[-1].strip() == name
        places[name] = status.ports[port]

    assert places["first"] == port
    for name, outside in places.items():
        assert urllib.request.urlopen(f"http://127.0.0.1:{outside}/who").read().decode() == f"{name}\n"
    assert f"port {port}: http://localhost:{places['second']}" in project.treadle("ps").stdout


def await_job(server, threads, gate):
    server.replies(call("shell", command=gate.command, background=True), call("job", id=1, action="wake"), "Later.")
    with threads.open() as client:
        next(updates := client.watch())
        client.send("go")
        next(event for _, event in updates if event.type == "turn_finished")
    return client.id


def test_an_awaited_job_wakes_the_model_and_the_thread_counts_as_working_till_then(server, threads, gate):
    status = threads.wait(thread := await_job(server, threads, gate), timeout=0)
    assert (status.state, status.doing) == ("working", "waiting for job 1 (cat gate; exit 3)")
    server.replies("It failed.")

    gate.open()

    assert threads.wait(thread).text == "It failed." and "Job 1 has ended: exit code 3" in server.requests[-1].text


def test_a_thread_that_loses_an_awaited_job_is_interrupted_and_one_that_is_stopped_is_not(server, threads, gate, kill):
    kill(lost := await_job(server, threads, gate))
    threads.stop(stopped := await_job(server, threads, gate))
    assert (threads.status(lost).state, threads.status(stopped).state) == ("interrupted", "done")

    server.replies("Again.")

    assert threads.wait(threads.start(resume=lost)).text == "Again." and "waiting for" in server.requests[-1].text


def test_any_other_job_that_ends_calls_the_user_back_and_starts_no_turn(server, threads, gate, home):
    server.configure(f"hooks.notify = [{{matcher = 'failed', command = 'echo $TREADLE_MESSAGE > {home}/heard'}}]")
    server.replies(call("shell", command=gate.command, background=True), "Started.")
    with threads.attach(threads.wait(threads.start("go")).id) as client:
        next(updates := client.watch())

        gate.open()

        next(event for _, event in updates if event.type == "job_changed")
    threads.stop(client.id)
    assert "has ended (exit code 3)" in (home / "heard").read_text() and len(server.requests) == 2


def with_background_agent(server, child):
    """The parent starts a sub-agent, works, stops, and then only acknowledges."""
    parent = iter([call("agent", task="the subtask", background=True), shell("touch parents"), "Waiting."])
    server.script = lambda request: next(child) if "Another agent" in request.text else next(parent, "Heard.")


def test_a_turn_goes_on_beside_a_background_agent_takes_input_and_ends_with_its_report(project, server, threads):
    finish = threading.Event()
    with_background_agent(server, iter([shell("touch childs"), [finish, "My report."]]))
    thread = threads.start("go")
    server.wait_for(5)

    assert threads.send(thread, "how is it going?") and "how is it going?" in server.wait_for(6).text
    finish.set()

    assert threads.wait(thread).changed == 2 and "My report." in server.requests[-1].text
    assert project.treadle("undo").returncode == 0 and project.files() == {}


@pytest.mark.parametrize("ending", ["stop", "kill"])
def test_the_model_learns_that_a_background_agent_ended_with_its_turn(server, threads, kill, ending):
    with_background_agent(server, iter([[threading.Event(), "Never."]]))
    thread = threads.start("go")
    server.wait_for(4)

    (threads.stop if ending == "stop" else kill)(thread)

    threads.wait(threads.start("go on", resume=thread))
    assert "It was interrupted, and gave no report" in server.requests[-1].text
