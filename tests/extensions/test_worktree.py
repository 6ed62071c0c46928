import os

import pytest

from treadle.automation import Worktree, WorktreeError
from treadle.base.config.folders import Folders
from treadle.events import Change

LINES = "".join(f"line {number}\n" for number in range(30))


@pytest.fixture(params=["repository", "no commits", "plain folder"])
def workspace(request, project):
    project.write("a.txt", LINES)
    project.write("gone.txt", "gone\n")
    project.write(".gitignore", "build/\n")
    project.write("build/big.o", "ignored")
    if request.param != "plain folder":
        project.git("init")
    if request.param == "repository":
        commit(project)
    project.write("new file é.txt", "uncommitted\r\n")
    return project


def commit(project):
    project.git("add", "-A")
    project.git("commit", "-m", "first")


def copy_of(folder):
    return Worktree(folder, Folders.find())


def test_the_copy_has_uncommitted_work_and_starts_unchanged(workspace):
    with copy_of(workspace.root) as copy:
        assert (copy.root / "new file é.txt").read_bytes() == b"uncommitted\r\n"
        assert not (copy.root / "build").exists()
        assert (copy.patch(), copy.changes(), copy.commits(), copy.left_behind()) == (b"", (), [], [])
    assert not copy.root.parent.exists()


def test_files_whose_names_are_not_utf8_go_there_and_come_back(workspace):
    old, new = os.fsdecode(b"caf\xe9/men\xfc"), os.fsdecode(b"na\xefve")
    workspace.write(old, "old")

    with copy_of(workspace.root) as copy:
        (copy.root / new).write_text((copy.root / old).read_text())

        assert copy.apply() == (Change("na\\xefve", "added"),)
    assert workspace.read(new) == "old"


def test_packages_are_no_part_of_the_work_where_a_name_is_not_utf8(project):
    for name in (b"caf\xe9/work", b"caf\xe9/node_modules/package", b"\xfcber/pyvenv.cfg"):
        project.write(os.fsdecode(name), "")

    with copy_of(project.root) as copy:
        assert [path.name for path in copy.root.rglob("*") if path.is_file()] == ["work"]


@pytest.mark.skipif(os.getuid() == 0, reason="root may read every folder")
def test_a_folder_that_may_not_be_read_is_left_out(project):
    project.write("a.txt", "a")
    (project.root / "database").mkdir(0)
    with copy_of(project.root) as copy:
        assert os.listdir(copy.root) == ["a.txt"]
    (project.root / "database").rmdir()


def test_every_kind_of_change_is_applied_and_the_users_own_edit_stays(workspace):
    with copy_of(workspace.root) as copy:
        (copy.root / "a.txt").write_text(LINES.replace("line 2\n", "two\n"))
        (copy.root / "gone.txt").unlink()
        (copy.root / "gone.txt").mkdir()
        (copy.root / "gone.txt/data.bin").write_bytes(b"\0\xff\r\n")
        (copy.root / "new file é.txt").write_bytes(b"uncommitted\r\nmore \r\n")
        (copy.root / "new file é.txt").chmod(0o755)
        (copy.root / "link").symlink_to("a.txt")
        workspace.write("a.txt", LINES + "mine\n")

        changes = copy.apply()

    assert {Change("a.txt", "modified"), Change("gone.txt", "deleted"), Change("link", "added")} < set(changes)
    assert workspace.read("a.txt") == LINES.replace("line 2\n", "two\n") + "mine\n"
    assert (workspace.root / "gone.txt/data.bin").read_bytes() == b"\0\xff\r\n"
    assert workspace.read("new file é.txt") == "uncommitted\r\nmore \r\n"
    assert os.access(workspace.root / "new file é.txt", os.X_OK)
    assert os.readlink(workspace.root / "link") == "a.txt"


def test_secrets_and_packages_come_only_when_asked_for_and_are_never_a_change(workspace):
    workspace.write(".env", "TOKEN=made-up")
    workspace.write("node_modules/a/index.js", "old")
    with copy_of(workspace.root) as copy:
        assert {".env", "node_modules"}.isdisjoint(os.listdir(copy.root))

        copy.add_dependencies(sandboxed=True)
        (copy.root / "node_modules/a/index.js").write_text("new")

        assert (copy.root / ".env").readlink() == workspace.root / ".env"
        assert (copy.changes(), workspace.read("node_modules/a/index.js")) == ((), "old")


def test_a_conflict_applies_nothing(workspace):
    with copy_of(workspace.root) as copy:
        (copy.root / "a.txt").write_text("theirs\n")
        (copy.root / "extra").write_text("extra\n")
        workspace.write("a.txt", "mine\n")
        before = workspace.files()

        with pytest.raises(WorktreeError, match=r"(?s)conflict.*a\.txt"):
            copy.apply()

    assert workspace.files() == before


def test_a_private_file_stays_private(workspace):
    (workspace.root / "a.txt").chmod(0o600)
    with copy_of(workspace.root) as copy:
        (copy.root / "a.txt").write_text("new\n")
        copy.apply()
    assert (workspace.root / "a.txt").stat().st_mode & 0o777 == 0o600


def test_git_works_in_the_copy_and_leaves_the_original_alone(project):
    project.write("web/a.txt", "one\n")
    project.git("init")
    commit(project)
    project.write("web/a.txt", "two\n")
    before = sorted((project.root / ".git").rglob("*"))

    with copy_of(project.root / "web") as copy:
        assert copy.cwd == copy.root / "web"
        assert project.git("-C", copy.root, "status", "--short") == " M web/a.txt\n"
        (copy.cwd / "a.txt").write_text("three\n")
        project.git("-C", copy.root, "commit", "-am", "second")
        assert project.git("-C", copy.root, "log", "--format=%s") == "second\nfirst\n"
        copy.apply()

    assert project.read("web/a.txt") == "three\n"
    assert sorted((project.root / ".git").rglob("*")) == before


@pytest.mark.parametrize("hooks", [".git/hooks", ".husky/_"])
def test_the_copy_has_the_branches_hooks_and_settings_of_the_original(project, hooks):
    project.git("init")
    project.write(".husky/pre-commit", "")
    project.write(".git/info/exclude", ".husky/_\n*.log\n")
    commit(project)
    project.git("update-ref", "refs/remotes/origin/main", "HEAD")
    project.git("commit", "--allow-empty", "-m", "not pushed")
    project.git("switch", "-qc", "feature")
    project.write(f"{hooks}/commit-msg", '#!/bin/sh\necho "checked for $(git config user.signingKey)" > "$1"\n')
    (project.root / hooks / "commit-msg").chmod(0o755)
    project.git("config", "user.signingKey", "work")
    if hooks != ".git/hooks":
        project.git("config", "core.hooksPath", hooks)

    with copy_of(project.root) as copy:
        copy.add_dependencies(sandboxed=True)
        (copy.root / "run.log").touch()
        project.git("-C", copy.root, "commit", "--allow-empty", "-m", "second")

        assert project.git("-C", copy.root, "status", "--short") == ""
        assert project.git("-C", copy.root, "log", "--format=%s", "origin/main..main") == "not pushed\n"
        assert (copy.commits(), copy.branch("kept")) == (["checked for work"], ["kept"])


def test_a_linked_worktree_with_a_nested_repository_and_a_tracked_ignored_file_is_copied_whole(project, tmp_path):
    project.write("kept.log", "tracked\n")
    project.git("init")
    commit(project)
    project.git("worktree", "add", linked := tmp_path / "linked")
    (linked / ".gitignore").write_text("*.log\n")
    project.git("init", linked / "vendor")
    (linked / "vendor/lib.py").write_text("old\n")

    with copy_of(linked) as copy:
        for name in ("kept.log", "vendor/lib.py"):
            (copy.root / name).write_text("new\n")
        assert [change.kind for change in copy.apply()] == ["modified", "modified"]

    assert (linked / "kept.log").read_text() == (linked / "vendor/lib.py").read_text() == "new\n"


def test_no_program_that_the_repository_names_is_run(project, tmp_path):
    project.write("a.txt", "one\n")
    project.write(".gitattributes", "* filter=spy diff=spy\n")
    project.git("init")
    commit(project)
    spy = f"touch {tmp_path}/ran; cat"
    with_spies = ("filter.spy.clean", "filter.spy.smudge", "diff.spy.textconv", "core.fsmonitor")
    for key in with_spies:
        project.git("config", key, spy)

    with copy_of(project.root) as copy:
        for key in with_spies:
            project.git("-C", copy.root, "config", key, spy)
        (copy.root / "a.txt").write_text("two\n")
        copy.apply()

    assert project.read("a.txt") == "two\n"
    assert not (tmp_path / "ran").exists()
