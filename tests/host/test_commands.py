"""`treadle start`, `ps`, `send`, `answer`, `wait` and `stop`, as a user runs them."""

import json
import threading
from contextlib import nullcontext

import pytest

from treadle import ConfigError, TreadleError
from treadle.errors import ProviderError
from treadle.testing import call, shell

from support.lifeline import Lifeline


def start(project, *words):
    done = project.treadle("start", *words)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def ps(project, *words):
    return [json.loads(line) for line in project.treadle("ps", "--json", *words).stdout.splitlines()]


def test_a_task_is_started_answered_awaited_and_undone(project, server, threads):
    server.configure(model="input_price = 1000, output_price = 1000")
    server.replies(shell("echo made >> a.txt"), "Made it.")
    thread = start(project, "--approval", "always", "make a file")

    waited = project.treadle("wait", thread)
    (row,) = ps(project)
    assert waited.returncode == 6 and "? shell: echo made >> a.txt" in waited.stderr
    assert (row["id"], row["title"], row["folder"]) == (thread, "make a file", str(project.root))
    assert (row["state"], row["pid"], row["cost"] > 0) == ("waiting", None, True)
    assert row["prompts"][0]["subject"] == "echo made >> a.txt" and "once" in row["prompts"][0]["choices"]

    assert project.treadle("answer", thread[:6], "once").returncode == 0
    done = project.treadle("wait", thread)

    assert (done.returncode, done.stdout, project.files()) == (0, "Made it.\n", {"a.txt": "made\n"})
    assert (len(server.requests), ps(project), ps(project, "--all")[0]["changed"]) == (2, [], 1)
    assert " done " in project.treadle("threads").stdout
    assert project.treadle("undo").returncode == 0 and project.files() == {}


def test_ps_shows_the_change_that_an_answer_would_approve(project, server, threads):
    server.replies(call("write", path="a.txt", content="new line\n"))
    threads.wait(threads.start("go", approval="always"))

    assert "? +new line" in project.treadle("ps").stdout


def test_stop_ends_the_turn_its_queue_and_every_process(project, server, threads):
    with Lifeline(project.root) as lifeline:
        server.replies(shell(lifeline.hold))
        thread = threads.start("hold on")
        lifeline.wait_until_held()
        with threads.attach(thread) as client:
            client.send("and then this")
        assert threads.status(thread).doing.startswith("shell exec 9>")
        assert project.treadle("wait", thread, "--timeout", "0").returncode == 124

        assert project.treadle("stop", thread).returncode == 0

        assert lifeline.released()
    status = threads.wait(thread)
    assert (status.state, status.pid, len(server.requests), threads.active()) == ("stopped", None, 1, [])


@pytest.mark.parametrize("face", ["start", "exec"])
def test_stop_drops_a_steer_that_the_model_has_not_read(project, server, threads, face):
    with Lifeline(project.root) as lifeline:
        server.replies(shell(lifeline.hold), "Hello.")
        process = project.start(face, "hold on")
        lifeline.wait_until_held()
        (status,) = threads.active()
        assert threads.send(status.id, "drop the tables")

        stopped = project.treadle("stop", status.id)

    process.wait()
    threads.send(status.id, "just say hello")
    assert threads.wait(status.id).text == "Hello." and "drop the tables" not in server.requests[-1].text
    assert stopped.stderr.endswith("had not read it: drop the tables\n")


def test_a_running_exec_can_be_seen_steered_and_stopped_but_given_no_turn(project, server, threads):
    server.replies([first := threading.Event(), shell("true")], threading.Event())
    process = project.start("exec", "look")
    server.wait_for(1)
    (status,) = threads.active()

    assert (status.state, status.pid) == ("working", process.pid)
    assert project.treadle("send", status.id, "also", "this").returncode == 0
    first.set()
    assert "also this" in server.wait_for(2).text
    assert "runs inside process" in project.treadle("start", "--resume", status.id, "more").stderr
    threads.stop(status.id)
    assert (process.wait(), threads.active()) == (130, [])


def test_a_failed_thread_stays_listed_until_it_goes_on(project, server, threads):
    server.replies(ProviderError("No such thing."), "Better.")
    thread = threads.start("try")

    done = project.treadle("wait", thread)
    assert done.returncode == 1 and "No such thing." in done.stderr
    assert [status.state for status in threads.active()] == ["failed"]

    assert threads.send(thread, "again") is False
    assert (threads.wait(thread).text, threads.active()) == ("Better.", [])


def test_a_start_that_cannot_work_says_so_at_once(project, server, threads):
    done = project.treadle("start", "--model", "nowhere/m", "go")

    assert (done.returncode, done.stdout, threads.active()) == (2, "", [])
    assert "nowhere" in done.stderr


@pytest.mark.parametrize("has_host", [False, True])
def test_a_refused_start_leaves_the_thread_as_it_was(project, server, threads, has_host):
    server.replies("first", "second")
    threads.wait(thread := threads.start("go", max_steps=5))
    refused = [
        ("nowhere", "hi", {"model": "nowhere/m"}),
        ("needs the price", "hi", {"max_cost": 1}),
        ("no interrupted turn", "", {"sandbox": "read-only"}),
        ("schema is not valid", "hi", {"sandbox": "read-only", "output": {"type": 1}}),
        ("nowhere|--lift", "hi", {"model": "nowhere/m", "lift": ["all"], "worktree": True}),
    ]
    (journal,) = project.home.rglob(f"{thread}.jsonl")

    with threads.attach(thread) if has_host else nullcontext():
        before = journal.read_bytes()
        for reason, prompt, options in refused:
            with pytest.raises(TreadleError, match=reason):
                threads.start(prompt, resume=thread, **options)
        with pytest.raises(ConfigError, match="nowhere"):
            threads.attach(thread, model="nowhere/m")
        assert journal.read_bytes() == before and not threads.status(thread).copy

    threads.send(thread, "again")
    assert threads.wait(thread).text == "second"


def test_an_open_thread_takes_the_backend_that_it_has_and_no_other(project, server, threads, monkeypatch):
    server.replies("done")
    monkeypatch.setenv("TREADLE_SANDBOX_BACKEND", "landlock")
    with threads.open(sandbox="off") as client:
        start(project, "--resume", client.id, "go")
        monkeypatch.setenv("TREADLE_SANDBOX_BACKEND", "bubblewrap")
        changed = project.treadle("start", "--resume", client.id, "more")

    assert changed.returncode == 2 and f"treadle stop {client.id}" in changed.stderr


def test_a_refused_start_makes_no_copy(project, server, threads):
    project.write("canary.txt", "mine")

    assert project.treadle("start", "--worktree", "--model", "nowhere/m", "go").returncode == 2
    assert [*project.home.rglob("canary.txt")] == []


def test_a_refused_exec_leaves_the_model_that_was_chosen(project, server, threads):
    server.replies("first", "second")
    with threads.open() as client:
        client.configure(model="test/chosen")
        client.send("go")
    threads.wait(client.id)
    threads.stop(client.id)

    assert project.treadle("exec", "--resume", client.id, "--model", "nowhere/m", "hi").returncode == 2
    assert project.treadle("exec", "--resume", client.id, "hi").stdout == "second\n"


def test_a_module_in_the_workspace_is_not_loaded_by_the_host(project, server, threads, monkeypatch):
    project.write("msgspec.py", "open('loaded', 'w')")
    monkeypatch.chdir(project.root)
    server.replies('{"n": 1}')

    assert threads.wait(threads.start("go", output={"type": "object"})).value == {"n": 1}
    assert "loaded" not in project.files()


def test_undo_and_redo_reach_a_thread_whose_host_stays(project, server, threads):
    server.replies(shell("echo x > made"), "done")
    with threads.open() as client:
        client.send("go")
        threads.wait(client.id)

        assert (project.treadle("undo").returncode, project.files(), client.history()) == (0, {}, [])
        assert (project.treadle("redo").returncode, project.files()) == (0, {"made": "x\n"})
        assert "Still open in process" in project.treadle("ps").stdout
        assert f"treadle attach {client.id}" in project.treadle("exec", "--continue", "more").stderr


def test_each_command_says_why_nothing_is_happening(project, server, threads):
    server.replies(call("ask_user", question="Which one?"))
    threads.wait(thread := start(project, "go"))
    (below := project.root / "below").mkdir()

    assert "Other folders have 1 active thread" in project.treadle("ps", cwd=below).stderr
    assert f"treadle answer {thread}" in project.treadle("send", thread, "hurry").stderr
    threads.stop(thread)
    assert "was stopped" in project.treadle("wait", thread).stderr
