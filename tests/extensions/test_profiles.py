import pytest

from treadle.testing import call, shell


def offered(project, model, **options):
    model.replies("done")
    project.agent(**options).thread().run("go")
    return [spec.name for spec in model.requests[-1].tools]


def test_each_built_in_profile_offers_its_tools(project, model):
    assert offered(project, model, profile="minimal") == ["shell", "read", "write", "edit"]
    assert set(offered(project, model)) - set(offered(project, model, profile="plan")) == {"write", "edit"}


def test_a_users_profile_chooses_tools_model_and_prompt(project, model):
    profiles = {"docs": {"tools": ["read", "fetch"], "model": "scripted/writer", "prompt": "Write plainly."}}
    assert offered(project, model, profiles=profiles, profile="docs") == ["read", "fetch"]
    assert (model.requests[0].model.id, "Write plainly." in model.requests[0].system) == ("scripted/writer", True)


def test_switching_to_plan_mid_thread_stops_writes_even_with_the_sandbox_off(project):
    thread = project.agent(sandbox="off", on_approval=lambda _: True).thread()
    project.call(shell("echo 1 > f"), thread=thread)

    thread.configure(profile="plan")
    project.call(
        shell("echo 2 > f"), shell("echo 3 > f", escalate=True), call("write", path="f", content=""), thread=thread
    )

    assert project.files() == {"f": "1\n"}


@pytest.mark.parametrize("api", ["chat", "responses", "anthropic", "gemini"])
@pytest.mark.parametrize(("profile", "most"), [("default", 10_000), ("minimal", 2700)])
def test_the_first_request_is_small(project, server, api, profile, most):
    server.configure(api=api)
    server.replies("done")
    assert project.treadle("exec", "--profile", profile, "Say hello").returncode == 0
    assert len(server.requests[0].raw) <= most


def test_a_name_in_a_profile_that_is_no_tool_gets_a_warning(project, model, caplog):
    profiles = {"docs": {"tools": ["read", "Bash", "web_*", "mcp__docs__search"], "listed": ["read", "gerp"]}}

    assert offered(project, model, profiles=profiles, profile="docs") == ["read"]
    assert [message.split("`")[3] for message in caplog.messages] == ["Bash", "gerp"]


def test_the_tools_that_prompts_and_results_name_are_offered_and_ask_user_if_someone_can_answer(project, model):
    unattended = set(offered(project, model))

    assert unattended >= {"job", "skill", "recall", "plan", "fetch", "explore"}
    assert set(offered(project, model, on_question=str)) - unattended == {"ask_user"}


def test_the_prompt_gives_the_root_the_git_state_and_the_sandbox_and_a_change_comes_as_a_note(project, model):
    project.git("init")
    (folder := project.root / "src").mkdir()
    thread = project.agent(cwd=folder, allow_hosts=["pypi.test"]).thread()
    model.replies("one", "two")

    thread.run("go")
    project.git("switch", "-c", "topic")
    thread.run("again")

    first, second = model.requests
    assert f"Workspace root: {project.root}. Git is on the branch main." in first.system
    assert all(rule in first.system for rule in ("pypi.test", "/tmp", ".env", "git commit"))
    assert second.system == first.system and "branch topic" in second.messages[-2].text


def test_an_explorer_searches_and_can_change_nothing(project, model):
    model.replies(call("explore", task="Find x"), shell("touch made"), "It is in a.py", "done")

    project.thread.run("go")

    assert {spec.name for spec in model.requests[1].tools} == {"read", "grep", "glob", "shell", "job", "recall"}
    assert "It is in a.py" in model.results[-1].output and project.files() == {}
