"""The app as a client: leaving a thread, coming back to it, and having many."""

import os
import signal
import threading

import pytest

from treadle import Background
from treadle.api.serving.server import SEEN
from treadle.journal.file import read_state
from treadle.testing import call, shell

from support.terminal import DOWN, ENTER, HASTY, TAB, ctrl, treadle_after


@pytest.fixture
def threads(project):
    return Background(project.root)


def titled(app, title):
    app.until(lambda: app.screen.title == title)


def left_after(app, project, steps):
    """Wait for the host to note how far the window had watched, which it does once that has gone."""
    [journal] = project.home.glob("threads/*/*.jsonl")
    app.until(lambda: SEEN.get(read_state(journal))[0] == steps)


def test_a_closed_window_leaves_the_turn_and_its_queue_running_and_attach_says_what_happened(window, server, threads):
    gate = threading.Event()
    server.replies(["so far", gate, shell("touch made")], "first answer", "second answer")
    app = window("tidy up")
    app.sees("so far")
    titled(app, "working · tidy up · Treadle")
    app.type("then this" + TAB + "never sent")
    app.sees("queued: then this")

    app.hang_up()
    assert app.process.wait() == 129
    gate.set()

    id = threads.status().id
    assert threads.wait(id).text == "second answer"
    assert len(server.requests) == 3 and "never sent" not in server.requests[-1].text
    back = window("attach", id[:6])
    back.sees("first answer", "› then this", "second answer", "So far: 3 steps. It has finished.")
    titled(back, "tidy up · Treadle")


def test_quitting_during_a_turn_asks_and_detach_does_not(window, server, project, threads):
    gate = threading.Event()
    server.replies(shell("true"), ["so far", gate, shell("echo later")], ["and on", threading.Event()])
    app = window("go")
    app.sees("so far")
    app.type(ctrl("d"))
    app.sees("A turn is running", "Leave it running")
    app.type(ENTER)
    assert app.exit_code() == 0
    app.sees(f"treadle attach {threads.status().id}")
    left_after(app, project, 1)

    gate.set()
    server.wait_for(3)
    app = window("attach")
    app.sees("└ later", "and on", "Since you left: 1 step. It is still working.")
    app.send("/detach")
    assert app.exit_code() == 0 and threads.status().state == "working"
    left_after(app, project, 2)

    app = window("attach")
    app.sees("and on")
    assert "Since you left" not in app.text
    app.send("/quit")
    app.sees("Stop it")
    app.type(DOWN + ENTER)
    assert app.exit_code() == 0
    assert (threads.status().state, threads.status().pid) == ("stopped", None)


def test_the_question_about_quitting_ends_with_the_turn(app, server):
    server.replies(["so far", gate := threading.Event()])
    app.send("go")
    app.sees("so far")
    app.type(ctrl("d"))
    app.sees("A turn is running")

    gate.set()

    assert app.exit_code() == 0


def test_two_windows_share_a_thread_and_the_first_answer_closes_the_prompt_in_both(window, server, project):
    server.replies(shell("echo once >> log"), "End.")
    first = window("--approval", "always", "go")
    first.sees("enter answer")
    titled(first, "needs you · go · Treadle")
    second = window("--continue")
    second.sees("echo once >> log", "enter answer")

    second.send("y")

    first.sees("Answered elsewhere: Yes", "End.")
    second.sees("End.")
    assert project.files() == {"log": "once\n"}
    first.at_rest()
    first.send("/undo")
    first.sees("What should go back?")
    first.type(DOWN + ENTER)
    first.sees("Went back")
    first.at_rest()
    assert first.text.count("End.") == 1


def test_a_running_exec_can_be_watched_and_then_carried_on(launch, server, project):
    gate = threading.Event()
    server.replies(["so far", gate], "steered", "carried on")
    running = project.start("exec", "go")
    server.wait_for(1)
    app = launch("attach")
    app.sees("so far")

    app.send("also this")
    app.sees("at the next step: also this")
    app.send("/usage")  # a command waits until the turn has the message, which is shown once it is on the disk
    app.sees("tokens,")
    gate.set()

    assert running.communicate()[0] == "steered\n"
    app.sees("steered", "process has ended")
    app.send("more")
    app.sees("carried on")
    assert app.text.count("steered") == 1


def test_a_killed_host_is_reported_and_its_prompt_can_still_be_answered(launch, server, project, threads):
    server.replies(shell("echo once >> log"), "End.")
    app = launch("--approval", "always", "go", command=HASTY)
    app.sees("enter answer")

    os.kill(threads.status().pid, signal.SIGKILL)
    app.sees("process has ended")
    app.at_rest()
    app.type(ENTER)
    app.sees("enter answer")
    app.send("y")

    app.sees("End.")
    assert project.files() == {"log": "once\n"}


def test_the_board_shows_other_threads_answers_them_and_switches(window, server, project, threads):
    gate = threading.Event()
    server.replies(["slowly", gate, shell("echo hello > a.txt")], "mine", "slow one done")
    app = window("--approval", "always", "the slow task")
    app.sees("slowly")
    slow = threads.status().id

    app.send("/new")
    app.sees("New thread", "Still running: the turn", "1 other thread")
    app.send("the quick task")
    app.sees("mine")
    gate.set()
    app.sees("Another thread needs your answer", "1 for you")
    app.type(ctrl("t"))
    app.sees("waiting: the slow task")
    app.type(ENTER)
    app.sees("echo hello > a.txt", "Open the thread")
    app.type(DOWN + ENTER)

    assert threads.wait(slow).state != "failed"
    app.sees("Answered: once", "done: the slow task")
    assert project.files() == {"a.txt": "hello\n"}
    app.send("slow")
    app.sees("── the slow task ──", "slow one done")


def test_resume_during_a_turn_goes_and_comes_back_to_it(launch, server, project):
    server.replies("an old answer", ["so far", gate := threading.Event(), " and the end"])
    project.treadle("exec", "the old task")
    app = launch("the new task")
    app.sees("so far")

    app.send("/resume old")
    app.sees("Resume which thread?")
    app.type(ENTER)
    app.sees("an old answer", "1 other thread")
    app.send("/resume new")
    app.until(lambda: "Resume which" in "".join(app.rows))
    app.type(ENTER)
    app.sees("── the new task ──")
    gate.set()

    app.sees("so far and the end")


def test_until_keeps_the_turn_going(window, server):
    server.replies("I think so", shell("touch done"), "Now it is.")
    app = window()

    app.send("/until test -f done")
    app.sees("· until test -f done" if app.screen.columns > 60 else "until test -f done")
    app.send("go")

    app.sees("✗ until test -f done", "Now it is.", "● until test -f done")


def test_a_client_that_falls_behind_shows_each_step_once(launch, server, project, threads):
    gate = threading.Event()
    server.replies(
        shell("echo before"), ["first words\n\n", gate, *(f"word{n} " for n in range(6_000)), shell("true")], "The end."
    )
    app = launch("go")
    app.sees("└ before", "first words")

    app.process.send_signal(signal.SIGSTOP)
    gate.set()
    assert threads.wait(threads.status().id).text == "The end."
    app.process.send_signal(signal.SIGCONT)

    app.sees("The end.")
    app.at_rest()
    assert app.text.count("└ before") == app.text.count("first words") == 1
    assert app.text.count("The end.") == app.text.count("word5999") == 1


def test_a_copy_is_resolved_landed_and_undone_in_the_app(window, server, project):
    project.write("a.txt", "old\n")
    server.replies(shell("echo theirs > a.txt"), "Edited.", shell("echo both > a.txt"), "Resolved.")
    app = window("--worktree", "edit")
    app.sees("works in a copy", "Edited.")
    titled(app, "edit · Treadle")
    project.write("a.txt", "mine\n")

    app.type("/land" + ENTER)
    app.sees("Let the thread resolve it")
    app.type(ENTER)
    app.sees("Resolved.", "/land again")
    titled(app, "edit · Treadle")
    app.type("/land" + ENTER)
    app.sees("Landed 1 file", "The copy is gone")
    assert project.files() == {"a.txt": "both\n"}

    app.type("/undo" + ENTER)
    app.sees("What should go back?")
    app.type(ENTER)
    app.sees("Went back")
    assert project.files() == {"a.txt": "mine\n"}


def test_detaching_from_a_waiting_thread_does_not_say_that_its_process_ended(launch, server, threads):
    server.replies(call("ask_user", question="Which one?"))
    threads.wait(id := threads.start("go"))
    # The watcher hears of the detach before the app has signed off.
    late = "from treadle.frontends.terminal.session import Session as S; leave = S.leave; import threading\n"
    late += (
        "S.leave = lambda s, **k: [leave(s, **k), *(t.join() for t in threading.enumerate() if t.name == 'watcher'),"
    )
    late += " s._loop.post(lambda: [*s.read()])][0]"
    app = launch("attach", command=treadle_after(late))
    app.sees("Which one?")

    app.send("/detach")

    assert app.exit_code() == 0
    assert f"treadle attach {id}" in app.text and "has ended" not in app.text


def test_each_thread_with_a_copy_says_so_as_it_opens(launch, server):
    app = launch("--worktree")
    app.sees("works in a copy")
    app.at_rest()

    app.send("/new")

    app.until(lambda: "works in a copy" in app.text.partition("New thread")[2])
