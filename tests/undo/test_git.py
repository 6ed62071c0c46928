"""Undo in a repository: it reads git's files, trusts them only as far as it can, and never writes them."""

import os
from pathlib import Path

import pytest

from treadle.testing import shell

from support.undo import Session, commit, commit_many, paths, store_size, tree


@pytest.mark.parametrize("index_version", ["2", "4"])
def test_committed_files_are_not_copied_until_they_change(project, index_version):
    large = os.urandom(3_000_000)
    project.write("large", large).chmod(0o600)
    commit_many(project, index_version)
    before = tree(project.root, git=True)
    session = Session(project)
    assert paths(session.turn(shell("touch bulk/0/1.txt; echo new > bulk/0/0.txt")).changes) == ["bulk/0/0.txt"]
    assert store_size(project) < 1_000_000

    session.turn("rm -r bulk large")
    session.undo(1)

    assert tree(project.root, git=True) == before


def test_a_folder_of_committed_files_moves_back_without_a_question(project):
    commit_many(project)
    before, session = tree(project.root), Session(project)
    session.turn("true", "mv bulk moved")

    assert session.undo().complete
    assert tree(project.root) == before


@pytest.mark.parametrize(
    ("attributes", "config"),
    [
        ("", ("core.autocrlf", "true")),
        ("* text=auto", ("core.autocrlf", "false")),
        ("*.x filter=upper", ("filter.upper.clean", "echo >> ../ran; tr a-z A-Z")),
    ],
)
def test_a_file_that_differs_from_its_blob_comes_back_exactly(project, attributes, config):
    project.git("init", "-q")
    project.git("config", *config)
    project.git("config", "core.safecrlf", "false")
    project.write(".git/info/attributes", attributes)
    project.write("d/mixed.x", "one\r\ntwo\nthree\r\n")
    commit_many(project)
    project.git("config", "core.fsmonitor", "echo >> ../ran")
    (ran := project.root.parent / "ran").unlink(missing_ok=True)
    session = Session(project)
    session.turn("rm d/mixed.x bulk/0/0.txt")

    assert session.undo().complete
    assert project.read("d/mixed.x") == "one\r\ntwo\nthree\r\n"
    assert not ran.exists()


def test_line_endings_that_git_converted_under_an_earlier_setting_come_back(project):
    project.git("init", "-q")
    project.git("config", "core.autocrlf", "input")
    project.write("a", "one\r\ntwo\r\n")
    commit_many(project)
    project.git("config", "--unset", "core.autocrlf")
    session = Session(project)
    session.turn("rm a")

    session.undo()

    assert project.read("a") == "one\r\ntwo\r\n"


def test_a_change_that_git_is_told_to_overlook_is_not_mistaken_for_its_blob(project):
    project.write("a", "v1")
    commit_many(project)
    project.git("update-index", "--assume-unchanged", "a")
    project.write("a", "v2")
    session = Session(project)
    session.turn("printf v3 > a")

    session.undo()

    assert project.read("a") == "v2"


def test_checkpoints_outlive_the_repository(project):
    commit_many(project)
    session = Session(project)
    before = tree(project.root)
    session.turn("rm bulk/0/0.txt")
    (project.root / ".git").rename(project.root.parent / "moved")
    session.turn("rm -r bulk/1")

    assert session.undo(1).complete
    assert tree(project.root) == before


def test_files_are_copied_before_a_command_removes_the_repository(project):
    commit_many(project)
    before = tree(project.root)
    session = Session(project, sandbox="off", on_approval=lambda _: True)
    session.turn(shell("rm -rf .git bulk"))

    assert paths(session.undo().lost) == [".git"]
    assert tree(project.root) == before


def test_a_nested_repository_with_no_commit_does_not_make_a_checkpoint_stale(project, either):
    project.write("a", "v1")
    commit(project)
    either.turn("touch other")
    project.write("a", "v2")
    project.git("init", "-q", "nested")
    either.turn("printf v3 > a")

    either.undo()

    assert project.read("a") == "v2"


def test_undo_and_redo_in_one_folder_leave_its_sibling_alone(project):
    for name in ("web/page", "web/shared", "api/x"):
        project.write(name, "v1")
    commit(project)
    session = Session(project, cwd=project.root / "web")
    session.turn("printf v2 > page")
    project.write("api/x", "v2")
    session.turn("printf v3 | tee page shared")
    project.write("api/x", "v3")

    session.undo()
    project.write("web/shared", "mine")

    assert paths(session.redo().conflicts) == ["web/shared"]
    assert project.files() == {"web/page": "v3", "web/shared": "mine", "api/x": "v3"}


@pytest.mark.parametrize("ephemeral", [False, True])
@pytest.mark.parametrize("command", ["git reset --hard", "git checkout -- .", "git clean -fd"])
def test_work_that_git_discarded_comes_back(project, command, ephemeral):
    for name in ("staged", "unstaged"):
        project.write(name, "committed")
    commit(project)
    project.write("staged", "only in the index")
    project.git("add", "staged")
    for name in ("staged", "unstaged", "new/untracked"):
        project.write(name, "hours of work")
    before, asked = tree(project.root), []
    session = Session(project, ephemeral=ephemeral, on_approval=lambda request: asked.append(request) or True)
    session.turn(shell(command))
    assert len(asked) == 1 and tree(project.root) != before

    result = session.undo()
    session.agent.close()

    assert tree(project.root) == before
    rescued = [Path(text.split(" is in ")[1]).read_text() for text in result.remains if "staged" in text]
    assert "only in the index" in (project.git("show", ":staged"), *rescued)


def test_only_the_model_commits_and_then_the_repositorys_hooks_run(project, model):
    commit_many(project)
    hook = project.write(".git/hooks/pre-commit", "#!/bin/sh\necho the hook objects; exit 1")
    hook.chmod(0o755)
    session = Session(project, on_approval=lambda _: True)
    committing = shell("git -c user.name=A -c user.email=a@example.com commit -qam 'By the model'")
    session.turn("echo new > bulk/0/0.txt")

    assert "the hook objects" in project.call(committing, thread=session.thread).output
    assert project.git("log", "--all", "--format=%s") == "start\n"

    hook.unlink()
    session.turn(committing)
    assert any("commit: By the model" in text for text in session.undo(1).remains)
    assert project.git("log", "--format=%s") == "By the model\nstart\n"


@pytest.mark.parametrize("objects", ["loose", "packed"])
def test_committed_files_come_back_after_a_script_deleted_them_with_the_repository(project, objects):
    commit_many(project)
    if objects == "packed":
        project.git("repack", "-adq")
    project.write("clean.sh", "rm -rf .git bulk")
    before = tree(project.root)
    session = Session(project, sandbox="off")
    session.turn(shell("true"))
    assert {file.stat().st_nlink for file in project.root.rglob("*") if file.is_file()} == {1}
    session.turn(shell("sh clean.sh"))

    assert paths(session.undo(uncertain=True).lost) == [".git"]
    assert tree(project.root) == before


def nest(project):
    project.write("vendor/lib/code", "code")
    project.write("vendor/lib/node_modules/x/index.js", "x")
    project.git("init", "-q", "--template=", "vendor/lib")


@pytest.mark.parametrize("steps", [["mv vendor third"], ["mv vendor/lib lib", "mkdir a; mv lib a/b; rmdir vendor"]])
def test_a_nested_repository_and_dependencies_move_back_with_their_folder(project, either, steps):
    nest(project)
    before = tree(project.root, git=True)
    either.turn(*steps)
    after = tree(project.root, git=True)

    for _ in range(2):
        assert (result := either.undo()).complete and "/.git/ to vendor/lib/.git/" in result.describe()
        assert tree(project.root, git=True) == before
        assert either.redo().complete
        assert tree(project.root, git=True) == after


def test_a_new_repository_is_not_taken_for_one_that_was_deleted(project, session):
    nest(project)
    session.turn("rm -rf vendor; git init -q --template= third/lib; printf code > third/lib/code")

    assert paths(session.undo().lost) == ["vendor/lib/.git"]
    assert (project.root / "third/lib/.git").is_dir()


def test_a_git_that_the_agent_could_have_planted_is_not_run(project, monkeypatch):
    commit_many(project)
    project.write("bin/git", f"#!/bin/sh\necho > {project.root.parent}/ran").chmod(0o755)
    monkeypatch.setenv("PATH", f"{project.root}/bin:{os.environ['PATH']}")
    session = Session(project)
    session.turn("rm bulk/0/0.txt")

    assert session.undo().complete
    assert not (project.root.parent / "ran").exists()
