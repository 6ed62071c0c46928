"""What a working day reaches for: planning, jobs, attachments, side questions and plain mode."""

import os
import re
import sys
import threading

import pytest
from PIL import Image

from treadle.testing import call, shell

from support.terminal import DOWN, ENTER, SHIFT_TAB, ctrl

WRITE = call("write", path="a.txt", content="made\n")


def planned(window, server, **options):
    server.replies("The plan: make a.txt")
    app = window(**options)
    app.at_rest()
    app.type(SHIFT_TAB)
    app.sees("plan · read-only")
    app.send("think")
    app.sees("Carry out this plan?", "enter answer")
    return app


def test_a_plan_can_be_refined_and_then_carried_out(window, server, project):
    app = planned(window, server)
    server.replies("A better plan", WRITE, "Done.")

    app.send("shorter, please")
    app.sees("A better plan", "enter answer")
    app.send("yes")

    app.sees("Done.", "workspace-write")
    assert project.files() == {"a.txt": "made\n"}
    assert "You are in plan mode" in server.requests[1].text
    assert re.search(r"# Mode\\nThis was removed", server.requests[2].text)


def test_a_plan_can_be_carried_out_in_the_background(window, server, project):
    app = planned(window, server)
    server.replies([gate := threading.Event(), WRITE], "Done.")

    app.type(DOWN + ENTER)
    app.sees("New thread", "1 other thread")
    gate.set()

    app.sees("Another thread has finished")
    assert project.files() == {"a.txt": "made\n"}


def test_a_plan_can_be_edited_first(window, server):
    app = planned(window, server, env={"EDITOR": "sed -i.bak s/a.txt/b.txt/"})
    server.replies("Done.")

    app.send("3")
    app.sees("The plan: make b.txt")
    app.type(ENTER)

    app.sees("Done.", "workspace-write")
    assert server.requests[1].messages[-1]["content"].endswith("Carry out this plan:\n\nThe plan: make b.txt")


def test_a_change_of_mode_during_a_turn_reaches_the_model_and_a_yes_does_not_end_plan_mode(window, server):
    server.replies(["looking", gate := threading.Event(), shell("true")], call("ask_user", question="Go on?"), "Plan.")
    app = window("go")
    app.sees("looking")

    app.send("/plan")
    app.sees("at the next step")
    gate.set()
    app.sees("Go on?", "enter answer")
    app.send("yes")

    app.sees("Carry out this plan?")
    assert "You are in plan mode" in server.requests[1].messages[-1]["content"]
    assert "Plan mode is still on" in server.results[-1]


def test_ctrl_b_makes_a_job_whose_output_end_and_fate_are_shown(window, server, project):
    project.git("init", "-q", "-b", "topic")
    os.mkfifo(project.root / "gate")
    server.replies(shell("echo building; cat gate"), shell("sleep 600", background=True), "Going on.")
    app = window("go")
    app.sees("└ building", "ctrl+b")

    app.type(ctrl("b"))
    app.sees("Going on.", "2 jobs", "topic")
    assert "Job 1: running" in server.results[0]
    app.at_rest()
    app.send("/jobs")
    app.sees("Job 1 running echo building; cat gate\n  building")
    app.type("q")
    project.write("gate", "")
    app.sees("Job 1 has ended (exit code 0)", "1 job")
    app.send("/new")

    app.sees("Stopped job 2: sleep 600")


def test_a_job_can_be_stopped_from_its_output(app, server):
    server.replies(shell("sleep 600", background=True), "serving")
    app.send("serve")
    app.sees("serving", "1 job")

    app.send("/jobs")
    app.sees("x stop the job")
    app.type("x")

    app.sees("Job 1 has ended (killed)")


def test_a_mentioned_file_is_attached_unless_a_rule_or_the_sandbox_hides_it(window, server, project):
    project.write("a b.py", "the = 'contents'\n")
    project.write("private/notes", "not for the model")
    project.write(".env", "API_KEY=made-up-0123456789abcdef\n")
    server.replies("Seen.")

    app = window("--deny", "read(private/**)", 'explain @"a b.py", @private/notes and @.env to @nobody')

    app.sees("Seen.", "private/notes is named, but not attached")
    request = server.requests[0].text
    assert "the = 'contents'" in request and "not for the model" not in request and "made-up" not in request
    assert "contents" not in app.text


@pytest.mark.skipif(sys.platform != "linux", reason="It stands in for Wayland's clipboard")
def test_an_image_pastes_from_the_clipboard(window, server, tmp_path):
    server.configure(model="images = true")
    Image.new("RGB", (8, 8), "red").save(tmp_path / "copied.png")
    (tmp_path / "wl-paste").write_text(f"#!/bin/sh\ncat {tmp_path}/copied.png")
    (tmp_path / "wl-paste").chmod(0o755)
    server.replies("A red square.")
    app = window(env={"PATH": f"{tmp_path}:{os.environ['PATH']}", "WAYLAND_DISPLAY": "test"})

    app.at_rest()
    app.type("see " + ctrl("v"))
    app.writing("see [Image #1]")
    app.type(ENTER)

    app.sees("A red square.")
    assert "data:image/png" in server.requests[0].text


def test_add_dir_opens_a_folder_and_status_lists_it(window, server, tmp_path):
    (other := tmp_path / "other").mkdir()
    server.replies(shell("true"), "Ready.", shell(f"touch {other}/made"), "Done.")
    app = window("first")
    app.sees("Ready.")
    app.at_rest()

    app.send("/add-dir ../missing")
    app.sees("There is no folder")
    app.send("/add-dir ../other")
    app.send("/status")
    app.sees("also writes", "outlives this window", "approval on-request")
    app.send("go")

    app.sees("Done.")
    assert (other / "made").exists()


def test_a_side_question_is_answered_during_a_turn_and_does_not_enter_the_thread(window, server):
    server.replies(["working\n\n", gate := threading.Event(), shell("true")], "It is **blue**.", "Done.")
    app = window("paint the shed")
    app.sees("working")

    app.send("/btw which colour?")
    app.sees("It is blue.", "not part of the thread")
    gate.set()

    app.sees("Done.")
    assert "paint the shed" in server.requests[1].text and "which colour" in server.requests[1].text
    assert "colour" not in server.requests[2].text and "blue" not in server.requests[2].text


def test_plain_mode_prints_each_thing_once_in_words_and_moves_nothing(window, server):
    server.replies(shell("echo hello"), shell("exit 3"), "All **done**.")
    app = window("--plain", "--approval", "always", "go")
    for count in (1, 2):
        app.until(lambda count=count: app.text.count("Selected: 1. Yes") == count)
        app.send("y")
    app.sees("All done.")
    app.type(ctrl("o"))
    app.sees("Transcript")

    assert re.search(r"Done: shell echo hello( · \d+s)?\n  hello", app.text) and "Failed: shell exit 3" in app.text
    assert not re.search(rb"\x1b\[(\d*A|[1-9][\d;]*m|\?1049h)", app.raw)
    assert not re.search("[●✗›│└▌⠋⠙]", app.raw.decode())


def test_the_jobs_view_follows_output_that_comes_while_it_is_open(app, server, project):
    os.mkfifo(project.root / "gate")
    server.replies(shell("echo early; cat gate; seq 100 160"), "left it")
    app.send("go")
    app.sees("└ early")
    app.type(ctrl("b"))
    app.sees("left it")
    app.send("/jobs")
    app.sees("x stop the job")

    (project.root / "gate").write_text("open\n")

    app.sees("▌ 160")


def test_plain_mode_reads_a_prompt_once_and_a_running_call_as_running(launch, server):
    server.replies(call("ask_user", question="Which one?", options=["Red", "Blue"]))
    app = launch("--plain", "go")
    app.sees("Selected: 1. Red")
    assert app.text.count("2. Blue") == 1 and "  …" not in app.lines

    app.type(ctrl("o"))

    app.sees("Running: ask_user")
