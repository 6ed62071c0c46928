"""How a turn reads."""

import json
import os
import re
import threading

from treadle.errors import ProviderError
from treadle.events import ReasoningDelta
from treadle.testing import call, shell

from support.server import Status
from support.terminal import ESC, treadle_after

DOWNLOADING = """
import functools, treadle, treadle.testing
from treadle.events import Preparing

def reply(request):
    yield Preparing("Downloading the model: 40%")
    yield open("gate").read() + "ready now"

treadle.Agent = functools.partial(treadle.Agent, custom_providers={"test": treadle.testing.ScriptedModel(reply)})
"""


def test_prose_breaks_between_words_as_it_streams_and_code_is_left_whole(launch, server):
    prose, code, gate = "A sentence that is wider than the window. " * 3, "echo " + "word " * 20, threading.Event()
    rows = "A sentence that is wider than the\nwindow. A sentence that is wider than\nthe window. A sentence"
    server.replies([ReasoningDelta("Let me see."), prose, gate, f"\n```\n{code}\n```\nEnd."])
    app = launch("go", columns=40)

    app.sees(rows)
    gate.set()
    app.sees("End.")
    app.at_rest()

    assert app.text.count(rows) == 1
    assert f"\n{code}\r".encode() in app.raw
    assert b"\x1b[2m\x1b[3mLet me see." in app.raw


def test_a_failed_command_shows_its_end_and_cannot_act_on_the_terminal(app, server):
    server.replies(shell(r"printf '\033[31mbroken\033[0m \033]0;title\007\033[2J\n'; exit 3"), "oh")

    app.send("go")

    app.sees("✗ shell", "│ broken", "oh")
    assert b"\x1b]0;" not in app.raw and b"\x1b[2J" not in app.raw


def test_a_narrow_window_cuts_off_no_cause_and_splits_no_row(launch, server):
    server.replies(shell("echo 'the build failed, and the cause is a missing header'; exit 1"), "oh")
    app = launch("go", columns=40)
    app.sees("│ the build failed, and the cause is a\n  │ missing header", "oh")
    app.at_rest()

    app.send("/context")

    app.sees("tool output")
    assert not any(line.startswith(("─", "━")) for line in app.lines)


def test_an_edit_shows_a_coloured_diff(app, server, project):
    project.write("a.py", "one\ntwo\n")
    server.replies(call("read", path="a.py"), call("edit", path="a.py", old_text="two", new_text="2"), "edited")

    app.send("go")

    app.sees("● edit a.py +1 -1", "    2 - two", "    2 + 2", "edited")
    assert len({app.cell(text).bg for text in ("1   one", "- two", "+ 2")}) == 3


def test_a_generated_file_of_one_long_line_does_not_fill_the_scrollback(app, server):
    server.replies(call("write", path="bundle.js", content="x" * 20_000 + "\n"), "written")

    app.send("go")

    app.sees("    1 + xxx", "\n      + xxx", "more rows (ctrl+o)", "written")
    assert len(app.lines) < 70


def test_a_download_shows_its_progress_until_the_reply_begins(launch, server, project):
    os.mkfifo(project.root / "gate")
    app = launch("--ephemeral", "go", command=treadle_after(DOWNLOADING))

    app.sees("Downloading the model: 40%")
    project.write("gate", "")

    app.sees("ready now")
    assert "40%" not in app.text


def test_an_edit_is_previewed_while_it_streams(app, server):
    arguments = '{"path": "new.py", "content": "' + "print(1)\\n" * 40 + "print(2)\\n" * 40
    delta = {"tool_calls": [{"index": 0, "id": "c1", "function": {"name": "write", "arguments": arguments}}]}
    server.replies([f"data: {json.dumps({'choices': [{'delta': delta}]})}\n\n".encode(), threading.Event()])

    app.send("go")
    app.sees("○ write new.py", "+ print(2)")
    app.type(ESC)

    app.sees("Cancelled")
    assert "print(2)" not in app.text


def test_a_sub_agents_calls_are_nested_under_it(app, server, project):
    project.write("a.py", "x\n")
    server.replies(call("agent", task="Look around"), call("read", path="a.py"), "inner answer", "outer answer")

    app.send("go")

    app.sees("● agent Look around · 1 call", "  └ ● read a.py", "outer answer")
    assert "inner answer" not in app.text


def test_the_plan_is_shown_and_its_running_step_names_the_work(app, server):
    steps = [{"step": "Read", "status": "completed"}, {"step": "Fix it", "status": "in_progress"}, {"step": "Test"}]
    server.replies(call("plan", steps=steps), threading.Event())

    app.send("go")

    app.sees("✓ Read\n  ▸ Fix it\n  ○ Test", "Fix it (")


def test_a_retry_counts_down(app, server):
    server.replies(ProviderError("Overloaded", "transient", 30))

    app.send("go")

    app.sees("Retry 1 in", "Overloaded")
    first = next(row for row in app.rows if "Retry" in row).split()[4]
    app.until(lambda: f"in {first}" not in app.text)
    assert "Retry 1 in" in app.text


def test_the_status_line_shows_the_setup_the_cost_and_the_rate_limits(launch, server):
    server.configure(window=20_000, model="input_price = 100, output_price = 100")
    server.replies([Status(200, headers={"x-ratelimit-remaining-requests": "499"}), "hello"])
    app = launch("--profile", "plan", "go")

    app.sees("499 req left")

    assert re.search(r"test/m · plan · read-only · [1-9]\d*% context · \$0\.\d\d", app.text)


def test_code_keeps_its_blank_lines_and_indentation(app, server):
    code = "import os\n\n\ndef f():\n    return 1"
    server.replies(f"\n\n```python\n{code}\n```\n\n\n")

    app.send("go")

    app.sees(f"› go\n\n```python\n{code}\n```\n")


def test_a_large_change_hides_no_other_file_of_its_command_and_a_revert_has_a_short_name(app, server):
    server.replies(shell("seq 300 > a.txt; echo small > b.txt"), "done")
    app.send("go")
    app.sees("a.txt +300 -0", "b.txt +1 -0", "1 + small", "Changed 2 files")
    app.send("/diff")
    app.sees("Changes 1 of 2")
    app.type("f")
    app.sees("Changes 1 of 1")
    app.type("q")
    app.at_rest()

    app.send("/undo")

    app.sees("What should go back?")
    assert "Going back to before: The user reverted a change to a.txt." in app.lines
