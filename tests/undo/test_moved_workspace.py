"""A workspace that is renamed or moved keeps its threads and its undo. No other folder gets them."""

import shutil

import pytest

from treadle.context.memory import Memory
from treadle.errors import ThreadBusy

from support.project import Project
from support.undo import Session, commit


def worked_in(project, folder="", **options):
    project.write("web/page", "old")
    session = Session(project, cwd=project.root / folder, **options)
    session.turn(f"printf new > {project.root}/web/page")
    session.close()
    return session.thread.id


def across_disks(source, target):
    shutil.copytree(source, target)
    shutil.rmtree(source)


@pytest.mark.parametrize(
    ("move", "folder", "in_git"), [(shutil.move, "", False), (shutil.move, "web", True), (across_disks, "", True)]
)
def test_threads_and_undo_follow_the_workspace(project, model, tmp_path, move, folder, in_git):
    if in_git:
        project.write("README", "")
        commit(project)
    first = worked_in(project, folder)
    project.agent(cwd=project.root / folder).threads.rename(first, "First")
    second = worked_in(project, folder)
    move(project.root, tmp_path / "moved")
    project.write("web/page", "another project in the old place")
    moved = Project(tmp_path / "moved", model)

    session = Session(moved, resume=True, cwd=moved.root / folder)

    assert [(thread.id, thread.title) for thread in session.agent.threads.list()] == [(second, "go"), (first, "First")]
    assert session.thread.cwd == moved.root / folder
    assert session.undo().complete and moved.read("web/page") == "old"
    assert project.read("web/page") == "another project in the old place"
    assert not project.agent(cwd=project.root / folder).threads.list()
    moved.close()


@pytest.mark.parametrize("other", ["a backup", "a new folder after the old one is deleted"])
def test_another_folder_does_not_take_the_threads(project, tmp_path, other):
    project.write("README", "")
    commit(project)
    worked_in(project)
    if other == "a backup":
        shutil.copytree(project.root, tmp_path / "other")
    else:
        shutil.rmtree(project.root)
        (tmp_path / "other").mkdir()

    assert not project.agent(cwd=tmp_path / "other").threads.list()


def test_nothing_moves_or_starts_until_a_thread_that_is_still_open_has_closed(project, tmp_path):
    id = worked_in(project)
    still_open, elsewhere = project.agent().thread(), project.agent(cwd=tmp_path)
    project.root.rename(moved := tmp_path / "moved")
    for begin in (project.agent, elsewhere.thread):
        with pytest.raises(ThreadBusy, match=f"moved from {project.root}.*treadle stop {still_open.id}"):
            begin(cwd=moved)
    assert elsewhere.threads.get(id).cwd == str(project.root)
    still_open.close()

    thread = project.agent(cwd=moved).resume(id)

    assert thread.undo().complete and (moved / "web/page").read_text() == "old"


def test_notes_join_those_that_the_new_path_already_has(project, tmp_path):
    (moved := tmp_path / "moved").mkdir()
    worked_in(project)
    for folder in (project.root, moved):
        with project.agent(cwd=folder, personal=True).thread() as thread:
            thread.feature(Memory).add(f"Noted in {folder.name}.")
    project.root.rename(moved)

    notes = project.agent(cwd=moved, personal=True).thread().feature(Memory).text

    assert f"Noted in {project.root.name}." in notes and "Noted in moved." in notes
