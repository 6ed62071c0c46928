import os
import shutil

import pytest

from treadle import tool
from treadle.events import ToolCall
from treadle.testing import assert_replays, call, shell


def test_a_replay_starts_from_the_threads_own_files_and_touches_neither_workspace_nor_model(repository, server):
    edit = call("edit", path=str(repository.root / "value.txt"), old_text="wrong", new_text="right")
    server.replies(shell("cat value.txt; pwd"), edit, shell("git status --short; echo x >> log"), "done")
    repository.treadle("exec", "fix it")
    repository.write("value.txt", "mine")

    done = repository.treadle("replay")

    assert (done.returncode, done.stdout) == (0, "0 of 3 tool results differ.\n"), done.stderr
    assert (repository.files(), len(server.requests)) == ({"value.txt": "mine", "log": "x\n"}, 4)


def test_a_replay_reports_where_results_differ(repository, server):
    server.replies(shell("echo same"), shell("echo token $RANDOM$RANDOM$RANDOM"), "done")
    repository.treadle("exec", "go")

    done = repository.treadle("replay")

    assert done.returncode == 1
    assert done.stdout.startswith("Step 2: shell echo token")
    assert "\n+token " in done.stdout
    assert repository.treadle("replay", "--ignore", r"token \d+").returncode == 0


def test_a_saved_thread_is_a_regression_test_that_needs_nothing_else(repository, model, tmp_path):
    def ticket_tool(answer):
        @tool
        def ticket() -> str:
            """Fetch the ticket."""
            return answer

        return ticket

    repository.write("site.pem", "hush")
    model.replies(call("ticket"), "read it", call("agent", task="look"), shell("cat value.txt"), "it is wrong", "done")
    with repository.agent(tools=[ticket_tool("open")]).thread() as thread:
        thread.run("first")
        thread.run("second")
    repository.treadle("replay", "--save", saved := tmp_path / "saved")
    shutil.rmtree(repository.root)
    shutil.rmtree(repository.home)

    assert [path.name for path in (saved / "files").iterdir()] == ["value.txt"]
    assert_replays(saved, tools=[ticket_tool("open")])
    with pytest.raises(AssertionError, match=r"-open\n\+closed"):
        assert_replays(saved, tools=[ticket_tool("closed")])
    (saved / "files/value.txt").write_text("other\n")
    with pytest.raises(AssertionError, match=r"-wrong\n\+other"):
        assert_replays(saved, tools=[ticket_tool("open")])


def test_a_file_whose_name_is_not_utf8_is_saved_with_the_thread(project, model, tmp_path):
    project.write(name := os.fsdecode(b"caf\xe9"), "kept")
    model.replies(shell("touch new"), "done")
    with project.agent().thread() as thread:
        thread.run("go")

    project.treadle("replay", "--save", saved := tmp_path / "saved")

    assert (saved / "files" / name).read_text() == "kept"


def test_an_undone_turn_is_not_replayed(project, model):
    project.call(shell("echo a >> log"))
    project.thread.undo()
    project.call(shell("echo b >> log; cat log"))
    project.thread.close()

    assert project.treadle("replay").stdout == "0 of 1 tool results differ.\n"


def test_a_call_that_was_denied_is_not_run(project, model):
    ran = []

    @tool(needs_approval=True)
    def deploy() -> str:
        """Deploy."""
        ran.append(True)
        return "deployed"

    with project.agent(tools=[deploy], on_approval=lambda _: False).thread() as thread:
        assert project.call(call("deploy"), thread=thread).status == "denied"

    assert_replays(thread.journal_path, tools=[deploy], on_approval=lambda _: True)
    assert not ran


def test_a_garbled_call_is_no_difference(project):
    with project.thread:
        project.call(ToolCall("", "shell", '{"comm'))

    assert_replays(project.thread.journal_path)
