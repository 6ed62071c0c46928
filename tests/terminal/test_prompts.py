"""Approvals and questions, which arrive unasked."""

import os
import sys
import threading

from treadle.testing import call, shell

from support.project import TREADLE
from support.terminal import DOWN, ENTER, ESC, HASTY, SHIFT_TAB, ctrl

LISTENING = "enter answer"


def gated(launch, server, *replies, command=HASTY):
    server.replies(*replies)
    return launch("--approval", "always", "go", command=command)


def test_an_approval_shows_the_command_its_reason_and_its_rule_and_rings(launch, server, project):
    server.replies(shell("git reset --hard", escalate=True), "fine")
    project.git("init", "-q")
    app = launch("go", command=HASTY)

    app.sees("shell needs approval", "git reset --hard", LISTENING)
    assert b"\a" in app.raw
    app.send("n")

    app.sees("fine", "· denied")


def test_with_no_sandbox_backend_it_asks_and_the_status_line_warns(launch, server):
    absent = "landlock" if sys.platform == "darwin" else "seatbelt"
    server.configure(f'sandbox_backend = "{absent}"')
    server.replies(shell("ls"))

    app = launch("go")

    app.sees("No sandbox works here", "· no sandbox ·")


def test_always_saves_the_rule_that_was_shown(launch, server, project):
    app = gated(launch, server, shell("touch made"), "first", shell("touch made"), "second")
    app.sees("saves: ", "touch", LISTENING)

    app.type(DOWN + ENTER)
    app.sees("first")
    app.at_rest()
    app.send("again")

    app.sees("second")
    assert project.files() == {"made": ""}
    assert app.text.count("needs approval") == 1


def test_an_edit_is_approved_on_its_diff(launch, server, project):
    app = gated(launch, server, call("write", path="a.py", content="x = 1\n"), "written")
    app.sees("1 + x = 1", LISTENING)
    assert project.files() == {}

    app.type(ENTER)

    app.sees("written")
    assert project.files() == {"a.py": "x = 1\n"}
    assert app.text.count("x = 1") == 1


def test_a_prompt_that_appears_mid_typing_takes_no_key(launch, server, project):
    gate = threading.Event()
    app = gated(launch, server, [gate, shell("touch made")], "understood", command=(TREADLE,))
    server.wait_for(1)
    app.type("tr")
    app.writing("tr")

    gate.set()
    app.sees("needs approval")
    for length in range(3, 10):
        app.type("try 1 yes"[length - 1])
        app.writing("try 1 yes"[:length])
    app.type(ENTER + ENTER)

    app.sees("at the next step: try 1 yes", LISTENING)
    assert project.files() == {}
    app.send("no")
    app.sees("understood")
    assert "try 1 yes" in server.requests[1].text
    assert project.files() == {}


def test_a_yes_that_was_begun_before_the_prompt_is_a_message(launch, server, project):
    gate = threading.Event()
    app = gated(launch, server, [gate, shell("touch made")])
    server.wait_for(1)
    app.type("yes")
    app.writing("yes")
    gate.set()
    app.sees("Your keys go to your message")

    app.type(ENTER)

    app.sees("at the next step: yes")
    assert project.files() == {}


def test_words_at_an_approval_deny_the_call_and_reach_the_model_but_a_command_does_not(window, server, project):
    server.replies(shell("touch made"), "understood")
    app = window("--approval", "always", "go")
    app.sees("type why not")

    app.send("/usage")
    app.sees("tokens,", "type why not")
    app.send("yes but use 1 other name")

    app.sees("· denied", "understood")
    assert "yes but use 1 other name" in server.results[-1] and project.files() == {}


def test_a_half_written_message_can_be_set_aside_to_answer(launch, server, project):
    gate = threading.Event()
    app = gated(launch, server, [gate, shell("touch made")], "done")
    server.wait_for(1)
    app.type("a long thought")
    app.writing("a long thought")
    gate.set()
    app.sees("shift+tab")

    app.type(SHIFT_TAB + ENTER)

    app.sees("done")
    app.writing("a long thought")
    assert project.files() == {"made": ""}


def test_esc_at_a_prompt_cancels_the_turn(launch, server, project):
    app = gated(launch, server, shell("touch made"))
    app.sees(LISTENING)

    app.type(ESC)

    app.sees("Cancelled")
    assert LISTENING not in app.text
    assert project.files() == {}


def test_a_question_takes_the_users_own_words(launch, server):
    server.replies(call("ask_user", question="Which database?", options=["Postgres", "SQLite"]), "noted")
    app = launch("go", command=HASTY)
    app.sees("Which database?", "2. SQLite", LISTENING)

    app.send("DuckDB")

    app.sees("noted")
    assert "DuckDB" in server.results[0]


def test_prompts_that_arrive_together_are_each_named_and_answered_in_turn(launch, server):
    server.replies([call("ask_user", question=f"{name}?", options=["Yes", "No"]) for name in ("Red", "Blue")], "noted")
    app = launch("go", command=HASTY)
    app.sees("(1 of 2)", LISTENING)
    first, second = ("Red", "Blue") if "Red? (1 of 2)" in app.text else ("Blue", "Red")

    app.send("y")
    app.sees(f"{first}?\n  └ Yes", f"{second}?\n› 1. Yes")
    app.send("n")

    app.sees(f"{second}?\n  └ No", "noted")
    answers = dict(zip(("Red", "Blue"), server.results, strict=True))
    assert answers[first].endswith("Yes") and answers[second].endswith("No")


def test_a_prompt_that_a_dialog_covered_does_not_take_the_next_enter(launch, server, project):
    app = gated(launch, server, shell("touch made"))
    app.sees(LISTENING)

    app.type(ctrl("r") + ctrl("c") + ENTER + "still here")

    app.writing("still here")
    assert LISTENING not in app.text and "└ Yes" not in app.text


def test_esc_refuses_what_a_background_job_asks_after_its_turn(launch, server, project):
    os.mkfifo(project.root / "go-on")
    fetch = f'curl -s --noproxy "" -x "$http_proxy" {server.root}'
    server.replies(shell(f"cat go-on; {fetch}", background=True), "started")
    app = launch("go", command=HASTY)
    app.sees("started")
    app.at_rest()
    project.write("go-on", "")
    app.sees("It wants to reach", LISTENING)

    app.type(ESC)

    app.sees("└ No")
    app.at_rest()


def test_in_a_narrow_window_all_of_a_question_and_of_the_status_can_be_read(launch, server):
    long = "Postgres, since it is deployed and backed up already"
    server.replies(call("ask_user", question="Which database suits the reporting service?", options=[long, "SQLite"]))

    app = launch("go", command=HASTY, columns=30)

    app.sees("? Which database suits the\n  reporting service?", "backed up", "already", "esc cancel", "% context")
