"""Restrictions stay with a thread, and an interrupted turn goes on as it began."""

import json
import signal
import threading
from dataclasses import dataclass

import pytest

from treadle import ConfigError, ReplyEnd
from treadle.events import Usage
from treadle.features import Settings, trust
from treadle.testing import call, shell

RESTRICTIONS = {
    "sandbox": "read-only",
    "deny": ("touch",),
    "ask": ("git push",),
    "deny_hosts": ("example.com",),
    "approval": "always",
    "restricted": True,
    "profile": "plan",
    "max_cost": 5.0,
    "max_tokens": 900_000,
    "max_steps": 7,
}
each_restriction = pytest.mark.parametrize(("key", "value"), RESTRICTIONS.items())


def saved(project, **settings):
    """The id of a closed thread that has had one turn."""
    project.model.replies("done")
    with project.agent(**settings).thread() as thread:
        thread.run("go")
    return thread.id


def resumed(project, id=None, **options):
    with project.agent(personal=True).resume(id, **options) as thread:
        return thread.settings


@each_restriction
@pytest.mark.parametrize("given_to", ["agent", "thread", "resume", "configure"])
def test_a_restriction_outlasts_an_undo_a_fork_and_a_resume(project, model, key, value, given_to):
    def given(place):
        return {key: value} if place == given_to else {}

    model.replies("done")
    with (agent := project.agent(**given("agent"))).thread(**given("thread")) as thread:
        thread.run("go")
    with agent.resume(**given("resume")) as thread:
        thread.configure(**given("configure"))
        early_fork = agent.threads.fork(thread.id, 1)
        thread.undo()

    for id in (thread.id, thread.id, agent.threads.fork(thread.id), early_fork):
        assert getattr(resumed(project, id), key) == value


@pytest.mark.parametrize("key", ["sandbox", "approval", "profile", "max_cost", "max_tokens", "max_steps"])
def test_a_restriction_from_a_variable_stays(project, monkeypatch, key):
    monkeypatch.setenv(f"TREADLE_{key.upper()}", str(RESTRICTIONS[key]))
    saved(project)
    monkeypatch.delenv(f"TREADLE_{key.upper()}")

    assert getattr(resumed(project), key) == RESTRICTIONS[key]


@each_restriction
def test_lifting_one_restriction_is_for_good_and_leaves_the_others(project, key, value):
    saved(project, **RESTRICTIONS)
    left = RESTRICTIONS | {key: getattr(Settings(), key)}

    for settings in (resumed(project, lift=[key]), resumed(project)):
        assert {name: getattr(settings, name) for name in RESTRICTIONS} == left


def test_lifting_all_leaves_those_of_the_settings_file(project):
    saved(project, **RESTRICTIONS)
    project.configure('deny = ["rm"]')

    settings = resumed(project, lift="all")

    assert (settings.deny, settings.sandbox, settings.profile) == (("rm",), "workspace-write", None)


def test_a_mistaken_lift_is_refused_and_lifts_nothing(project):
    saved(project, sandbox="read-only")

    with pytest.raises(ConfigError, match="`sandbx` cannot be lifted"):
        resumed(project, lift=["sandbox", "sandbx"])

    assert resumed(project).sandbox == "read-only"


def test_a_new_value_replaces_the_kept_one_and_rules_add_up(project):
    saved(project, max_steps=3, deny=["rm"], sandbox="read-only")
    with project.agent().resume() as thread:
        thread.configure(profile="plan")

    resumed(project, max_steps=30, deny=["mv"], sandbox="workspace-write", profile="default")

    settings = resumed(project)
    assert (settings.max_steps, settings.sandbox, {*settings.deny}) == (30, "workspace-write", {"rm", "mv"})
    assert settings.profile in (None, "default")


@pytest.mark.parametrize(
    ("key", "kept", "in_file"),
    [("sandbox", "workspace-write", "read-only"), ("max_steps", 50, 5), ("profile", "minimal", "plan")],
)
def test_what_is_kept_never_loosens_a_settings_file(project, key, kept, in_file):
    saved(project, **{key: kept})
    project.configure(f"{key} = {json.dumps(in_file)}")

    assert getattr(resumed(project), key) == in_file


def test_what_loosens_is_not_kept(project, tmp_path):
    loose = {"sandbox": "off", "allow": ["rm"], "allow_hosts": ["example.com"], "writable_roots": [tmp_path]}
    saved(project, **loose, pass_env=["TOKEN"])

    settings = resumed(project)

    assert [key for key in (*loose, "pass_env") if getattr(settings, key) != getattr(Settings(), key)] == []


def test_a_sub_agent_that_is_resumed_alone_has_its_parents_restrictions(project, model):
    model.replies(call("agent", task="look"), "seen", "done")
    with project.agent(sandbox="read-only", deny=["rm"]).thread() as thread:
        (id,) = {event.thread_id for event in thread.stream("go") if event.type == "sub_agent_event"}

    settings = resumed(project, id)

    assert (settings.sandbox, settings.deny) == ("read-only", ("rm",))


@pytest.mark.parametrize(
    ("flags", "key"), [(("--sandbox", "read-only"), "sandbox"), (("--deny", "touch"), "deny")], ids=["sandbox", "deny"]
)
def test_exec_keeps_a_flag_and_says_how_to_lift_it(project, server, flags, key):
    server.replies(shell("echo"), "done", "done", shell("touch made"), "done", shell("touch made"), "done")
    project.treadle("exec", "one", *flags)
    project.treadle("exec", "two", "--continue")
    assert project.treadle("undo").returncode == 0

    kept = project.treadle("exec", "--continue", "three")
    assert (kept.returncode, project.files()) == (4, {}), kept.stderr
    assert f"This thread keeps {key}" in kept.stderr and "--lift" in kept.stderr

    lifted = project.treadle("exec", "--continue", "--lift", key, "four")
    assert (lifted.returncode, project.files()) == (0, {"made": ""})
    assert "keeps" not in lifted.stderr


@pytest.mark.parametrize("flags", [("--continue", "--lift", "sandbx"), ("--lift", "sandbox")], ids=" ".join)
def test_a_lift_that_cannot_work_is_an_error_of_usage(project, server, flags):
    server.replies("done")
    project.treadle("exec", "one")

    done = project.treadle("exec", "two", *flags)

    assert (done.returncode, len(server.requests)) == (2, 1)
    assert "lift" in done.stderr


def test_the_terminal_app_keeps_restrictions_through_a_fork_until_they_are_lifted(project, server, threads, launch):
    server.replies("done", shell("touch made"), "It was refused.", shell("touch made"), "It worked.")
    project.treadle("exec", "one", "--deny", "touch")

    app = launch("--continue")
    app.sees("This thread keeps deny")
    app.at_rest()
    app.send("/fork")
    app.sees("You are now in a copy")
    app.send("two")
    app.sees("It was refused.")
    app.at_rest()
    app.send("/quit")
    assert (app.exit_code(), project.files()) == (0, {})
    for status in threads.active():  # an open thread can get no --lift
        threads.wait(status.id)

    app = launch("--continue", "--lift", "deny")
    app.at_rest()
    app.send("three")
    app.sees("It worked.")
    assert project.files() == {"made": ""}


@pytest.mark.parametrize("method", ["session/load", "session/resume"])
def test_an_editor_keeps_restrictions(project, server, open_editor, method):
    server.replies("done", shell("touch made"), "done")
    first = open_editor("--deny", "touch")
    first.call("session/set_mode", sessionId=(session := first.new()), modeId="plan")
    first.prompt(session, "one")
    first.leave()

    editor = open_editor()
    assert editor.load(session, method)["modes"]["currentModeId"] == "plan"
    editor.call("session/set_mode", sessionId=session, modeId="default")
    editor.prompt(session, "two")

    assert project.files() == {}
    assert "This thread keeps deny" in json.dumps(editor.frames)


def interrupt(project, server, how, *flags, steps=0):
    """Start a turn, and end its process during the request after `steps` whole ones."""
    server.replies(*(shell(f"echo {step}") for step in range(steps)), threading.Event())
    process = project.start("exec", "go", *flags)
    server.wait_for(steps + 1)
    process.send_signal(how)
    assert process.wait() == {signal.SIGINT: 130, signal.SIGKILL: -9}[how]


each_interruption = pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT], ids=lambda how: how.name)


@each_interruption
def test_an_interrupted_turn_goes_on_with_its_goal_and_shape_and_the_next_has_neither(project, server, tmp_path, how):
    (schema := tmp_path / "schema.json").write_text('{"type": "object", "required": ["count"]}')
    interrupt(project, server, how, "--until", "test -f made", "--output-schema", schema)
    server.replies("all done", shell("touch made"), "in prose", '{"count": 1}', shell("rm made"), "in prose")

    done = project.treadle("exec", "--continue")
    assert (done.returncode, done.stdout, project.files()) == (0, '{"count":1}\n', {"made": ""})

    done = project.treadle("exec", "--continue", "now remove it")
    assert (done.returncode, done.stdout) == (0, "in prose\n")


@each_interruption
def test_an_interrupted_turn_has_the_steps_that_were_left_and_then_a_fresh_budget(project, server, how):
    interrupt(project, server, how, "--max-steps", "5", steps=3)
    server.script = lambda request: shell(f"echo {len(server.requests)}")

    for expected in (2, 5):
        before = len(server.requests)
        done = project.treadle("exec", "--continue")
        assert (done.returncode, len(server.requests) - before) == (3, expected)
        assert "--max-steps 5" in done.stderr


def test_an_interrupted_turn_has_the_tokens_that_were_left(project, server):
    server.replies([shell("echo"), ReplyEnd(usage=Usage(100, 30_000))], threading.Event())
    process = project.start("exec", "go", "--max-tokens", "100000")
    server.wait_for(2)
    process.kill()
    process.wait()
    server.replies([shell("echo again"), ReplyEnd(usage=Usage(100, 39_800))], "done")

    done = project.treadle("exec", "--continue")

    assert done.returncode == 3 and "--max-tokens 100000" in done.stderr
    assert project.treadle("exec", "--continue").stdout == "done\n"


def test_a_cancelled_turn_goes_on_to_a_value_of_its_type(project, model):
    @dataclass
    class Count:
        files: int

    model.replies(lambda _: project.thread.cancel() or "", '{"files": 2}')

    assert project.thread.run("count", output=Count).stop == "cancelled"
    assert project.thread.run().value == Count(2)


@pytest.fixture
def agent(project, tmp_path):
    """An agent in a trusted project, beside another one. Each has settings of its own."""
    project.write(".treadle/config.toml", 'allow = ["ours"]\nsandbox = "off"')
    (tmp_path / "other/.treadle").mkdir(parents=True)
    (tmp_path / "other/.treadle/config.toml").write_text('deny = ["theirs"]')
    trust(project.agent().folders, project.root)
    return project.agent(max_steps=9)


def terms(thread):
    return thread.settings.allow, thread.settings.deny, thread.settings.sandbox, thread.settings.max_steps


def test_a_thread_in_another_project_follows_that_ones_settings_once_they_are_trusted(agent, model, tmp_path, caplog):
    model.replies("done")
    with agent.thread(cwd=tmp_path / "other") as thread:
        thread.run("go")
        assert terms(thread) == ((), (), "workspace-write", 9)
    assert "treadle trust" in caplog.text

    trust(agent.folders, tmp_path / "other")

    theirs = ((), ("theirs",), "workspace-write", 9)
    assert terms(agent.thread(cwd=tmp_path / "other")) == terms(agent.resume(thread.id)) == theirs


def test_a_thread_that_is_moved_to_another_project_follows_that_one(agent, tmp_path):
    trust(agent.folders, tmp_path / "other")
    (thread := agent.thread()).close()

    assert terms(agent.resume(thread.id, cwd=tmp_path / "other")) == ((), ("theirs",), "workspace-write", 9)


def test_a_copy_and_a_folder_inside_keep_the_agents_settings(agent, project, tmp_path):
    inside = project.write("src/app.py", "").parent

    ours = (("ours",), (), "off", 9)
    assert terms(agent.thread(cwd=tmp_path / "other", is_copy=True)) == terms(agent.thread(cwd=inside)) == ours


def test_a_repository_inside_the_agents_folder_is_another_project(agent, project):
    project.git("init", "vendor")

    assert terms(agent.thread(cwd=project.root / "vendor")) == ((), (), "workspace-write", 9)
