import pytest

from treadle.limits.coaching import MOST_NUDGES, ONLY_TOLD, STILL_FAILING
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


def test_stopping_on_a_failure_gets_a_few_nudges_and_is_then_accepted(model, thread):
    model.replies(shell("false"), *["It cannot be done."] * (MOST_NUDGES + 1))

    assert thread.run("go").stop == "end_turn"
    assert notes(thread) == [STILL_FAILING] * MOST_NUDGES


def test_a_file_is_not_overwritten_unread(project, model, thread):
    project.write("a.txt", "mine")
    write = call("write", path="a.txt", content="new")
    model.replies(write, call("read", path="a.txt"), write, "done")

    thread.run("go")

    assert [result.status for result in model.results] == ["error", "success", "success"]
    assert model.results[1].output == "mine"
    assert project.read("a.txt") == "new"


@pytest.mark.parametrize(
    ("name", "before", "reported"),
    [("a.py", "x = (1)\n", True), ("a.json", "[1]", True), ("a.json", "[1] // a dialect", False), ("a.md", "1", False)],
)
def test_an_edit_that_breaks_the_syntax_says_so(project, model, thread, name, before, reported):
    project.write(name, before)
    model.replies(call("edit", path=name, old_text="1", new_text="(1"), shell("true"), "done")

    thread.run("go")

    assert ("That broke the file" in model.results[0].output) == reported


def test_other_profiles_get_no_coaching(project, model):
    project.write("a.txt", "mine")
    model.replies(TOLD, call("write", path="a.txt", content="new"), "done")

    project.thread.run("explain")
    project.thread.run("write")

    assert notes(project.thread) == []
    assert project.read("a.txt") == "new"
