"""An editor as one more client of a thread that runs in the background."""

import os
import signal
import threading

import pytest

from treadle import Background
from treadle.testing import call, shell

from support.editor import PATIENCE, selected


@pytest.fixture
def threads(project, server):
    yield (threads := Background(project.root))
    for status in threads.active():
        threads.stop(status.id)


def test_a_running_thread_is_followed_and_steered_and_outlives_the_editor(threads, editor, server):
    first, second = threading.Event(), threading.Event()
    server.replies(shell("echo one"), ["so far", first, shell("echo two")], ["and on", second, " to the end"])
    id = threads.start("tidy up")
    server.wait_for(2)

    editor.load(id)
    assert editor.text("user_message_chunk") == "tidy up"
    editor.wait_for_update("agent_message_chunk", "so far")
    editor.begin(id, "use tabs")
    editor.call("session/set_title", sessionId=id, title="Tidy")  # it comes after the message
    first.set()
    editor.wait_for_update("agent_message_chunk", "and on")
    assert editor.leave() == 0
    second.set()

    assert threads.wait(id).text == "and on to the end"
    assert "use tabs" in server.requests[-1].text
    assert [(each["title"], each["status"]) for each in editor.calls()] == [
        ("echo one", "completed"), ("echo two", "completed"),
    ]  # fmt: skip
    assert editor.text() == "so farand on"


def test_an_approval_outlasts_an_editor_that_does_not_choose(threads, open_editor, server, project):
    server.replies(shell("echo once >> a"), "done", "again")
    threads.wait(id := threads.start("go", approval="always"))
    (first := open_editor()).load(id)
    first.answer(first.asked.get(timeout=PATIENCE), {"outcome": {"outcome": "cancelled"}})
    first.leave()
    assert threads.wait(id).state == "waiting"

    (editor := open_editor()).load(id)
    editor.answer(editor.asked.get(timeout=PATIENCE), selected("once"))
    editor.wait_for_update("agent_message_chunk", "done")

    assert threads.wait(id).text == "done"
    assert project.files() == {"a": "once\n"}
    assert [each["status"] for each in editor.calls()] == ["completed"]
    assert editor.prompt(id, "/undo") == "end_turn" and project.files() == {}
    assert editor.prompt(id, "more") == "end_turn" and editor.text().endswith("again")


def test_a_message_answers_a_question_a_cancel_ends_the_turn_and_a_dead_host_is_reported(threads, editor, server):
    server.replies(call("ask_user", question="Why?"), ["thinking", threading.Event()])
    threads.wait(id := threads.start("go"))
    editor.load(id)
    editor.wait_for_update("agent_message_chunk", "Why?")

    prompt = editor.begin(id, "because")
    editor.wait_for_update("agent_message_chunk", "thinking")
    editor.cancel(id)

    assert editor.result(prompt) == {"stopReason": "cancelled"}
    assert server.results == ["The user answered: because"]
    assert threads.wait(id).state == "stopped"
    os.kill(threads.status(id).pid, signal.SIGKILL)
    editor.wait_for_update("agent_message_chunk", "Load it again")
