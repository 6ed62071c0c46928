"""Grants, against the real sandbox."""

import shlex

import pytest

from treadle.testing import call, shell


@pytest.fixture
def outside(home):
    (home / "outside").mkdir()
    return home / "outside"


def test_the_model_asks_up_front_for_a_path_and_gets_only_that(project, asking, user, outside, home):
    user.says("once")
    thread = asking()

    project.call(shell("touch ~/outside/a; touch ~/b; true", escalate="write ~/outside # to save it"), thread=thread)
    project.call(shell("touch ~/outside/later; true"), thread=thread)

    assert [path.name for path in outside.iterdir()] == ["a"]
    assert not (home / "b").exists()
    assert "to save it" in user.prompts[0].reason
    assert user.prompts[0].rules == (f"writable({outside})",)


def test_a_remembered_path_needs_no_escalation_afterwards(project, asking, user, outside):
    user.says("project")
    project.call(shell("true", escalate=f"write {outside}"), thread=asking())

    project.call(shell("touch ~/outside/a"), call("write", path="~/outside/b", content=""), thread=asking())

    assert sorted(path.name for path in outside.iterdir()) == ["a", "b"]
    assert len(user.prompts) == 1


def test_an_escalation_that_is_not_understood_says_how_to_write_it(project):
    result = project.call(shell("touch m", escalate="please"))

    assert (result.ran, "write ~/" in result.output) == (False, True)


def test_a_sandbox_denial_is_retried_once_with_the_narrowest_grant(project, asking, user, outside, home):
    (home / "other").mkdir()
    user.says("once", "once")

    result = project.call(shell("echo >> runs; touch ~/outside/a && touch ~/other/b"), thread=asking())

    assert [prompt.rules for prompt in user.prompts] == [(f"writable({outside})",)]
    assert project.read("runs") == "\n\n"
    assert (outside / "a").exists()
    assert result.status == "error"
    assert "sandbox" in result.output


def test_with_nobody_to_ask_the_result_names_the_sandbox_and_the_denial_the_flag(project, model, outside):
    model.replies(shell("touch ~/outside/a"), "done")

    (denial,) = project.thread.run("go").denied

    assert shlex.split(denial.flag) == ["--add-dir", str(outside)]
    assert (model.results[-1].status, "sandbox" in model.results[-1].output) == ("denied", True)


def test_a_file_tool_asks_before_writing_outside(project, asking, user, outside):
    user.says("deny", "once")

    project.call(*(call("write", path=str(outside / name), content="x") for name in "ab"), thread=asking())

    assert [path.name for path in outside.iterdir()] == ["b"]


def test_an_approved_command_leaves_the_sandbox(project, asking, user, outside):
    user.says("once")

    project.call(shell("touch ~/outside/a", escalate="unsandboxed # it must"), thread=asking())

    assert (outside / "a").exists()


def test_plan_mode_asks_for_no_change_and_can_still_read_history(repository, asking, user):
    thread = asking(profile="plan", allow=["git *", "unsandboxed(*)"])
    user.says("once", "once")

    result = repository.call(
        shell("echo x > f"), shell("touch g", escalate="unsandboxed"), shell("git log"), thread=thread
    )

    assert (set(repository.files()), user.prompts) == ({"a.py"}, [])
    assert "first" in result.output


def test_one_remembered_grant_lets_commands_load_the_dotenv_and_still_not_read(repository, asking, user):
    repository.write(".env", "DB_NAME=inventory\n")
    load = shell('. ./.env; test "$DB_NAME" = inventory')
    thread = asking()
    assert "inventory" not in repository.call(shell("cat .env"), thread=thread).output
    user.says("project")

    repository.call(shell("true", escalate="dotenv # the app needs it"), thread=thread)

    assert repository.call(load, thread=thread).status == "success"
    assert "inventory" not in repository.call(call("read", path=".env"), thread=thread).output
    assert [prompt.rules for prompt in user.prompts] == [("dotenv(*)",)]
