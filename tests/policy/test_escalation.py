"""Grants, against the real sandbox."""

import shlex
import socketserver
import sys
import threading
from pathlib import Path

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


def test_what_a_line_is_seen_to_need_is_asked_for_once_before_it_runs(project, asking, user, outside, home):
    (home / "other").mkdir()
    user.says("once")

    result = project.call(shell("echo >> runs; touch ~/outside/a && echo > ~/other/b"), thread=asking())

    assert [prompt.rules for prompt in user.prompts] == [(f"writable({outside})", f"writable({home / 'other'})")]
    assert (result.status, project.read("runs")) == ("success", "\n")


def test_a_sandbox_denial_is_retried_once_and_the_model_sees_both_runs(project, asking, user, outside, home):
    (home / "other").mkdir()
    project.write("save.sh", "touch ~/outside/a && touch ~/other/b")
    user.says("once", "once")

    result = project.call(shell("cd . && sh save.sh"), thread=asking())

    assert [prompt.rules for prompt in user.prompts] == [(f"writable({outside})",)]
    assert ((outside / "a").exists(), result.status) == (True, "error")
    first, _, second = result.output.partition("run again")
    assert ("outside/a" in first, "other/b" in second) == (True, True)


def test_a_part_that_took_effect_is_not_repeated(project, asking, user, outside):
    project.write("save.sh", "touch ~/outside/a")
    thread = asking()
    user.says("once")

    result = project.call(shell("echo >> runs && sh save.sh"), thread=thread)
    project.call(shell("sh save.sh", escalate=result.output.split('escalate="')[1].split('"')[0]), thread=thread)

    assert (project.read("runs"), (outside / "a").exists(), len(user.prompts)) == ("\n", True, 1)


def test_with_nobody_to_ask_the_result_names_the_sandbox_and_the_denial_the_flag(project, model, outside):
    model.replies(shell("touch ~/outside/a"), "done")

    (denial,) = project.thread.run("go").denied

    assert shlex.split(denial.flag) == ["--add-dir", str(outside)]
    assert (model.results[-1].status, "sandbox" in model.results[-1].output) == ("denied", True)


def test_a_file_tool_asks_before_writing_outside(project, asking, user, outside):
    user.says("deny", "once")

    project.call(*(call("write", path=str(outside / name), content="x") for name in "ab"), thread=asking())

    assert [path.name for path in outside.iterdir()] == ["b"]


@pytest.mark.parametrize("path", ["~/new", "~/outside/new/file"])
def test_the_flag_for_a_new_file_outside_allows_it(project, server, outside, path):
    server.replies(*[call("write", path=path, content="x"), "done"] * 2)
    flags = project.treadle("exec", "go").stderr.partition("To allow it, add: ")[2].splitlines()[0]

    project.treadle("exec", "go", *shlex.split(flags))

    assert Path(path).expanduser().read_text() == "x"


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
    repository.write(".env", "DB_PASSWORD=inventory\n")
    load = shell('. ./.env; test "$DB_PASSWORD" = inventory')
    thread = asking()
    assert "inventory" not in repository.call(shell("cat .env"), thread=thread).output
    user.says("project")

    repository.call(shell("true", escalate="dotenv # the app needs it"), thread=thread)

    assert repository.call(load, thread=thread).status == "success"
    assert "inventory" not in repository.call(call("read", path=".env"), thread=thread).output
    assert [prompt.rules for prompt in user.prompts] == [("dotenv(*)",)]


@pytest.fixture
def database():
    """A server of the user's own, and a command that greets it."""

    class Greeter(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.sendall(b"hello\n")

    with socketserver.TCPServer(("127.0.0.1", 0), Greeter) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        port = server.server_address[1]
        yield f"localhost:{port}", f"head -1 </dev/tcp/127.0.0.1/{port}"
        server.shutdown()


def test_a_connection_waits_for_one_answer_which_ends_with_its_call(project, asking, user, database):
    host, greet = database
    thread = asking()
    user.says("once", "deny")

    first, second = (project.call(shell(f"{greet} && {greet}"), thread=thread) for _ in range(2))

    assert (first.output, second.status) == ("hello\nhello\n", "denied")
    assert [prompt.rules for prompt in user.prompts] == [(f"host({host})",)] * 2


def test_a_host_that_is_denied_for_good_beats_the_settings(project, asking, user, database):
    host, greet = database
    user.says("never", "once")
    project.call(shell(greet), thread=asking())

    result = project.call(shell(greet), thread=asking(allow_hosts=[host]))

    assert (result.status, len(user.prompts)) == ("denied", 1)


def test_a_denied_host_is_reported_even_if_the_line_ends_well(project, model, database):
    host, greet = database
    model.replies(shell(f"{greet}; true"), "done")

    (denial,) = project.agent(deny_hosts=[host]).thread().run("go").denied

    assert denial.flag == ""


def test_exec_exits_with_4_and_prints_a_flag_that_works(repository, server, database):
    host, greet = database
    server.replies(shell(greet), "done", shell(greet), "done")

    denied = repository.treadle("exec", "go")

    assert (denied.returncode, f"--allow-host {host}" in denied.stderr) == (4, True)
    assert repository.treadle("exec", "go", "--allow-host", host).returncode == 0


@pytest.fixture
def no_backend():
    return {"sandbox_backend": "landlock" if sys.platform == "darwin" else "seatbelt"}


def test_with_no_backend_and_nobody_to_ask_the_turn_stops(project, model, no_backend):
    model.replies(shell("touch m"))

    finished = project.agent(**no_backend).thread().run("go")

    assert (finished.stop, project.files()) == ("error", {})
    assert "--sandbox off" in finished.error


def test_with_no_backend_the_user_is_asked(project, asking, user, no_backend):
    user.says("deny", "thread")

    project.call(shell("touch a"), shell("touch b"), call("write", path="c", content=""), thread=asking(**no_backend))

    assert (set(project.files()), len(user.prompts)) == ({"b", "c"}, 2)
