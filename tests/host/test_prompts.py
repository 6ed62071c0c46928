"""Prompts and queued messages wait on the disk, whatever becomes of the process."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import pytest

from treadle import Answer, ConfigError, ReplyEnd
from treadle.errors import JournalError, PromptClosedError
from treadle.events import Usage
from treadle.host import ThreadClient
from treadle.journal.file import FileJournal
from treadle.kernel.state import Added
from treadle.testing import call, shell

from support.lifeline import Lifeline
from support.project import TREADLE


def left_waiting(project, model, *calls, **settings):
    """The id of a library thread whose process went away at a prompt."""
    model.replies(calls)
    thread = project.agent(interactive=True, **settings).thread()
    with thread.events() as events:
        thread.send("go")
        next(event for event in events if event.type in ("approval_requested", "question_asked"))
    thread.close(keep_prompts=True)
    return thread.id


def answer_all(thread, *answers):
    with thread.events() as events:
        turn = thread.send()
        prompts = (event for event in events if event.type in ("approval_requested", "question_asked"))
        for answer, prompt in zip(answers, prompts, strict=False):
            thread.answer(prompt.prompt_id, answer)
    return turn.wait()


def test_after_a_kill_an_answer_runs_that_very_call_once_and_the_queue_follows(project, server, threads, kill):
    server.replies([shell("echo a >> log"), shell("echo asked >> log"), shell("echo c >> log")], "First.", "Second.")
    with threads.open(ask=["echo asked"]) as client:
        next(updates := client.watch())
        client.send("go")
        client.send("then this")
        # The prompt may open before the last call has arrived.
        next(event for _, event in updates if event.type == "message_added" and event.message.calls)
        assert threads.wait(client.id).state == "waiting"
        client.steer("by the way")
        kill(client.id)
    assert (threads.status(client.id).state, threads.status(client.id).pid) == ("waiting", None)

    threads.answer(client.id, "once")

    assert threads.wait(client.id).text == "Second."
    assert project.read("log") == "a\nasked\nc\n"
    assert [server.requests[2].text.count(words) for words in ("by the way", "then this")] == [1, 1]
    assert "by the way" in server.requests[1].text and "then this" not in server.requests[1].text


def test_of_two_answers_at_once_the_first_wins(project, server, threads):
    server.replies(shell("echo x >> log"), "done")
    (prompt,) = threads.wait(thread := threads.start("go", approval="always")).prompts

    with ThreadPoolExecutor() as pool:
        tries = [pool.submit(threads.answer, thread, word, prompt_id=prompt.id) for word in ("once", "deny")]

    (late,) = (each for each in tries if each.exception())
    assert isinstance(late.exception(), PromptClosedError)
    assert threads.wait(thread).state == "done"
    assert project.files() == ({"log": "x\n"} if late is tries[1] else {})


def test_the_next_host_goes_on_under_the_same_terms(project, server, threads, home, monkeypatch):
    (extra := home / "extra").mkdir()
    (other := home / "other").mkdir()
    project.write("try.sh", f"echo tried >> log; touch {other}/a")
    server.replies(shell("sh try.sh"), call("ask_user", question="Which?"))
    server.replies(shell(f"touch {extra}/b {other}/c"), "done")
    thread = threads.start("go", writable_roots=[extra])
    monkeypatch.setenv("TREADLE_SANDBOX", "read-only")

    for answer in ("thread", "the blue one"):
        assert (threads.wait(thread).state, threads.status(thread).pid) == ("waiting", None)
        threads.answer(thread, answer)

    assert threads.wait(thread).state == "done"
    assert sorted(path.name for path in (*extra.iterdir(), *other.iterdir())) == ["a", "b", "c"]
    assert project.read("log") == "tried\n" * 2  # the attempt that was blocked, and the one that was approved
    assert server.results[1] == "The user answered: the blue one"


def test_words_deny_a_call_and_the_denial_outlasts_the_host(project, server, threads):
    server.replies(shell("touch a"), shell("touch b"), "done")
    thread = threads.start("go", approval="always")
    for answer in ("use b instead", "once"):
        threads.wait(thread)
        threads.answer(thread, answer)

    assert project.treadle("wait", thread).returncode == 4
    assert "use b instead" in server.results[0] and project.files() == {"b": ""}


def test_temporary_files_last_while_a_call_waits_and_no_longer(project, server, threads, backend):
    server.replies(shell("echo kept > /tmp/treadle-$$; echo /tmp/treadle-$$ > $TMPDIR/name"))
    server.replies(shell("cp $(cat $TMPDIR/name) copy"), shell("cp copy never"))
    thread = threads.start("go", ask=["cp"], sandbox_backend=backend)
    assert threads.wait(thread).pid is None

    threads.answer(thread, "once")

    assert threads.wait(thread).state == "waiting" and project.files() == {"copy": "kept\n"}
    with project.agent().resume(thread) as opened:
        scratch = Path(opened.state.slots["scratch"])
    assert (scratch / "tmp/name").exists()
    threads.stop(thread)
    while scratch.exists():  # its janitor is no child of ours
        os.sched_yield()


def test_an_answer_from_where_the_key_is_missing_fails_and_the_prompt_stays(server, threads, monkeypatch):
    server.replies(shell("true"))
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-for-a-test")
    before = threads.wait(threads.start("go", model="openai/gpt-5", approval="always"))
    monkeypatch.delenv("OPENAI_API_KEY")

    with pytest.raises(ConfigError, match="no key"):
        threads.answer(before.id, "once")

    assert threads.status(before.id).prompts == before.prompts != ()


def test_a_preview_leaves_a_prompt_open_and_an_undo_in_the_library_drops_it(project, server, threads):
    server.replies(shell("touch a"), shell("echo asked > b"))
    thread = threads.wait(threads.start("go", ask=["echo asked"])).id

    assert "a" in project.treadle("undo", "--dry-run").stdout.split()
    assert threads.status(thread).state == "waiting"

    with project.agent().resume(thread) as resumed:
        resumed.undo()
    assert (project.files(), threads.status(thread).prompts, threads.active()) == ({}, (), [])


@pytest.mark.parametrize("words", ["undo", "exec --continue", "exec --continue --sandbox read-only this"])
def test_no_command_drops_a_waiting_call_unasked(project, server, threads, words):
    server.replies(shell("touch made"), "done")
    threads.wait(thread := threads.start("go", approval="always"))

    refused = project.treadle(*words.split())

    assert refused.returncode == 2 and f"treadle answer {thread}" in refused.stderr
    threads.answer(thread, "once")
    assert (threads.wait(thread).text, project.files()) == ("done", {"made": ""})


def test_a_new_host_brings_no_new_budget(server, threads):
    server.script = lambda _: ["done", ReplyEnd(usage=Usage(30_000, 10))]
    thread = threads.start("go", max_tokens=40_000)
    assert threads.wait(thread).state == "done"

    threads.send(thread, "more")

    assert (threads.wait(thread).stop, len(server.requests)) == ("limit", 1)


def test_a_host_stays_for_a_job_and_its_death_ends_that(project, server, threads, kill):
    with Lifeline(project.root) as lifeline:
        server.replies(shell(lifeline.hold, background=True), shell("echo asked"))
        thread = threads.start("go", ask=["echo asked"])
        lifeline.wait_until_held()
        assert threads.wait(thread).pid

        kill(thread)

        assert lifeline.ended()
    threads.stop(thread)
    assert (threads.status(thread).state, threads.active()) == ("stopped", [])


def test_a_killed_turn_is_listed_and_goes_on_when_asked(project, server, threads, kill):
    server.replies(threading.Event(), "done")
    thread = threads.start("go")
    server.wait_for(1)

    kill(thread)

    assert [status.state for status in threads.active()] == [threads.wait(thread).state] == ["interrupted"]
    assert threads.wait(threads.start(resume=thread)).text == "done"


def test_a_service_answers_after_its_own_restart(project, model):
    thread_id = left_waiting(project, model, shell("echo x >> log"), approval="always")
    model.replies("done")
    thread = project.agent(interactive=True).resume(thread_id)
    (prompt,) = thread.prompts

    with pytest.raises(ConfigError, match="Choose from"):
        thread.answer(prompt.prompt_id, "sure")
    result = thread.answer(prompt.prompt_id, Answer("once")).wait()

    assert (result.text, project.files(), thread.state.turns) == ("done", {"log": "x\n"}, 1)
    assert [change.path for change in result.changes] == ["log"]


def test_an_approval_does_not_cover_a_change_other_than_the_one_shown(project, model):
    project.write("a.txt", "one\nold\n")
    edit = call("edit", path="a.txt", old_text="old", new_text="new")
    thread_id = left_waiting(project, model, edit, approval="always")
    project.write("a.txt", "two\nold\n")
    model.replies("done")

    answer_all(project.agent(interactive=True).resume(thread_id), Answer("once"), Answer("deny"))

    assert (project.read("a.txt"), model.results[0].status) == ("two\nold\n", "denied")


def test_a_denial_holds_though_the_rules_have_come_to_allow_the_call(project, model):
    thread_id = left_waiting(project, model, shell("touch a"), approval="always")
    model.replies("done")

    answer_all(project.agent(interactive=True).resume(thread_id, lift="all"), Answer("deny"))

    assert (project.files(), model.results[0].status) == ({}, "denied")


def test_a_new_message_or_a_fork_leaves_the_waiting_call_unrun(project, model):
    thread_id = left_waiting(project, model, shell("touch a"), approval="always")
    agent = project.agent(interactive=True)
    model.replies("done")

    assert agent.resume(agent.threads.fork(thread_id)).prompts == ()
    (thread := agent.resume(thread_id)).run("never mind")

    assert (project.files(), thread.prompts, model.results[0].status) == ({}, (), "cancelled")


def test_a_late_subscriber_sees_the_open_prompt(project, model):
    model.replies(call("ask_user", question="Which?"), "done")
    thread = project.agent(interactive=True).thread()
    with thread.events() as early:
        turn = thread.send("go")
        next(event for event in early if event.type == "question_asked")

    with thread.events() as late:
        next(late).reply.send("this")

    assert (turn.wait().text, model.results[0].output) == ("done", "The user answered: this")


def test_no_sandboxed_command_reaches_a_host_or_answers_a_prompt(project, model, server, threads, backend):
    server.replies(shell("touch a"))
    with threads.open(approval="always") as client:
        client.send("go")
        threads.wait(client.id)
        address = project.home / "sockets" / client.id
        connect = f"{sys.executable} -c \"import socket; socket.socket(1).connect('{address}'); print(6 * 70707)\""
        grants = {"writable_roots": [project.home.parent, address], "sandbox_backend": backend}
        thread = project.agent(**grants).thread()

        result = project.call(
            shell(f"{connect}; TREADLE_HOME={project.home} {TREADLE} answer {client.id} once"), thread=thread
        )

        assert address.is_socket() and result.status != "success" and "424242" not in result.output
        assert "Error" in result.output and "treadle:" in result.output, "both must have been tried"
        assert threads.status(client.id).state == "waiting"


@pytest.mark.parametrize("too_long", ["the prompt", "a steer"])
def test_a_message_that_was_taken_but_did_not_fit_on_the_disk_comes_in_the_next_turn(project, model, too_long):
    append, client = FileJournal.append, ThreadClient.of(thread := project.agent(hosted=True).thread())

    def all_but_that(journal, record, **options):
        if isinstance(record, Added) and record.message.text == too_long:
            raise JournalError("The disk is full.")
        append(journal, record, **options)

    def finished(*words):
        with thread.events() as events:
            client.send(*words)
            return next(event for event in events if event.type == "turn_finished")

    model.replies(lambda _: client.steer("a steer") or "Thinking.", "done")
    with patch.object(FileJournal, "append", all_but_that):
        assert finished("the prompt").stop == "error"

    assert finished().text == "done"
    assert [message.text for message in model.requests[-1].messages].count(too_long) == 1
