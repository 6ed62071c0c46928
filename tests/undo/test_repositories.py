"""Undo in each of the forms that git can give a repository."""

import os
import shutil
import subprocess

import pytest

from treadle.base.git import run_git
from treadle.testing import shell

from support.project import Project
from support.undo import Session, commit, commit_many, paths, store_size, tree

FORMS = {
    "version 2": ["update-index --index-version 2"],
    "version 3": ["add --intent-to-add planned", "update-index --skip-worktree bulk/1/50.txt"],
    "version 4": ["add --intent-to-add planned", "update-index --index-version 4"],
    "sparse": ["sparse-checkout set --sparse-index bulk node_modules"],
    "split": ["update-index --split-index"],
}


@pytest.fixture(autouse=True)
def few_files_are_enough(monkeypatch):
    monkeypatch.setattr("treadle.checkpoints.git.FEW_FILES", 0)


def git_can(project, *words):
    if subprocess.run(["git", *words], cwd=project.root, capture_output=True, check=False).returncode:
        pytest.skip(f"this git is too old for `{' '.join(words)}`")


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_index_gives_back_the_exact_tree(project, form):
    project.write("away/file", "outside the sparse checkout")
    project.write("node_modules/vendored.js", "tracked")
    project.write("large", os.urandom(2_000_000))
    commit_many(project, count=60)
    project.write("planned", "not added yet")
    project.write("node_modules/vendored.js", "patched")
    for command in FORMS[form]:
        project.git(*command.split())
    project.write("bulk/1/50.txt", "file 05\n")
    before, session = tree(project.root), Session(project)
    session.turn(shell("touch new"))
    assert form == "split" or store_size(project) < 1_000_000

    session.turn("rm -r *")

    assert session.undo(1).complete
    assert tree(project.root) == before


@pytest.mark.parametrize("version", ["2", "4"])
def test_a_sha256_repository_is_copied_whole(project, version):
    git_can(project, "init", "--object-format=sha256")
    commit_many(project, version, count=60)
    before, session = tree(project.root), Session(project)
    session.turn("rm -r bulk")

    assert session.undo().complete
    assert tree(project.root) == before


def test_a_file_as_young_as_the_index_is_not_taken_on_trust(project):
    file = project.write("large", os.urandom(2_000_000))
    commit(project)
    os.utime(project.root / ".git/index", ns=(file.stat().st_ctime_ns,) * 2)

    Session(project).turn(shell("touch new"))

    assert store_size(project) > 2_000_000


def test_a_submodules_folder_is_not_taken_for_the_commit_that_the_index_names(project, model):
    inner = Project(project.root / "library", model)
    inner.write("code", "code")
    commit(inner)
    inner.git("init", "-q", f"--separate-git-dir={project.root.parent / 'kept'}")
    commit_many(project, count=1)
    before, session = tree(project.root, git=True), Session(project)
    session.turn("rm -r library")

    assert session.undo().complete
    assert tree(project.root, git=True) == before


@pytest.mark.parametrize("sharing", ["alternates", "relative alternates", "worktree"])
def test_files_come_back_from_borrowed_objects_after_a_script_deleted_the_repository(project, model, sharing):
    lender = Project(project.root.parent / "lender", model)
    commit_many(lender, count=3)
    lender.git(
        *(("worktree", "add", "-q") if sharing == "worktree" else ("clone", "-q", "--shared", ".")), project.root
    )
    if sharing == "relative alternates":
        project.write(".git/objects/info/alternates", "# borrowed\n../../../lender/.git/objects\n")
    os.utime(project.root / project.git("rev-parse", "--git-path", "index").strip(), (4e9, 4e9))
    project.write("clean.sh", "rm -rf .git bulk; git -C ../lender worktree prune")
    before, session = tree(project.root), Session(project, sandbox="off")
    session.turn(shell("sh clean.sh"))

    session.undo(uncertain=True)

    assert tree(project.root) == before


@pytest.mark.parametrize("references", ["files", "reftable"])
def test_undo_lists_the_commits_and_checkouts_of_the_steps_that_it_takes_back(project, references):
    git_can(project, "init", "--initial-branch=main", *(["--ref-format=reftable"] if references == "reftable" else []))
    commit_many(project, count=1)
    session, git = Session(project), "git -c user.name=A -c user.email=a@example.com"
    session.turn(f"{git} commit --allow-empty -m Earlier")
    session.turn(f"{git} commit --allow-empty -m Later; git pack-refs --all", "git checkout -b side")
    new, old = (commit[:7] for commit in project.git("rev-list", "-2", "HEAD").split())

    assert [effect for effect in session.undo().remains if effect.startswith("git")] == [
        f"git commit: Later ({old} to {new})",
        f"git checkout: moving from main to side ({new} to {new})",
    ]


def test_a_file_that_was_only_meant_to_be_added_is_not_said_to_have_been_staged(project):
    commit_many(project, count=1)
    project.write("planned", "mine")
    project.git("add", "--intent-to-add", "planned")
    session = Session(project, on_approval=lambda _: True)
    session.turn(shell("git reset --hard"))

    result = session.undo()

    assert project.read("planned") == "mine"
    assert not [effect for effect in result.remains if "staged" in effect]


def test_a_partial_clone_fetches_nothing_for_undo(project):
    commit_many(project, count=2)
    blob = project.git("rev-parse", ":bulk/0/1.txt").strip()
    project.git("remote", "add", "origin", str(project.root.parent / "origin"))
    project.git("config", "remote.origin.promisor", "true")
    project.git("config", "remote.origin.uploadpack", f"echo > {project.root.parent}/ran; false")
    (project.root / ".git/objects" / blob[:2] / blob[2:]).unlink()
    session = Session(project)
    session.turn(shell("true"))
    (project.root / "bulk/0/1.txt").unlink()

    assert paths(session.restore_start(project.root.parent / "start")) == ["bulk/0/1.txt"]
    assert not (project.root.parent / "ran").exists()


@pytest.mark.parametrize("event", ["post-index-change", "reference-transaction"])
def test_no_hook_runs_whether_it_is_a_file_or_is_named_in_the_config(project, event):
    commit_many(project, count=1)
    hook = project.write(f".git/hooks/{event}", f"#!/bin/sh\necho > {project.root.parent}/ran")
    hook.chmod(0o755)
    project.git("config", "hook.mine.command", shutil.copy(hook, project.root.parent))
    project.git("config", "hook.mine.event", event)

    run_git("reset", cwd=project.root, writable=[project.root]).check_returncode()

    assert not (project.root.parent / "ran").exists()
