"""A copy for each thread: `start --worktree`, `land` and `discard`."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from treadle import ConfigError, TreadleError, discard, land, update_copy
from treadle.errors import LandConflict, ThreadBusy
from treadle.testing import shell

LINES = "".join(f"line {number}\n" for number in range(1, 6))


@pytest.fixture
def repository(project):
    project.write("a.txt", LINES)
    project.write(".gitignore", "*.log\n")
    project.git("init", "-q")
    project.git("config", "user.name", "Test")
    project.git("config", "user.email", "test@example.com")
    project.git("add", ".")
    project.git("commit", "-qm", "first")
    return project


def worked(project, command, **settings):
    """A closed thread that has run `command` in its copy."""
    with project.agent(**settings).thread(worktree=True) as thread:
        assert project.call(shell(command), thread=thread).status == "success"
    return thread


def test_a_copy_lasts_across_hosts_and_lands_beside_the_users_edit_as_one_undoable_change(repository, server, threads):
    project = repository
    server.replies(shell("sed -i s/'line 2'/two/ a.txt"), "One.", shell("cat a.txt > b.txt"), "Two.")
    id = json.loads(project.treadle("start", "--worktree", "--json", "edit").stdout)["id"]
    assert f"treadle land {id}" in project.treadle("wait", id).stderr
    threads.send(id, "more")
    status = threads.wait(id)
    project.write("a.txt", LINES.replace("line 4", "four"))
    before = project.files()

    assert (status.pid, status.changed, "b.txt" in before) == (None, 2, False)
    assert "2 files" in (listed := project.treadle("ps").stdout) and f"treadle land {id}" in listed
    assert "+two" in project.treadle("diff", "--thread", id).stdout
    assert project.treadle("threads", "delete", id).returncode == 2
    assert project.treadle("land", id).returncode == 0

    assert project.read("a.txt") == LINES.replace("line 4", "four").replace("line 2", "two")
    assert project.read("b.txt") == LINES.replace("line 2", "two")
    assert (threads.active(), Path(status.copy).exists()) == ([], False)
    assert project.treadle("undo").returncode == 0 and project.files() == before


def test_a_conflict_changes_nothing_until_the_thread_has_resolved_it(repository, server, threads):
    project = repository
    server.replies(shell("sed -i s/'line 2'/theirs/ a.txt; touch b.txt"), "Done.")
    threads.wait(id := threads.start("edit", worktree=True))
    project.write("a.txt", LINES.replace("line 2", "mine"))
    project.write("new.txt", "mine too")
    before = project.files()

    refused = project.treadle("land", id)
    assert (refused.returncode, project.files()) == (1, before) and "a.txt" in refused.stderr

    server.replies(shell("cat new.txt a.txt; sed -i '/^[<=>]/d' a.txt"), "Resolved.")
    assert project.treadle("land", id, "--resolve").returncode == 0
    assert threads.wait(id).text == "Resolved." and project.files() == before
    assert "mine too" in server.results[-1] and "theirs\n=======\nmine" in server.results[-1]

    assert {change.path for change in threads.land(id).changes} == {"a.txt", "b.txt"}
    assert project.files() == before | {"a.txt": LINES.replace("line 2", "theirs\nmine"), "b.txt": ""}


@pytest.mark.parametrize(
    ("command", "name", "content"),
    [
        ("rm a.txt", "a.txt", "edited"),
        ("echo theirs > new", "new", "mine\n"),
        ("echo file > new", "new/inner", "in a folder"),
        ("mkdir new; echo inner > new/inner", "new", "a file"),
        (r"printf '\0theirs' > a.txt", "a.txt", "\0mine"),
    ],
)
def test_each_kind_of_conflict_leaves_both_sides_whole(repository, command, name, content):
    thread = worked(repository, f"{command}; touch other")
    repository.write(name, content)
    before = repository.files()

    with pytest.raises(LandConflict) as conflict:
        land(repository.agent(), thread.id)

    assert (repository.files(), [*conflict.value.paths], (thread.cwd / "other").exists()) == (before, [name], True)


@pytest.mark.parametrize("branch", [False, True])
def test_markers_that_the_thread_left_are_not_landed(repository, branch):
    thread = worked(repository, "echo theirs > a.txt")
    repository.write("a.txt", "mine\n")

    assert "a.txt" in update_copy(repository.agent(), thread.id)

    with pytest.raises(LandConflict, match=r"markers are left in a\.txt"):
        land(repository.agent(), thread.id, branch=branch)


@pytest.mark.parametrize(("branch", "name"), [(True, "notes.log"), (False, "notes.log"), (False, "out.log/notes")])
def test_ignored_work_that_does_not_land_is_kept_unless_it_is_packages(repository, branch, name):
    thread = worked(repository, f"mkdir out.log node_modules; echo theirs | tee {name} node_modules/x b")
    repository.write(name, "mine\n")

    landing = land(repository.agent(), thread.id, branch=branch)

    kept = Path(landing.notices[-1].split()[-1])
    assert ((kept / name).read_text(), (kept / "node_modules").exists()) == ("theirs\n", False)
    assert ([change.path for change in landing.changes], repository.read(name)) == (["b"], "mine\n")


@pytest.mark.parametrize(("command", "mine"), [(r"printf '\0theirs' > a.txt", "\0mine"), ("mv a.txt b.txt", "mine")])
def test_a_conflict_without_markers_waits_for_a_finished_turn_and_is_then_named(repository, model, command, mine):
    thread = worked(repository, command)
    repository.write("a.txt", mine)
    update_copy(repository.agent(), thread.id)
    with pytest.raises(LandConflict, match="not finished"):
        land(repository.agent(), thread.id)

    model.replies(shell("true"))
    with repository.agent(max_steps=1).resume(thread.id) as resumed:
        assert resumed.run("resolve").stop == "limit"
    with pytest.raises(LandConflict, match="not finished"):
        land(repository.agent(), thread.id)
    assert "a.txt" in update_copy(repository.agent(), thread.id) and repository.read("a.txt") == mine

    model.replies("I keep mine.")
    with repository.agent(max_steps=9).resume(thread.id) as resumed:
        resumed.run("resolve")
    assert "replaces yours in a.txt" in land(repository.agent(), thread.id).notices[0]


def test_a_conflict_without_markers_can_be_resolved_by_hand(repository):
    thread = worked(repository, r"printf '\0theirs' > a.txt; touch b")
    repository.write("a.txt", "\0mine")
    update_copy(repository.agent(), thread.id)

    (thread.cwd / "a.txt").write_text("\0mine")

    assert land(repository.agent(), thread.id).notices == () and repository.read("a.txt") == "\0mine"


@pytest.mark.parametrize("then", ["true", "git commit -qam Theirs"])
def test_a_branch_after_a_resolution_holds_the_commit_that_was_merged_in(repository, then):
    thread = worked(repository, f"sed -i s/'line 1'/theirs/ a.txt; {then}", sandbox="off")
    repository.write("a.txt", committed := LINES.replace("line 1", "mine"))
    repository.write("new.txt", "mine")
    repository.git("add", ".")
    repository.git("commit", "-qm", "Mine")
    repository.write("a.txt", committed.replace("line 5", "five"))
    update_copy(repository.agent(), thread.id)
    (thread.cwd / "a.txt").write_text(resolved := LINES.replace("line 1", "both").replace("line 5", "five"))

    landing = land(repository.agent(), thread.id, branch=True)

    assert landing.notices == ("The branch also has your uncommitted work in a.txt.",)
    repository.git("stash", "-q")
    repository.git("merge", "--ff-only", landing.branch)
    assert (repository.read("a.txt"), repository.read("new.txt")) == (resolved, "mine")
    assert ("Theirs" in repository.git("log")) == ("Theirs" in then)


def test_a_base_commit_that_git_has_pruned_is_explained(repository):
    thread = worked(repository, "touch b")
    repository.write("a.txt", "amended")
    repository.git("commit", "-qam", "again", "--amend")
    repository.git("reflog", "expire", "--expire=now", "--all")
    repository.git("gc", "-q", "--prune=now")

    for way in (land, update_copy):
        with pytest.raises(TreadleError, match=f"pruned.*{thread.cwd}"):
            way(repository.agent(), thread.id)
    assert (thread.cwd / "b").exists()


@pytest.mark.parametrize("has_git", [True, False])
def test_a_conflict_suggests_a_branch_only_where_that_would_work(project, request, has_git):
    if has_git:
        request.getfixturevalue("repository")
    thread = worked(project, "echo theirs > a.txt")
    project.write("a.txt", "mine\n")

    assert ("--branch" in project.treadle("land", thread.id).stderr) == has_git

    update_copy(project.agent(), thread.id)
    assert "--resolve" in (said := project.treadle("land", thread.id).stderr) and "--branch" not in said


def test_a_branch_gets_the_commits_and_then_the_rest_and_the_workspace_nothing(repository):
    repository.write("mine.txt", "not committed")
    command = "touch b; git add b; git commit -qm Second; rm a.txt; echo c > c; echo log > run.log"
    thread, before = worked(repository, command, sandbox="off"), repository.files()
    with pytest.raises(ConfigError, match="already a branch"):
        land(repository.agent(), thread.id, branch="main")

    landing = land(repository.agent(), thread.id, branch=True)

    assert repository.git("log", "--format=%s", landing.branch).split() == ["go", "Second", "first"]
    assert repository.git("ls-tree", "--name-only", landing.branch).split() == [".gitignore", "b", "c"]
    assert (repository.files(), repository.git("fsck", "--no-dangling")) == (before, "")
    assert "run.log" in landing.notices[0]


@pytest.mark.skipif(not shutil.which("ssh-keygen"), reason="needs ssh-keygen")
def test_a_branch_is_signed_by_the_users_own_program_or_not_made(repository, home):
    thread, key = worked(repository, "touch b"), home / "key"
    for name, value in {"commit.gpgSign": "yes", "gpg.format": "ssh", "user.signingKey": key}.items():
        repository.git("config", "--global", name, value)
    repository.git("config", "gpg.ssh.program", "false")  # a command may have written the repository's config
    with pytest.raises(TreadleError, match=str(key)):
        land(repository.agent(), thread.id, branch="signed")
    subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", key], check=True)

    land(repository.agent(), thread.id, branch="signed")

    assert "BEGIN SSH SIGNATURE" in repository.git("cat-file", "commit", "signed")


def test_uncommitted_work_outlasts_a_commit_that_took_it_along_and_was_dropped(repository):
    repository.write("a.txt", mine := LINES.replace("line 1", "mine"))
    repository.write("notes.txt", "mine")
    repository.write("unwanted.txt", "mine")
    (repository.root / ".gitignore").unlink()
    sweep, edit = "rm unwanted.txt; touch b; git add -A; git commit -m All", "echo more >> a.txt; git commit -am More"
    thread = worked(repository, f"set -e; {sweep}; {edit}; git rebase --onto @~2 @~", sandbox="off")

    land(repository.agent(), thread.id)

    assert repository.files() == {"a.txt": f"{mine}more\n", "notes.txt": "mine"}


def test_uncommitted_work_outlasts_a_stash_that_stays_in_the_copy(repository):
    repository.write("a.txt", "mine\n")

    landing = land(repository.agent(), worked(repository, "git stash && touch b", sandbox="off").id)

    assert (repository.read("a.txt"), repository.read("b")) == ("mine\n", "")
    assert [notice for notice in landing.notices if "uncommitted work in a.txt" in notice]


@pytest.mark.parametrize("drop", ["git stash", "git commit -am Mine && git rebase --onto @~ @"])
def test_an_edit_that_clashes_with_dropped_uncommitted_work_is_a_conflict(repository, drop):
    repository.write("a.txt", mine := LINES.replace("line 1", "mine"))
    thread = worked(repository, f"{drop} && sed -i s/'line 2'/two/ a.txt", sandbox="off")

    with pytest.raises(LandConflict):
        land(repository.agent(), thread.id)
    assert repository.read("a.txt") == mine

    assert "a.txt" in update_copy(repository.agent(), thread.id)
    assert "mine" in (thread.cwd / "a.txt").read_text()
    (thread.cwd / "a.txt").write_text(resolved := LINES.replace("line 2", "two"))
    land(repository.agent(), thread.id)
    assert repository.read("a.txt") == resolved


def test_an_edit_beside_uncommitted_work_lands_from_a_commit_that_was_made_again(repository):
    repository.write("a.txt", mine := LINES.replace("line 1", "mine"))
    command = "git commit -am Mine && git reset --soft @~ && sed -i s/'line 2'/two/ a.txt && git commit -am Both"

    land(repository.agent(), worked(repository, command, sandbox="off").id)

    assert repository.read("a.txt") == mine.replace("line 2", "two")


def test_a_file_that_an_amended_commit_removes_is_removed(repository):
    repository.write("unwanted.txt", "mine")
    command = "touch b && git add -A && git commit -m All && git rm unwanted.txt && git commit --amend -m All"

    land(repository.agent(), worked(repository, command, sandbox="off").id)

    assert repository.files().keys() == {".gitignore", "a.txt", "b"}


def test_a_change_to_uncommitted_work_lands_from_an_amended_commit(repository):
    repository.write("a.txt", "mine\n")
    command = "git commit -am Mine && echo more >> a.txt && git commit -a --amend -m More"

    land(repository.agent(), worked(repository, command, sandbox="off").id)

    assert repository.read("a.txt") == "mine\nmore\n"


def test_a_copy_follows_a_project_that_moves_and_can_be_discarded_once_that_is_gone(repository, tmp_path):
    first, second = (worked(repository, f"touch {name}") for name in "bc")
    moved = repository.root.rename(tmp_path / "moved")

    land(repository.agent(cwd=moved), first.id)
    assert (moved / "b").exists()

    shutil.rmtree(moved)
    with pytest.raises(ConfigError, match=str(second.cwd)):
        repository.agent(cwd=tmp_path).resume(second.id)
    discard(repository.agent(cwd=tmp_path), second.id)
    assert not second.cwd.exists()


def test_a_discarded_copy_leaves_nothing_and_the_model_is_told(project, model):
    thread = worked(project, "touch made")

    discard(project.agent(), thread.id)

    assert (project.files(), [*(project.home / "copies").iterdir()]) == ({}, [])
    resumed = project.agent().resume(thread.id)
    assert resumed.cwd == project.root and "discarded" in resumed.state.messages[-1].text


def test_a_thread_that_waits_is_not_landed_and_an_unused_copy_is_not_kept(project, server, threads):
    server.replies(shell("touch made"), shell("echo asked"))
    id = threads.start("go", worktree=True, ask=["echo asked"])
    assert threads.wait(id).changed == 1
    with pytest.raises(ThreadBusy, match="waiting"):
        threads.land(id)
    assert "once you have answered" in project.treadle("send", id, "hurry").stderr
    threads.discard(id)

    assert project.treadle("start", "--worktree", "--model", "no/such", "go").returncode == 2
    with threads.open(worktree=True) as client:
        client.stop()
    assert threads.active() == []


def test_a_copy_is_confined_as_its_project_is(repository, backend):
    repository.write(".env", "API_KEY=sk-made-up-0123456789abcdef\n")
    with repository.agent(sandbox_backend=backend).thread(worktree=True) as thread:
        command = f"cat .env | rev; git log --oneline; touch own {repository.root}/theirs; ls {repository.home}/threads"
        output = repository.call(shell(command), thread=thread).output

    assert "fedcba9876543210" not in output and "first" in output and "project" not in output.splitlines()
    assert (thread.cwd / "own").exists() and "theirs" not in repository.files()
