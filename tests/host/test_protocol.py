"""A client's view of a thread, in this process and over the socket."""

import json
import resource
import socket
import threading
from typing import get_type_hints

import msgspec
import pytest

from treadle import Answer, Background, CancelToken, SteerRefused, TextDelta, TreadleError
from treadle.api.serving.commands import TABLE
from treadle.api.serving.feed import MAX_LAG
from treadle.errors import Cancelled, HostGone, JournalError
from treadle.host import ThreadClient, ThreadSnapshot
from treadle.journal import presence
from treadle.testing import shell


@pytest.fixture
def client(project):
    with ThreadClient.of(project.thread) as client:
        yield client


def until(updates, kind):
    return next(event for _, event in updates if getattr(event, "type", "snapshot") == kind)


def test_a_snapshot_in_mid_reply_and_the_events_after_it_add_up_to_the_whole(client, model):
    model.replies(shell("echo hi"), ["Hel", "lo", rest := threading.Event(), " there"])
    next(early := client.watch())
    client.send("go")
    while until(early, "text_delta").text != "lo":
        pass

    number, snapshot = next(late := client.watch())
    rest.set()

    assert [event.type for event in snapshot.history if event.type.startswith("tool")] == [
        "tool_started",
        "tool_finished",
    ]
    assert [event.text for event in snapshot.step if event.type == "text_delta"] == ["Hello"]
    assert next(late) == (number + 1, TextDelta(" there"))
    assert until(late, "turn_finished").turn_id == snapshot.turn.turn_id


def test_a_client_that_does_not_read_holds_nothing_back_and_catches_up(project, client, model):
    model.replies(["x" * 1000] * (3 * MAX_LAG))
    next(updates := client.watch())

    assert project.thread.send("go").wait().stop == "end_turn"

    def messages(update):  # it may have caught up during the reply, between that and the turn's end, or later
        while True:
            events = (*update.history, *update.step) if isinstance(update, ThreadSnapshot) else [update]
            yield from (event.message for event in events if event.type == "message_added")
            update = next(updates)[1]

    reply = next(message for message in messages(until(updates, "snapshot")) if message.role == "assistant")
    assert len(reply.text) == 3000 * MAX_LAG


def test_a_slow_client_hears_a_turn_end_before_its_undo(project, client, model):
    model.replies(["x" * 4000] * (MAX_LAG // 2))  # more than a socket holds
    next(updates := client.watch())
    project.thread.run("go")
    project.thread.undo()
    model.replies("again")
    project.thread.run("once more")

    assert until(updates, "turn_finished").text.startswith("x")
    assert until(updates, "snapshot").history == ()
    assert until(updates, "turn_finished").text == "again"


def test_every_client_hears_who_answered_and_the_reply_of_a_prompt_works(project, model):
    model.replies(shell("touch a"), "done")
    thread = project.agent(interactive=True, approval="always").thread()
    with ThreadClient.of(thread) as first, Background(project.root).attach(thread.id) as second:
        next(updates := first.watch())
        first.send("go")
        asked = until(updates, "approval_requested")
        (seen,) = next(second.watch())[1].prompts

        assert seen.reply.send(Answer("once")) and not asked.reply.send(Answer("deny"))

        assert until(updates, "prompt_closed").choice == "once"
        assert until(updates, "turn_finished").changes[0].path == "a"


def test_the_commands_carry_their_types_and_errors(project, client, model):
    model.replies([shell("echo x > a"), shell("cat", background=True)], "done")
    project.thread.run("go")
    next(updates := client.watch())

    client.configure(effort="low")
    client.rename("Mine")
    client.pin("keep this")
    view = client.view()
    assert (view.title, view.settings.effort, view.cwd, view.steps) == ("Mine", "low", project.root, 2)
    assert client.context()[1] == ("keep this",) and "init" in [skill.name for skill in client.skills()]
    assert (client.grants(), client.mcp_status(), client.memory()[0]) == ([], [], "")
    assert client.diff() == project.thread.diff() and len(client.history(1, 2)) == 3
    client.kill_job(client.jobs()[0].id)
    assert client.undo(client.points()[0], preview=True).changes[0].path in project.files()
    client.undo()
    assert project.files() == {} and until(updates, "snapshot").turn is None
    assert client.redo().complete and project.files() == {"a": "x\n"}
    with pytest.raises(SteerRefused) as refused:
        client.steer("too late")
    assert refused.value.reason == "idle"


def test_a_command_shows_progress_and_is_cancelled_across_the_connection(client):
    cancel = CancelToken()

    with pytest.raises(Cancelled):
        client.run_shell("echo started; sleep 600", cancel=cancel, show=lambda _: cancel.cancel())

    assert client.run_shell("echo next", cancel=CancelToken()).strip() == "next"


def test_queued_messages_can_be_taken_back_and_come_back_at_a_cancel(project, client, model):
    model.replies(threading.Event())
    next(updates := client.watch())
    client.send("first")
    until(updates, "message_added")
    second, _ = client.send("second"), client.send("third")

    assert client.withdraw(second) and not client.withdraw(second)
    assert [message.text for message in client.cancel()] == ["third"]

    assert until(updates, "turn_finished").stop == "cancelled" and project.thread.state.queued == ()


def test_another_version_is_told_so(project):
    with socket.socket(fileno=presence.connect(project.thread.journal_path)) as connection:
        connection.sendall(b'{"version": "99.0", "command": "view", "more": 1}\n')
        response = json.loads(connection.makefile().readline())

    assert response["kind"] == "error" and "this is Treadle 99.0" in response["value"][1]


def test_a_client_is_told_when_its_host_has_gone(threads, kill):
    with threads.open() as client:
        updates = client.watch()
        assert isinstance(next(updates)[1], ThreadSnapshot)

        kill(client.id)

        for use in (lambda: list(updates), client.view):
            with pytest.raises(HostGone):
                use()


def test_a_data_folder_of_any_depth_can_hold_the_socket(project, tmp_path):
    thread = project.agent(home=(home := tmp_path / ("deep" * 40))).thread()

    with Background(project.root, home=home).attach(thread.id) as client, pytest.raises(TreadleError, match="inside"):
        client.send("go")


def test_every_command_has_types_that_can_cross_the_wire():
    for method, _ in TABLE.values():
        for name, kind in get_type_hints(method).items():
            if name not in ("cancel", "show"):
                msgspec.json.Decoder(kind, dec_hook=lambda _, value: value)


def test_an_answer_that_cannot_be_saved_is_refused_and_the_prompt_stays_open(project, model):
    model.replies(shell("touch a"), "done")
    # The limit holds for the whole process, so nothing else may be writing: neither the store, nor the reply's end.
    thread = project.agent(interactive=True, approval="always", sandbox="off", checkpoints=False).thread()
    with thread.events() as events, thread.events() as replies:
        turn = thread.send("go")
        prompt = next(event for event in events if event.type == "approval_requested")
        next(event for event in replies if event.type == "message_added" and event.message.calls)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    resource.setrlimit(resource.RLIMIT_FSIZE, (thread.journal_path.stat().st_size, limits[1]))
    try:
        with pytest.raises(JournalError):
            thread.answer(prompt.prompt_id, Answer("deny"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    thread.answer(prompt.prompt_id, Answer("once"))

    assert (turn.wait().stop, project.files()) == ("end_turn", {"a": ""})
