"""Threads in the background, when their folder is renamed and another may take its name."""

import threading

import pytest

from treadle import ConfigError
from treadle.testing import call, shell

from support.project import Project
from support.undo import commit


def waiting(project, server, threads):
    """A thread whose host has left it at a question. Once answered, it makes a file."""
    server.replies(call("ask_user", question="Which?"), shell("touch answered"), "Done.")
    return threads.wait(threads.start("go")).id


def replaced(project, place):
    """Move the project to `place`, and put a clone of it where it was."""
    place.parent.mkdir(exist_ok=True)
    moved = Project(project.root.rename(place), project.model)
    moved.git("clone", "-q", ".", project.root)
    return moved


@pytest.fixture(autouse=True)
def in_git(project):
    project.write("README", "")
    commit(project)


@pytest.mark.parametrize("clone_is_used_first", [False, True])
def test_work_goes_to_the_renamed_folder_and_not_to_a_new_one_of_its_name(
    project, server, threads, clone_is_used_first
):
    server.replies(shell("touch landed"), "Done.")
    with_copy = threads.wait(threads.start("go", worktree=True)).id
    asking = waiting(project, server, threads)
    moved = replaced(project, project.root.with_name("renamed"))
    if clone_is_used_first:
        project.call(shell("true"))

    assert moved.treadle("land", with_copy).returncode == 0
    assert moved.treadle("answer", asking, "this").returncode == 0

    assert threads.wait(asking).state == "done"
    assert (moved.files().keys(), project.files().keys()) == ({"README", "landed", "answered"}, {"README"})


def test_a_thread_goes_on_in_another_folder_of_the_same_name_only_if_asked_there(project, server, threads, tmp_path):
    server.replies(shell("touch landed"), "Done.", "Again.")
    thread = threads.wait(threads.start("go", worktree=True)).id
    replaced(project, tmp_path / "far" / "away")

    for words in (("land", thread), ("send", thread, "more"), ("exec", "--resume", thread, "more")):
        refused = project.treadle(*words, cwd=tmp_path)
        assert refused.returncode == 2 and f"{project.root} is no longer the folder" in refused.stderr

    assert project.treadle("land", thread).returncode == 0 and "landed" in project.files()


def test_ps_lists_the_threads_of_a_renamed_folder(project, server, threads):
    thread = waiting(project, server, threads)

    assert thread in project.treadle("ps", cwd=project.root.rename(project.root.with_name("renamed"))).stdout


@pytest.mark.parametrize("name_is_taken", [False, True])
def test_a_turn_stops_when_its_folder_is_moved_and_goes_on_in_the_new_place(project, server, threads, name_is_taken):
    server.replies(
        shell("touch before"), [moving := threading.Event(), shell("touch during")], shell("touch after"), "Ok."
    )
    thread = threads.start("go")
    server.wait_for(2)
    place = project.root.with_name("renamed")
    moved = replaced(project, place) if name_is_taken else Project(project.root.rename(place), project.model)
    moving.set()

    stopped = threads.wait(thread)
    assert stopped.state == "failed" and f"{project.root} was moved" in stopped.doing
    assert not (project.root / "during").exists()

    assert moved.treadle("send", thread, "go on").returncode == 0
    assert threads.wait(thread).text == "Ok." and moved.files().keys() == {"README", "before", "after"}
    assert [moved.treadle("undo").returncode for _ in range(2)] == [0, 0] and moved.files().keys() == {"README"}


def test_an_open_thread_takes_no_approval_once_its_folder_has_moved(project, server, threads):
    server.replies(shell("touch approved"))
    with threads.open(approval="always") as client:
        client.send("go")
        threads.wait(client.id)
        replaced(project, project.root.with_name("renamed"))

        with pytest.raises(ConfigError, match="was moved"):
            threads.answer(client.id, "once")
