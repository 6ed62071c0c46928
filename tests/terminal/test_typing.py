"""Writing a message, at rest and during a turn."""

import threading
from contextlib import suppress

from PIL import Image

from support.terminal import BACKSPACE, ENTER, ESC, TAB, UP, ctrl, pasted, treadle_after

QUEUE_MOVES_ONLY_ON_A_KEY = """
from treadle.frontends.terminal.app import App

def advance(app, keys):
    for key in keys:
        app.controls.press(key)
    app._painter.paint()

App._advance, App._command_ended = advance, lambda app, problem: app.scrollback.quote("started")
"""


def said(request):
    return request.messages[-1]["content"]


def test_a_large_paste_split_anywhere_is_sent_whole_and_only_on_enter(app, server):
    server.replies("got it")
    text = "\n".join(f"{number}\t漢字 line" for number in range(500))
    data = pasted(text.replace("\n", "\r")).encode()

    for start in range(0, len(data), 101):
        app.type(data[start : start + 101])
    app.writing("[Paste #1, 500 lines]")
    assert not server.requests
    app.type(ENTER)

    app.sees("got it")
    assert said(server.requests[0]).count(text) == 1
    assert app.text.count("› 0 ") == 1


def test_a_message_can_have_several_lines_and_be_edited_anywhere(app, server):
    server.replies("ok")

    app.type("one\ntwo\\" + ENTER + "three" + ESC + ENTER + "four oops" + ctrl("w") + BACKSPACE)
    app.type(UP + ctrl("a") + "and " + ENTER)

    assert said(server.wait_for(1)).endswith("one\ntwo\nand three\nfour")


def test_enter_steers_the_running_turn_and_tab_queues_for_the_next(app, server):
    gate = threading.Event()
    server.replies(["working\n", gate], "steered", "second turn")
    app.send("start")
    app.sees("working")

    app.type("use tabs" + ENTER + "then tset" + TAB)
    app.sees("at the next step: use tabs", "queued: then tset")
    app.type(UP + ctrl("w") + "test" + TAB)
    app.sees("queued: then test")
    gate.set()

    app.sees("second turn")
    assert "use tabs" in said(server.requests[1]) and "then test" not in server.requests[1].text
    assert said(server.requests[2]).endswith("then test")


def test_a_command_that_starts_a_turn_waits_in_sight_for_the_running_one(app, server):
    server.replies(["so far", threading.Event()])
    app.send("start")
    app.sees("so far")

    app.send("/compact")
    app.sees("queued: /compact")
    app.type(ESC)

    app.sees("held: /compact")


def test_a_message_does_not_overtake_one_that_waited_for_a_command(launch, server):
    """The app is patched to leave the moment open in which a command has ended and the queue has not yet moved."""
    server.replies("one", "two")
    app = launch("first thing", command=treadle_after(QUEUE_MOVES_ONLY_ON_A_KEY))
    app.sees("queued: first thing", "test/m", "started")

    app.send("second thing")

    assert "first thing" in server.wait_for(1).text


def test_a_cancel_holds_queued_messages_apart_from_the_editor_until_enter(window, server):
    server.replies(["so far", threading.Event()], "first answer")
    app = window("begin")
    app.sees("so far")
    app.type("later" + TAB + "last" + TAB + "half a thought")
    app.sees("queued: later", "queued: last")

    app.type(ESC)

    app.sees("Cancelled", "held: later", "held: last")
    app.writing("half a thought")
    assert server.requests[0].abandoned.wait(30) and len(server.requests) == 1
    app.type(ctrl("u") + ENTER)
    app.sees("first answer", "held: last")
    assert said(server.requests[1]).endswith("later")
    app.type(UP)
    app.writing("last")


def test_earlier_messages_can_be_recalled_and_searched_in_a_later_run(app, launch, server):
    server.replies("first answer", "second answer")
    app.send("rename the parser")
    app.sees("first answer")
    app.at_rest()
    app.send("add a changelog")
    app.sees("second answer")

    later = launch()
    later.at_rest()
    later.type(UP)
    later.writing("add a changelog")
    later.type(ctrl("r") + "prsr" + ENTER)
    later.writing("rename the parser")


def test_an_ephemeral_thread_leaves_no_history(launch, server, project):
    server.replies("noted")
    app = launch("--ephemeral")
    app.at_rest()
    app.send("something private")
    app.sees("noted")

    assert not [file for file in project.home.rglob("*") if file.is_file() and b"private" in file.read_bytes()]


def test_the_message_can_be_written_in_the_users_editor(launch, server, project):
    editor = project.write("editor", "printf ', finished elsewhere\\n' >> \"$2\"")
    app = launch(env={"EDITOR": f"sh {editor} --wait"})

    app.type("begun here")
    app.writing("begun here")
    app.type(ctrl("g"))

    app.writing("begun here, finished elsewhere")


def test_at_completes_a_file_by_some_of_its_letters_and_skips_ignored_ones(app, project):
    project.write(".gitignore", "build/\n")
    project.write("build/parser.py", "")
    project.write("src/deep/parser.py", "")

    app.type("see @prsr")
    app.sees("› src/deep/parser.py")
    assert "build/" not in app.text
    app.type(TAB + "now")

    app.writing("see @src/deep/parser.py now")


def test_an_image_named_by_its_path_goes_to_the_model(app, server, project):
    Image.new("RGB", (8, 8)).save(project.root / "my shot.png")
    server.replies("a black square")

    app.send(r"what is my\ shot.png?")

    app.sees("[image]", "a black square")
    assert "data:image/png" in server.requests[0].text


def test_a_message_with_a_broken_image_is_given_back(app, server, project):
    project.write("shot.png", "<html>")

    app.send("look at shot.png")

    app.sees("✗")
    app.writing("look at shot.png")
    assert not server.requests


def test_odd_file_names_cannot_disturb_completion(app, project):
    project.write("odd \x1b[2J.txt", "")
    with suppress(OSError):  # not every file system takes a name that is not UTF-8
        project.write("odd \udcff.txt", "")

    app.type("@odd")
    app.sees("› odd �[2J")
    app.type(TAB)

    app.until(lambda: app.caret_row.startswith('› @"odd �[2J'))
    assert b"\x1b[2J" not in app.raw
