"""The app as a guest in the user's terminal."""

import os
import signal
import threading

import pytest

from treadle.events import ReasoningDelta

from support.project import TREADLE
from support.terminal import BACKSPACE, ENTER, FRAME_END, HASTY, LEFT, ctrl, pasted, treadle_after

LISTS_MODULES = """
import sys, threading

def note(frame, event, argument):
    for name in {frame.f_code.co_name, frame.f_code.co_qualname} & {"spawn_host", "App.run", "wait_until_sent"}:
        if event == "call":
            with open(name, "a") as file:
                print(*list(sys.modules), file=file)

sys.setprofile(note)
threading.setprofile(note)
"""


def test_a_long_answer_keeps_the_scrollback_and_costs_the_same_for_each_line(launch, server):
    gates = [threading.Event() for _ in range(30)]
    lines = [f"line {number:03}" for number in range(300)]
    server.replies([part for at, gate in enumerate(gates) for part in ("\n".join(lines[at * 10 :][:10]) + "\n", gate)])
    app = launch(command=("sh", "-c", f"echo earlier output; exec {TREADLE} go"))

    sizes = []
    for at, gate in enumerate(gates):
        app.sees(lines[at * 10 + 9])
        sizes += [len(frame) for frame in app.raw.split(FRAME_END) if lines[at * 10 + 9].encode() in frame]
        if at == 15:
            app.resize(70)
        gate.set()
    app.at_rest()

    assert [line for line in app.lines if line.startswith(("line", "earlier"))] == ["earlier output", *lines]
    assert app.text.count("Describe a task") == 1
    assert b"\x1b[3J" not in app.raw and b"\x1b[2J" not in app.raw
    assert max(sizes[20:]) <= max(sizes[:10]) + 10


def test_the_real_cursor_is_at_the_caret_while_output_streams(app, server):
    gates = [threading.Event() for _ in range(4)]
    server.replies([part for number, gate in enumerate(gates) for part in (f"part {number}\nand", gate)])
    app.send("go")
    app.type("한글a" + LEFT + LEFT)
    app.until(lambda: app.caret_row == "› 한글a" and app.screen.cursor.x == 4)

    for number, gate in enumerate(gates):
        app.sees(f"part {number}")
        assert (app.caret_row, app.screen.cursor.x, app.screen.cursor.hidden) == ("› 한글a", 2 + 2, False)
        gate.set()

    app.type(BACKSPACE)
    app.writing("글a")


def test_a_model_cannot_act_on_the_terminal(app, server):
    attack = "\x1b]52;c;aGk=\x07\x1b[2J\x9b2J &#27;[2J [x](&#27;[2J)"
    server.replies([ReasoningDelta(attack), f"{attack}\n```sh\n{attack}\n```\n| {attack} |\n|-|\nthe end"])

    app.send("go")
    app.sees("the end")

    assert not any(code in app.raw for code in (b"\x1b]52", b"\x1b[2J", "\x9b".encode()))


@pytest.mark.parametrize(
    ("leave", "code"),
    [(ctrl("d"), 0), (ctrl("c") * 2, 0), (signal.SIGTERM, 143), (signal.SIGHUP, 129)],
)
def test_every_exit_restores_the_terminal(app, leave, code):
    assert app.modes != app.modes_before

    app.type(leave) if isinstance(leave, str) else app.process.send_signal(leave)

    assert app.exit_code() == code
    assert app.modes == app.modes_before
    assert app.raw.rfind(b"\x1b[?2004l") > app.raw.rfind(b"\x1b[?2004h")
    assert not app.screen.cursor.hidden
    assert "Describe a task" not in app.text


def test_bad_settings_end_the_app_with_their_cause_and_a_restored_terminal(launch, project):
    project.configure("modle = 'x'")

    app = launch()

    assert app.exit_code() == 2
    assert "modle" in app.text and "Traceback" not in app.text
    assert app.modes == app.modes_before


def test_ctrl_z_hands_the_terminal_to_the_shell_and_fg_brings_the_draft_back(launch, server):
    app = launch(command=("bash", "--norc", "--noediting", "-i"), env={"PS1": "shell> "})
    app.send(TREADLE)
    app.at_rest()
    app.type("half a thought" + ctrl("z"))
    app.sees("Stopped")
    app.until(lambda: app.caret_row == "shell>")
    assert app.modes == app.modes_before

    app.send("fg")
    app.writing("half a thought")
    app.type(ctrl("u") + ctrl("d"))
    app.until(lambda: app.caret_row == "shell>")


def test_keys_typed_during_the_launch_are_kept(launch, server):
    server.replies("heard")
    app = launch()

    app.type("early bird" + ENTER + "and 한글")

    app.sees("heard")
    app.writing("and 한글")
    assert "early bird" in server.requests[0].text


def test_editing_keys_and_pastes_wait_for_the_editor_to_load(launch, server, project):
    os.mkfifo(project.root / "gate")
    held = "lambda event, details: event == 'import' and details[0].endswith('.editor') and open('gate').read()"
    app = launch(command=treadle_after(f"import sys; sys.addaudithook({held})"))
    app.sees("Describe a task")

    app.type("twoo" + BACKSPACE + ctrl("a") + pasted("one\r") + ctrl("e") + " 한")
    app.writing("twoo")
    project.write("gate", "")

    app.sees("› one\n  two 한\n")
    assert not server.requests


def test_the_editor_waits_for_no_agent_and_the_first_request_for_no_heavy_module(launch, server, project):
    server.replies("heard")
    app = launch("--ephemeral", command=treadle_after(LISTS_MODULES))

    app.send("goo" + BACKSPACE)
    app.sees("heard")

    at_editor, at_request = (set(project.read(name).split()) for name in ("App.run", "wait_until_sent"))
    assert "msgspec" in at_editor and "treadle.runtime.thread" not in at_editor
    assert "pycurl" in at_request
    assert at_request & {"asyncio", "wcwidth", "markdown_it"} == set()


def test_the_first_frame_and_the_host_do_not_wait_for_msgspec(launch, server, project):
    launch(command=treadle_after(LISTS_MODULES)).at_rest()

    assert "msgspec" not in project.read("spawn_host").split()


def test_a_long_turn_rings_unless_the_window_has_the_focus(launch, server):
    server.replies("first answer", "second answer")
    app = launch("go", command=HASTY)
    app.until(lambda: b"Treadle has finished\x1b\\\a" in app.raw)

    app.send("\x1b[Iagain")
    app.sees("second answer")
    app.at_rest()

    assert app.raw.count(b"\a") == 1


def test_a_message_that_an_exit_cuts_short_is_printed(app):
    app.type("half a thought")
    app.writing("half a thought")

    app.process.terminate()

    app.sees("Not sent: half a thought")


def test_what_a_library_prints_goes_to_the_scrollback(launch, server, project):
    os.mkfifo(project.root / "gate")
    noisy = (
        "import sys, threading; threading.Thread(target=lambda: print(open('gate').read(), file=sys.stderr)).start()"
    )
    app = launch(command=treadle_after(noisy))
    app.at_rest()

    project.write("gate", "a warning")

    app.until(lambda: "a warning" in app.rows)
    app.at_rest()


def test_no_color_leaves_no_colour(launch, server):
    server.replies("`code`\n```python\nimport os\n```\nend")
    app = launch("go", env={"NO_COLOR": "1"})
    app.sees("end")

    cells = [cell for line in app.screen.buffer.values() for cell in line.values()]
    assert {(cell.fg, cell.bg) for cell in cells} == {("default", "default")}


def test_the_theme_follows_the_terminals_background(app):
    assert b"\x1b]11;?" in app.raw
    assert app.cell("Describe").bg == "303030"

    app.type("\x1b]11;rgb:ffff/ffff/ffff\x1b\\x")

    app.writing("x")
    assert app.cell("› x").bg == "e4e4e4"


def test_a_narrow_window_wraps_the_message_and_leaves_nothing_behind(launch, server):
    server.replies("fine")
    app = launch(columns=20, rows=8)
    app.sees("test/m")
    app.type("one two three four five six")
    app.until(lambda: app.caret_row == "  four five six")
    app.type(ENTER)

    app.sees("fine", "Describe")
    assert app.text.count("one two") == 1 and "› one two three\n  four five six" in app.text


def test_without_a_terminal_it_points_to_exec(project):
    run = project.treadle("hello")

    assert run.returncode == 2
    assert "treadle exec" in run.stderr


def test_closing_the_window_ends_an_ephemeral_thread_and_its_request(launch, server):
    app = launch("--ephemeral")
    server.replies(["so far", threading.Event()])
    app.send("go")
    app.sees("so far")

    app.hang_up()

    assert app.process.wait() == 129
    assert server.requests[0].abandoned.wait(30)
