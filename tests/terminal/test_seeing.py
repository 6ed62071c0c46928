"""Seeing the work: commands' output and changes, the transcript, and `/diff`."""

import os
import re
import threading
import time

from treadle.events import ReasoningDelta
from treadle.testing import call, shell

from support.terminal import ENTER, RIGHT, ctrl

NUMBERED = "".join(f"line {number}\n" for number in range(1, 41))


def test_a_command_shows_its_last_lines_its_true_count_and_the_files_that_it_changed(window, server, project):
    project.write("a.py", "one\ntwo\n")
    server.replies(
        shell("seq 100000; echo 'error TS2304' | head"),
        shell("sed -i.bak s/two/2/ a.py; rm a.py.bak"),
        shell("for n in $(seq 12); do : > f$n; done"),
        "- ```\n  x = a*b*c\n  ```\n- [x] one **two\n  three** &amp; four\n\nEnd.",
    )

    app = window("go")

    app.sees("End.")
    assert "· 100,001 lines" in app.text
    assert "│ … 99,997 more lines (ctrl+o)\n  │ 99998\n  │ 99999\n  │ 100000\n  └ error TS2304" in app.text
    assert "a.py +1 -1\n    1   one\n    2 - two\n    2 + 2" in app.text
    assert "2 more files (/diff)" in app.text
    assert "x = a*b*c" in app.text and "☑ one two\n  three & four" in app.text
    assert "two" not in server.results[1]


def test_a_duration_is_the_commands_own_and_not_the_wait_for_its_turn(window, server, project):
    os.mkfifo(gate := project.root / "gate")
    server.replies([shell("sleep 1; cat gate"), shell("echo quick")], "End.")
    app = window("go")

    with gate.open("w"):
        released = time.monotonic()

    app.sees("End.")
    assert re.search(r"shell sleep 1; cat gate · \d+s\n", app.text)
    assert int((re.search(r"echo quick · (\d+)s", app.text) or "00")[1]) <= time.monotonic() - released


def test_the_transcript_has_everything_can_be_searched_and_undoes_from_a_step(window, server, project):
    server.replies(
        [ReasoningDelta("A private thought."), shell("seq -f 'row %g' 20000")],
        call("agent", task="Look around"),
        "The inner report.",
        shell("true\ntouch kept"),
        shell("touch unwanted"),
        "End.",
    )
    app = window("go")
    app.sees("End.")
    app.at_rest()
    before = app.text
    assert "The inner report." not in before

    app.type(ctrl("o"))
    app.sees("Transcript")
    for words in ("row 10000", "The inner report.", "A private thought.", "touch kept"):
        app.send(f"/{words[:-1].upper() if words[-1] == '.' else words}")
        app.until(lambda words=words: any(row.startswith("▌") and words in row for row in app.rows))
    app.type("q")
    app.until(lambda: app.text == before)

    app.type(ctrl("o"))
    app.sees("Transcript")
    app.send("/touch unwanted")
    app.type("u")
    app.sees("What should go back?")
    app.type(ENTER)
    app.sees("Went back")
    assert project.files() == {"kept": ""}


def test_the_transcript_follows_a_running_command(launch, server, project):
    os.mkfifo(project.root / "gate")
    server.replies(shell("seq -f 'row %02g' 12; cat gate"), threading.Event())
    app = launch("go")
    app.sees("row 12")
    assert "row 03" not in app.text

    app.type(ctrl("o"))
    app.sees("Transcript", "row 03")
    project.write("gate", "")
    server.wait_for(2)
    app.type("q")

    app.sees("12 lines")


def test_diff_reverts_a_hunk_or_a_file_and_takes_a_comment(window, server, project):
    project.write("a.txt", NUMBERED)
    server.replies(
        shell("sed -i.bak 's/^line [2]$/second/; s/line 38/late/' a.txt; rm *.bak; echo new > 'b c'"), "End."
    )
    server.replies("Noted.")
    app = window("go")
    app.sees("End.")
    app.at_rest()

    app.send("/diff")
    app.sees("Changes 1 of 3", "a.txt +2 -2 1/2")
    app.type("r")
    app.sees("Changes 1 of 2", "Reverted a hunk of a.txt")
    app.type("c")
    app.sees("Your comment on a.txt")
    app.send("why this?")
    app.sees("The comment is in your message")
    app.type(RIGHT + "f")
    app.sees("Changes 1 of 1", "Reverted b c")
    app.type("q")

    assert project.files() == {"a.txt": NUMBERED.replace("line 38", "late")}
    app.writing("In a.txt: why this? [Paste #1, 11 lines]")
    app.type(ENTER)
    app.sees("Noted.")
    assert "+late" in server.requests[-1].messages[-1]["content"]
    assert "The user reverted a change to a.txt" in server.requests[-1].text


def test_a_revert_can_be_undone_and_leaves_a_later_edit_and_a_binary_file_alone(app, server, project):
    server.replies(shell(r"printf 'theirs\r\nend' > a.txt; printf 'x\0' > b.bin"), "End.")
    project.write("a.txt", "first\r\nend")
    app.send("go")
    app.sees("End.")
    app.at_rest()
    app.send("/diff")
    app.sees("Changes 1 of 2")
    app.type("r")
    app.sees("Changes 1 of 1")
    app.type("r")
    app.sees("Nothing was reverted")
    assert project.files() == {"a.txt": "first\r\nend", "b.bin": "x\0"}

    app.send("q")
    app.at_rest()
    app.send("/undo")
    app.sees("What should go back?")
    app.type(ENTER)
    app.sees("Went back")
    assert project.read("a.txt") == "theirs\r\nend"

    app.send("/diff")
    app.sees("Changes 1 of 2")
    project.write("a.txt", "mine\n")
    app.type("r")
    app.sees("Nothing was reverted")
    assert project.read("a.txt") == "mine\n"
