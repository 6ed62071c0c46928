import os
import re

import msgspec
import pytest

from treadle import Jobs
from treadle.kernel.events import ToolFinished, ToolUpdated
from treadle.testing import call, shell

from support.lifeline import Lifeline


def saved_path(result):
    return re.search(r" in (/\S+\.txt)\]", result.output)[1]


def test_a_command_gives_both_of_its_streams_in_order(project):
    result = project.call(shell("echo out; echo err >&2; echo more"))

    assert (result.status, result.output) == ("success", "out\nerr\nmore\n")


def test_a_failure_has_its_output_and_exit_code(project):
    result = project.call(shell("printf half; exit 3"))

    assert (result.status, result.ran, result.output) == ("error", True, "half\n[Exit code 3]")


def test_workdir_chooses_the_folder_and_a_missing_one_is_named(project):
    project.write("sub/f", "")

    assert project.call(shell("ls", workdir="sub")).output == "f\n"
    assert "nowhere" in project.call(shell("ls", workdir="nowhere")).output


@pytest.mark.parametrize("command", ["", "  ", "echo a\0b", "echo " + "x" * 140_000], ids=len)
def test_a_command_that_cannot_be_run_is_a_clear_error(project, command):
    result = project.call(shell(command))

    assert result.status == "error"
    assert result.output.startswith("The command is")


@pytest.mark.parametrize("command", ["cat", "read answer", "read answer </dev/tty", "python3 -c 'input()'"])
def test_nothing_waits_for_a_terminal(project, command):
    assert "Timed out" not in project.call(shell(command, timeout=60)).output


@pytest.mark.parametrize("unneeded", [False, "", "false", "none", None])
def test_an_escalation_that_asks_for_nothing_is_ignored(project, unneeded):
    assert project.call(shell("echo hi", escalate=unneeded)).output == "hi\n"


def test_a_timeout_stops_a_child_that_ignores_the_polite_signal(project, model):
    with Lifeline(project.root) as child:
        model.replies(shell(f"echo partial; (trap '' TERM; {child.hold}) | cat", timeout=1), "done")
        with project.thread._context.engine.clock.paused():  # The second counts from when the child is there.
            turn = project.thread.send("go")
            child.wait_until_held()
        turn.result.wait(turn.cancel)

        (result,) = model.results
        assert result.status == "error"
        assert result.output.startswith("partial\n")
        assert "Timed out after 1 s" in result.output
        assert child.released()


def test_a_cancel_stops_a_detached_child_and_keeps_the_output_so_far(long_grace, project, model):
    with Lifeline(project.root) as child, project.thread.events() as events:
        model.replies([shell(f"echo partial; setsid sh -c '{child.hold}' & wait"), shell("touch queued")])
        project.thread.send("go")
        child.wait_until_held()

        project.thread.cancel()

        finished = next(event for event in events if isinstance(event, ToolFinished))
        project.thread.close()
        assert finished.status == "cancelled"
        assert finished.output.startswith("partial\n")
        assert child.released()
        assert not (project.root / "queued").exists()


def test_output_is_shown_while_the_command_runs(project, model):
    os.mkfifo(project.root / "go")
    model.replies(shell("echo one; echo two; cat go"), "done")
    shown = ""

    for event in project.thread.stream("go"):
        if isinstance(event, ToolUpdated) and (shown := shown + event.text) == "one\ntwo\n":
            (project.root / "go").write_text("three\n")

    assert shown == model.results[-1].output == "one\ntwo\nthree\n"


def test_long_output_gives_its_start_and_end_and_all_of_it_can_be_read_later(project):
    result = project.call(shell("seq 200000"))

    assert len(result.output) <= project.thread._context.output_limit
    assert result.output.startswith("1\n2\n")
    assert result.output.endswith("199999\n200000\n")
    assert project.call(shell(f"seq 200000 | cmp - {saved_path(result)} && echo same")).output == "same\n"
    assert "100000" in project.call(call("read", path=saved_path(result), offset=100000, limit=1)).output


def test_saved_output_can_still_be_read_after_a_resume(project, model):
    name = os.path.basename(saved_path(project.call(shell("seq 100000"))))
    project.thread.close()
    model.replies("done")
    (resumed := project.agent().resume()).run("go on")

    (folder,) = re.findall(r"are now in (\S+),", " ".join(message.text for message in model.requests[-1].messages))

    assert project.call(shell(f"seq 100000 | cmp - {folder}/{name}"), thread=resumed).status == "success"


def test_the_output_that_outlasts_a_thread_is_bounded(project):
    project.call(*[shell("yes | head -c 3500000")] * 6, shell("yes | head -c 5000000"))

    kept = project.thread.journal_path.with_suffix(".outputs").iterdir()

    assert [file.stat().st_size for file in kept] == [3_500_000] * 3


def test_a_flood_is_kept_only_up_to_the_cap(project):
    result = project.call(shell("echo first; yes | head -c 80000000; echo last"))

    assert result.output.startswith("first\n")
    assert result.output.endswith("y\nlast\n")
    assert re.search(r"\[79,9\d\d,\d+ characters of output left out. Its first 33,\d+,\d+ bytes", result.output)
    assert os.path.getsize(saved_path(result)) <= 32 << 20


def test_any_bytes_become_valid_text_without_colours(project):
    result = project.call(shell(r"printf '\377a\0b \033[1;31mred\033[0m \033]0;title\007\303'; printf '\251'"))

    assert result.output == "\ufffda\ufffdb red é"


def test_a_denial_is_named_even_if_the_line_goes_on_to_succeed(project):
    result = project.call(shell("touch ~/outside; echo next"))

    assert (result.status, "[The sandbox does not allow writing" in result.output) == ("success", True)


def test_the_schema_is_small(project):
    assert len(msgspec.json.encode(project.thread.feature(Jobs).shell.spec)) < 900


def test_a_shell_follows_a_replaced_folder_and_a_changed_environment(project, monkeypatch):
    project.write("sub/old", "")
    project.call(shell("cd .. && rm -r sub && mkdir sub && touch sub/new", workdir="sub"))
    assert project.call(shell("ls", workdir="sub")).output.strip() == "new"

    monkeypatch.setenv("COLOUR", "green")
    assert project.call(shell("echo $COLOUR", workdir="sub")).output.strip() == "green"


def test_a_command_sees_no_trace_of_how_its_shell_was_started(project):
    result = project.call(
        shell("true"), shell("printf '%s|' \"$0\" $# \"$IFS\" 'a\\b'; (: <&3) 2>/dev/null || echo closed")
    )

    assert result.output == "/bin/bash|0| \t\n|a\\b|closed\n"
