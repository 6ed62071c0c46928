import json
import os
import shlex
import signal
import subprocess
import sys
import threading

import pytest

from treadle import ReplyEnd
from treadle.errors import ProviderError
from treadle.testing import call, shell


def test_the_answer_goes_to_stdout_and_progress_to_stderr(project, server):
    project.write("a.py", "x = 1\n")
    server.replies(["Let me look.", call("edit", path="a.py", old_text="1", new_text="2")], "Changed it.")

    done = project.treadle("exec", "change", "it")

    assert (done.returncode, done.stdout, project.read("a.py")) == (0, "Changed it.\n", "x = 2\n")
    assert "Let me look.\n> edit a.py\n" in done.stderr
    assert "modified a.py" in done.stderr
    assert server.requests[0].messages[-1]["content"] == "change it"


def test_json_prints_one_event_a_line(project, server):
    server.replies(shell("echo hi"), "done")

    events = [json.loads(line) for line in project.treadle("exec", "--json", "go").stdout.splitlines()]

    by_type = {event["type"]: event for event in events}
    assert [event["type"] for event in (*events[:2], events[-1])] == ["thread_started", "turn_started", "turn_finished"]
    assert by_type["tool_started"]["arguments"] == {"command": "echo hi"}
    assert (by_type["tool_finished"]["status"], by_type["tool_finished"]["output"].strip()) == ("success", "hi")
    assert (events[-1]["stop"], events[-1]["text"], events[-1]["denied"]) == ("end_turn", "done", [])


def test_verbose_traces_each_event_with_its_time_and_source(project, server):
    server.replies(shell("true"), "done")

    lines = project.treadle("exec", "--verbose", "go").stderr.splitlines()

    [finished] = [line for line in lines if '"tool_finished"' in line]
    assert float(finished.split()[0]) > 0
    assert "[tool shell]" in finished


def test_piped_input_is_added_to_the_prompt(project, server):
    server.replies("done")

    project.treadle("exec", "explain", input="\ufeffa log line\n")

    assert server.requests[0].messages[-1]["content"] == "explain\n\na log line\n"


def test_silent_stdin_is_mentioned(project, server):
    server.replies("done")
    process = project.start("exec", "go", stdin=subprocess.PIPE)

    assert "waiting for stdin" in process.stderr.readline()
    assert process.communicate()[0] == "done\n"


def test_an_image_reaches_the_model(project, server):
    from PIL import Image

    Image.new("RGB", (4, 4)).save(project.root / "shot.png")
    server.replies("a black square")

    project.treadle("exec", "--image", "shot.png", "what is this?")

    assert "data:image/png;base64," in server.requests[0].text


@pytest.mark.parametrize(
    ("reply", "flags", "code"),
    [
        (ProviderError("no credit", "quota"), [], 1),
        (["half", ReplyEnd("max_tokens")], [], 3),
        (["I cannot.", ReplyEnd("refusal")], [], 3),
        (shell("true"), ["--max-steps", "1"], 3),
        (shell("true"), ["--approval", "always"], 4),
    ],
)
def test_the_exit_code_tells_how_the_turn_ended(project, server, reply, flags, code):
    server.replies(reply, "done")

    done = project.treadle("exec", *flags, "go")

    assert done.returncode == code
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "Give a prompt"),
        (["--continue", "go"], "no thread"),
        (["--resume", "../x", "go"], "no thread `../x`"),
        (["--cwd", "missing", "go"], "not a folder"),
        (["--image", "missing.png", "go"], "missing.png"),
        (["--output-schema", "missing.json", "go"], "missing.json"),
        (["--output-schema", "/dev/zero", "go"], "may hold 1 MB"),
        (["--model", "nowhere/m", "go"], "nowhere"),
        (["--profile", "fast", "go"], "Choose from: default, plan, minimal"),
        (["--sandbox", "readnly", "go"], "Did you mean `read-only`?"),
        (["--until", " ", "go"], "`until` must be text that is not blank"),
        (["--max-steps", "0", "go"], "at least 1"),
        (["--cwd", "~no-such-user", "go"], "is not a folder"),
    ],
)
def test_bad_usage_exits_2_and_names_the_cause(project, server, words, cause):
    done = project.treadle("exec", *words)

    assert (done.returncode, done.stdout, server.requests) == (2, "", [])
    assert cause in done.stderr
    assert "Traceback" not in done.stderr


def test_text_from_the_model_cannot_act_on_the_terminal(project, server):
    server.replies(["\x1b]0;title\x07", shell("echo \x1b[2J")], "done")

    assert "\x1b" not in project.treadle("exec", "go").stderr


def test_continue_and_resume_carry_the_history(project, server):
    server.replies("one", "other", "two", "three")
    first = json.loads(project.treadle("exec", "--json", "first").stdout.splitlines()[0])["thread_id"]
    project.treadle("exec", "--ephemeral", "aside")

    project.treadle("exec", "--continue", "second")
    project.treadle("exec", "--resume", first[:6], "third")

    assert [m["content"] for m in server.requests[-1].messages[1:]] == ["first", "one", "second", "two", "third"]


@pytest.mark.parametrize("closed", [0, 1, 2])
def test_a_standard_stream_that_was_closed_does_no_harm(project, server, closed):
    server.replies(shell("touch made"), "done")

    done = project.treadle("exec", "go", preexec_fn=lambda: os.close(closed))

    assert (done.returncode, project.files()) == (0, {"made": ""})
    assert done.stdout == ("" if closed == 1 else "done\n")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_closes_the_connection_and_the_turn_can_go_on(project, server, number):
    server.replies(["thinking", threading.Event()], "finished")
    process = project.start("exec", "go")
    request = server.wait_for(1)

    process.send_signal(number)

    assert process.wait() == 130
    assert request.abandoned.wait(30)
    assert project.treadle("exec", "--continue").stdout == "finished\n"


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["udno"], "Did you mean `treadle undo`?"),
        (["exce", "fix the test"], "Did you mean `treadle exec`?"),
        (["thread", "list"], "Did you mean `treadle threads`?"),
        (["help"], "Did you mean `treadle --help`?"),
        (["--model", "test/m", "exec", "go"], "Put `exec` first"),
        (["exec", "--modle=test/m", "go"], "Did you mean --model?"),
        (["undo", "--dryrun"], "Did you mean --dry-run?"),
        (["exec", "--add-dir", "missing", "go"], "missing does not exist"),
        (["read", "README"], "needs a terminal"),
        (["undo the rename"], "needs a terminal"),
        (["--continue", "continue"], "needs a terminal"),
        (["--", "undo"], "needs a terminal"),
    ],
)
def test_a_slip_on_the_command_line_is_not_taken_for_a_prompt(project, server, words, advice):
    done = project.treadle(*words)

    assert (done.returncode, server.requests) == (2, [])
    assert advice in done.stderr


def test_a_relative_added_folder_starts_at_the_working_folder(project, server):
    project.git("init", "-q")
    project.write("app/main.py", "")
    (beside := project.root.with_name("beside")).mkdir()
    server.replies(shell(f"echo made > {beside}/file"), "done")

    done = project.treadle("exec", "--add-dir", "../../beside", "go", cwd=project.root / "app")

    assert (done.returncode, (beside / "file").read_text()) == (0, "made\n")


def test_a_file_that_cannot_be_opened_is_named_in_plain_words(project, server):
    server.replies("done")
    project.treadle("exec", "go")

    assert project.treadle("export", "-o", "no/page").stderr == "treadle: no/page: No such file or directory.\n"


def test_an_ephemeral_run_does_not_advise_an_undo_that_would_revert_another_thread(project, server):
    server.replies(shell("touch made"), "done")

    assert "Changed 1 file (--ephemeral keeps no undo)" in project.treadle("exec", "--ephemeral", "go").stderr


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS takes only UTF-8 names")
def test_a_folder_whose_name_is_not_utf_8_is_refused_by_name(project, server):
    os.mkdir(folder := os.fsencode(project.root) + b"/caf\xe9")

    done = project.treadle("exec", "go", cwd=folder)

    assert (done.returncode, "caf\\xe9 is not UTF-8" in done.stderr) == (2, True)


def test_export_takes_the_folder_of_a_saved_replay(project, server, tmp_path):
    server.replies("the answer")
    project.treadle("exec", "go")
    project.treadle("replay", "--save", tmp_path / "saved")

    assert "the answer" in project.treadle("export", tmp_path / "saved").stdout


def test_the_undo_that_is_advised_works_from_where_the_command_was_run(project, server):
    project.write("my app/a.py", "")
    server.replies(shell("touch made"), "done")

    advice = project.treadle("exec", "--cwd", "my app", "go").stderr.split("`")[1]

    assert (project.treadle(*shlex.split(advice)[1:]).returncode, project.files()) == (0, {"my app/a.py": ""})
