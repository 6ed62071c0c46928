import json

import pytest

from treadle.limits.small_models import MAX_NUDGES, ONLY_ANNOUNCED, ONLY_QUOTED, ONLY_TOLD, STILL_FAILING
from treadle.testing import call, shell

TOLD = "Change it to:\n```python\nx = 2\n```"


@pytest.fixture
def thread(project):
    return project.agent(profile="minimal").thread()


def notes(thread):
    return [message.text for message in thread.state.messages if message.kind == "note"]


def test_a_small_model_is_told_once_which_files_there_are(project, model, thread):
    for name in ("a.py", "src/b.py", ".env"):
        project.write(name, "")
    model.replies("one", "two")

    thread.run("hi")
    thread.run("again")

    assert notes(thread) == ["Files here: a.py, src/"]


def test_a_small_model_is_shown_fewer_arguments_but_may_use_them_all(project, model, thread):
    project.write("sub/here.txt", "")

    result = project.call(shell("ls", workdir="sub"), thread=thread)

    assert "here.txt" in result.output
    assert "workdir" not in next(tool for tool in model.requests[0].tools if tool.name == "shell").schema["properties"]


def test_code_that_is_only_shown_gets_a_nudge_to_apply_it(project, model, thread):
    model.replies(TOLD, call("write", path="a.py", content="x = 2\n"), TOLD)

    thread.run("set x to 2")

    assert notes(thread) == [ONLY_TOLD]
    assert project.read("a.py") == "x = 2\n"


def test_a_call_in_a_code_block_does_not_run_and_gets_a_nudge(project, server):
    written = json.dumps({"name": "shell", "arguments": {"command": "echo x >> ran"}})
    server.replies(f"I will run this:\n```\n{written}\n```", written, "done")

    (thread := project.agent(model="test/m", profile="minimal").thread()).run("go")

    assert notes(thread) == [ONLY_QUOTED]
    assert project.read("ran") == "x\n"


def test_a_step_that_is_only_announced_gets_a_nudge(model, thread):
    model.replies("I will read the file.", "Done. Let me know if you need more.")

    thread.run("go")

    assert notes(thread) == [ONLY_ANNOUNCED]


@pytest.mark.parametrize("blind", [call("read", path="a.txt"), call("write", path="a.txt", content="a guess")])
def test_a_reply_ends_where_it_runs_on_blindly(project, model, thread, blind):
    project.write("a.txt", "mine")

    project.call(call("read", path="a.txt"), blind, shell("rm a.txt"), thread=thread)

    assert len(model.results) == 1
    assert project.read("a.txt") == "mine"


def test_of_calls_written_as_bare_json_only_the_first_runs(project, server):
    calls = [{"name": "shell", "arguments": {"command": f"touch {name}"}} for name in "ab"]
    server.replies(list("\n".join(map(json.dumps, calls))), "done")

    project.agent(model="test/m", profile="minimal").thread().run("go")

    assert list(project.files()) == ["a"]


@pytest.mark.parametrize("text", ["a line\n" * 300, '"""A docstring."""\n'], ids=["long", "docstring"])
def test_a_small_model_is_offered_edit_once_it_has_read_what_it_could_not_write_again(project, server, text):
    server.configure(window=8192)
    project.write("easy.py", "x = 1\n")
    project.write("hard.py", text)
    server.replies(call("read", path="easy.py"), call("read", path="hard.py"), "done")

    project.agent(model="test/m").thread().run("go")

    offered = [[tool["function"]["name"] for tool in request.body["tools"]] for request in server.requests]
    assert offered == [["shell", "read", "write"]] * 2 + [["shell", "read", "write", "edit"]]


def test_stopping_on_a_failure_gets_a_few_nudges_and_is_then_accepted(model, thread):
    model.replies(shell("false"), *["It cannot be done."] * (MAX_NUDGES + 1))

    assert thread.run("go").stop == "end_turn"
    assert notes(thread) == [STILL_FAILING] * MAX_NUDGES


def test_a_file_is_not_overwritten_unread(project, model, thread):
    project.write("a.txt", "mine")
    write = call("write", path="a.txt", content="new")
    model.replies(write, call("read", path="a.txt"), write, "done")

    thread.run("go")

    assert [result.status for result in model.results] == ["error", "success", "success"]
    assert model.results[1].output == "Contents of a.txt:\n```\nmine\n```"
    assert project.read("a.txt") == "new"


@pytest.mark.parametrize(("task", "first"), [("add odd", "error"), ("rename even to odd", "success")])
def test_a_write_that_loses_a_function_unasked_is_refused_once(project, model, thread, task, first):
    project.write("a.py", "def even(n): ...\n")
    write = call("write", path="a.py", content="def odd(n): ...\n")
    model.replies(call("read", path="a.py"), write, write, "done")

    thread.run(task)

    assert [result.status for result in model.results[1:]] == [first, "success"]
    assert ("would delete even from a.py" in model.results[1].output) == (first == "error")


def test_a_rewritten_file_keeps_its_last_newline(project, model, thread):
    for name, data in {"lf": b"old\n", "crlf": b"old\r\n", "emptied": b"old\n"}.items():
        (project.root / name).write_bytes(data)
    contents = {"lf": "new", "crlf": "new", "emptied": ""}
    writes = [call("write", path=name, content=content) for name, content in contents.items()]
    model.replies([call("read", path=name) for name in contents], writes, "done")

    thread.run("go")

    assert [(project.root / name).read_bytes() for name in contents] == [b"new\n", b"new\r\n", b""]


@pytest.mark.parametrize(
    ("name", "before", "refused"),
    [("a.py", "x = (1)\n", True), ("a.json", "[1]", True), ("a.json", "[1] // a dialect", False), ("a.md", "1", False)],
)
def test_an_edit_that_would_break_the_syntax_is_refused(project, model, thread, name, before, refused):
    project.write(name, before)
    model.replies(call("edit", path=name, old_text="1", new_text="(1"), shell("true"), "done")

    thread.run("go")

    assert ("would break" in model.results[0].output) == refused == (project.read(name) == before)


def test_other_profiles_get_no_coaching(project, model):
    project.write("a.txt", "mine")
    model.replies(TOLD, call("write", path="a.txt", content="new"), "done")

    project.thread.run("explain")
    project.thread.run("write")

    assert notes(project.thread) == []
    assert project.read("a.txt") == "new"
