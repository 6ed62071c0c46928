"""Going back to a turn or a step, in the library and from the command line."""

import os
import pty
import threading

import pytest

from treadle import Compaction, ConfigError, TreadleError
from treadle.errors import ThreadBusy
from treadle.testing import call, shell

from support.undo import Session, commit, fill, paths, sparse, tree


@pytest.fixture
def worked(project, session):
    session.turn("echo 1 > a", prompt="one")
    session.turn("echo 2 > a", "echo 2 > b", prompt="two")
    session.turn("rm a", prompt="three")
    return session


def test_points_are_the_turns_and_their_steps(worked):
    points = {point.name: point for point in worked.points()}

    assert list(points) == ["1", "1.1", "1.2", "2", "2.1", "2.2", "2.3", "3", "3.1", "3.2"]
    assert (points["2"].label, paths(points["2"].changes)) == ("two", ["a", "b"])
    assert (points["2.2"].label, paths(points["2.2"].changes)) == ("script echo 2 > b", ["b"])


def test_undos_and_redos_stack_across_processes(project, worked):
    state = worked.thread.state
    worked.undo()
    worked.undo()
    assert (worked.prompts, project.files()) == (["one"], {"a": "1\n"})
    assert worked.thread.state.usage == state.usage
    worked.close()

    later = Session(project, resume=True)
    later.redo()
    assert (later.prompts, project.files()) == (["one", "two"], {"a": "2\n", "b": "2\n"})
    later.redo()
    assert (later.thread.state, project.files()) == (state, {"b": "2\n"})
    with pytest.raises(TreadleError, match="nothing to redo"):
        later.redo()


def test_a_thread_goes_on_from_the_step_that_it_went_back_to(project, model, worked):
    worked.undo("2.2")
    assert project.files() == {"a": "2\n"}

    worked.turn("touch c", prompt="")

    sent = [c.arguments for message in model.requests[-1].messages for c in message.calls]
    assert sent == ['{"text":"echo 1 > a"}', '{"text":"echo 2 > a"}', '{"text":"touch c"}']
    assert [point.name for point in worked.points()] == ["1", "1.1", "1.2", "2", "2.1", "4", "4.1", "4.2"]
    worked.undo(2)
    assert project.files() == {"a": "1\n"}


def test_undo_goes_back_past_a_rewrite_of_the_history(worked):
    worked.thread._context.engine.rewrite(worked.thread.state.messages[-1:], "compaction")

    worked.undo()

    assert worked.prompts == ["one", "two"]


def test_a_pinned_note_outlasts_an_undo(model, worked):
    worked.thread.feature(Compaction).pin("Use tabs.")
    worked.undo(2)

    worked.turn()

    request = model.requests[-1]
    assert "Use tabs." in "".join((request.system, *(message.text for message in request.messages)))


def test_undoing_only_the_files_tells_the_model(project, worked):
    worked.undo(conversation=False)
    worked.undo(conversation=False)

    assert (worked.prompts, project.files()) == (["one", "two", "three"], {"a": "1\n"})
    assert worked.thread.state.messages[-1].text == "The user undid your changes to these files: a, b."


def test_files_that_were_kept_stay_through_a_further_undo(project, session):
    session.turn("touch first", prompt="one")
    session.turn("touch second", prompt="two")

    session.undo(files=False)
    assert session.prompts == ["one"] and "second" in session.thread.state.messages[-1].text
    session.undo()

    assert (session.prompts, set(project.files())) == ([], {"second"})


def test_redo_after_a_new_turn_brings_back_the_files_and_keeps_that_turn(project, worked):
    worked.undo(2)
    worked.turn("touch c", prompt="four")

    assert not worked.redo().conversation
    assert (worked.prompts, set(project.files())) == (["one", "four"], {"b", "c"})


def test_undo_refuses_a_wrong_point_and_a_running_turn(model, session):
    with pytest.raises(TreadleError, match="nothing to undo"):
        session.undo()
    with pytest.raises(ConfigError, match="no turn or step `7`"):
        session.undo(7)
    model.replies(threading.Event())
    session.thread.send("wait")
    with pytest.raises(ThreadBusy):
        session.undo()


def test_a_change_from_outside_a_turn_is_a_turn_of_its_own(project, worked):
    with worked.recording("Applied a worktree"):
        project.write("applied", "x")

    assert worked.undo().point.label == "Applied a worktree"
    assert (worked.prompts, set(project.files())) == (["one", "two", "three"], {"b"})


def test_a_sub_agents_work_is_undone_with_the_step_that_started_it(project, model, session):
    model.replies(call("agent", task="write"), call("write", path="by-child", content="x"), "written", "done")

    assert paths(session.thread.run("delegate").changes) == ["by-child"]
    session.undo("1.1")
    assert project.files() == {}


def test_an_ephemeral_thread_can_undo_and_leaves_nothing(project, tmp_path, monkeypatch):
    (scratch := tmp_path / "tmp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    project.write("a", "old")
    large = sparse(project, "large", 3_000_000)
    session = Session(project, ephemeral=True, checkpoint_file_mb=1)
    session.turn("rm a large")

    session.undo()
    session.close()

    assert (project.read("a"), large.stat().st_nlink, session.prompts) == ("old", 1, [])
    assert not (project.home / "checkpoints").exists() and not any(scratch.iterdir())


def test_a_diff_applies_with_git_and_has_none_of_the_users_edits(project, session):
    project.write("a", "1\n2\n3\n")
    project.write("gone", "no newline")
    commit(project)
    session.turn("sed -i s/2/two/ a; rm gone", "echo new > b; chmod +x b")
    project.write("mine", "mine")

    assert paths(session.diff("1.2")) == ["b"]
    project.write("../patch", "".join(diff.unified for diff in session.diff()))
    project.git("apply", "--reverse", "../patch")
    assert project.git("status", "--short") == "?? mine\n"


def test_a_diff_names_secret_and_binary_files_without_showing_them(session):
    session.turn("echo TOKEN=hunter2 > .env; printf 'hunter2\\0' > blob")

    diffs = session.diff(1)

    assert paths(diffs) == [".env", "blob"]
    assert not any("hunter2" in diff.unified for diff in diffs)


@pytest.mark.parametrize("files", [0, 520])
def test_the_files_that_a_thread_started_with_can_be_rebuilt(project, tmp_path, files):
    fill(project, files)
    project.write("d/a", "old").chmod(0o700)
    commit(project)
    project.write("untracked", "old")
    start = tree(project.root)
    session = Session(project)
    session.turn("rm -r d; touch new")
    project.write("untracked", "the user's, later")
    project.write("bulk/0/0.txt", "the user's, later")

    assert session.restore_start(tmp_path / "start") == []
    assert tree(tmp_path / "start") == start


def test_the_commands_need_no_model_and_no_terminal(project, worked):
    worked.close()

    assert "2.2  script echo 2 > b  (1 changed)" in project.treadle("undo", "--list").stdout
    assert "-1\n+2\n" in project.treadle("diff", "2.1").stdout
    assert project.treadle("undo", "--dry-run").stdout.startswith(
        "Would go back to before turn 3: three\n  restore   a\n"
    )
    undone = project.treadle("undo", "2", "--keep", "b", "--thread", worked.thread.id)
    assert undone.stdout.startswith("Went back to before turn 2: two\n  restore   a\n  keep      b\n")
    assert (undone.returncode, project.files()) == (0, {"a": "1\n", "b": "2\n"})
    assert project.treadle("redo").returncode == 0
    assert project.files() == {"b": "2\n"}
    assert (project.treadle("redo").returncode, project.treadle("undo", "9").returncode) == (1, 2)


def test_exec_sums_up_its_changes_and_undo_reverts_them(project, server):
    for name in ("a.py", "b.py", "c.py"):
        project.write(name, f"old {name}")
    commit(project)
    before = tree(project.root, git=True)
    server.replies(shell("sed -i s/old/new/ a.py; mv b.py d.py; rm c.py; cat > e.py <<END\nx\nEND"), "done")

    summary = project.treadle("exec", "tidy up").stderr

    assert "Changed 5 files" in summary and "deleted  c.py" in summary
    assert project.treadle("undo").returncode == 0
    assert tree(project.root, git=True) == before


def test_the_command_asks_about_uncertain_changes_where_it_can(project, session, monkeypatch):
    monkeypatch.setattr("treadle.checkpoints.blame._doubt", lambda *_, **__: "who knows")
    session.turn("touch a b c")
    session.close()

    unasked = project.treadle("undo")
    assert unasked.returncode == 1 and "treadle undo 1 --files --uncertain" in unasked.stdout
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"y\nn\n\n")
    project.start("undo", "--files", stdin=terminal).communicate()
    for end in (keyboard, terminal):
        os.close(end)
    assert set(project.files()) == {"b", "c"}
    assert project.treadle("undo", "1", "--files", "--uncertain").returncode == 0
    assert project.files() == {}


def test_keep_means_the_path_that_the_shell_would_find(project, session):
    project.git("init", "-q")
    session.turn("mkdir web; touch web/page page")
    session.close()

    assert project.treadle("undo", "--keep", "pgae").returncode == 2
    project.treadle("undo", "--thread", session.thread.id, "--keep", ".", cwd=project.root / "web")

    assert project.files() == {"web/page": ""}


def test_recall_says_what_was_undone(project, session):
    session.turn(prompt="paint it red")
    session.turn(prompt="paint it blue")
    session.undo()

    found = project.call(call("recall", query="paint"), thread=session.thread).output

    assert found.count("undone") == 1 and "undone by the user]\npaint it blue" in found


def test_an_undo_takes_the_plan_back_and_says_so(session):
    for step in ("first", "second"):
        session.turn(call("plan", steps=[{"step": step, "status": "pending"}]))
    events = []
    session.thread.listen(events.append)

    session.undo()
    session.close()

    assert [event.steps[0].step for event in events if event.type == "plan_updated"] == ["first"]


def test_diff_shows_a_thread_that_is_running_elsewhere(project, model, session):
    model.replies(call("script", text="echo one > a"), lambda _: project.treadle("diff").stdout or "nothing")
    assert "+one" in session.thread.run("go").text
