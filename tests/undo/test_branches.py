"""Undo after a switch, pull, merge, rebase, reset or stash, whether the agent or the user made it."""

import shutil
import subprocess
from pathlib import Path

import pytest

from treadle.errors import TreadleError
from treadle.testing import shell

from support.undo import Session, commit, commit_many, paths, tree

LINES = "".join(f"line {number}\n" for number in range(30))
FIX = "sed -i.old 's/^line 5$/fixed/' shared; rm shared.old"
THEIRS = LINES.replace("line 20\n", "theirs\n")
MINE = "line 0, mine\n" + LINES.removeprefix("line 0\n")


def sh(project, line):
    subprocess.run(["sh", "-ec", line], cwd=project.root, check=True, capture_output=True)


def state(project):
    return project.git("status", "--porcelain", "--branch"), project.git("rev-parse", "HEAD"), tree(project.root)


def go_back(project, result):
    sh(project, result.remains[-1].partition("To take that back too")[2].partition(": ")[2] or "false")


@pytest.fixture
def project(project):
    """On `main`. `other` is one commit ahead, which adds, changes and deletes files."""
    project.git("init", "-q", "--initial-branch=main")
    sh(project, "git config user.name A; git config user.email a@example.com")
    for name, text in (("shared", LINES), ("old/gone", "gone\n"), ("same", "same\n")):
        project.write(name, text)
    commit(project)
    project.write("shared", THEIRS)
    project.write("new/added", "added\n")
    sh(project, "git switch -c other; git rm -r old; git add -A; git commit -m other; git switch main")
    return project


MOVES = ["git switch other", "git checkout --detach other", "git pull . other", "git merge --no-ff -m m other"]
MOVES += ["git rebase other", "git reset --hard other", "git cherry-pick other"]
MOVES += ["git merge --no-ff --no-commit other|git commit -m m"]


@pytest.mark.parametrize("move", MOVES)
def test_what_the_agent_checked_out_stays_and_its_own_edits_go(project, move):
    before, session = state(project), Session(project)
    session.turn(*move.split("|"), "echo more | tee -a new/added shared same; touch extra")

    result = session.undo()

    assert result.complete and project.git("status", "--porcelain") == ""
    assert not (project.root / "old").exists()
    go_back(project, result)
    assert state(project) == before


@pytest.mark.parametrize("move", ["git reset --hard other", "git rebase --autostash other", "git switch -f other"])
def test_uncommitted_work_comes_back_on_top_of_what_was_checked_out(project, move):
    project.write("shared", MINE)
    session = Session(project)
    session.turn(f"{move}; echo more >> new/added")

    result = session.undo()

    assert result.complete and project.git("status", "--porcelain") == " M shared\n"
    assert project.read("shared") == MINE.replace("line 20\n", "theirs\n")
    go_back(project, result)
    assert project.read("shared") == MINE


@pytest.mark.parametrize("user_goes_back", [False, True])
def test_uncommitted_work_that_a_reset_overwrote_comes_back_whole(project, user_goes_back):
    project.write("shared", "all mine\n")
    session = Session(project)
    session.turn("git reset --hard other")
    if user_goes_back:
        project.git("reset", "--hard", "HEAD@{1}")

    assert session.undo().complete
    assert (project.git("status", "--porcelain"), project.read("shared")) == (" M shared\n", "all mine\n")


DROPS = ["reset --hard HEAD~2", "reset --hard HEAD~1", "switch -c new; git reset --hard other", "revert HEAD~1"]
DROPS += ["rebase --onto other HEAD~1", "rebase --onto other HEAD", "checkout -B main other"]


@pytest.mark.parametrize("drop", DROPS)
def test_uncommitted_work_that_the_agent_committed_and_then_dropped_comes_back(project, drop):
    project.write("shared", MINE)
    project.write("draft", "mine")
    session = Session(project)
    session.turn(f"{FIX}; git add -A; git commit -m wip", "echo more >> same; git commit -am more", f"git {drop}")

    assert session.undo().complete
    assert project.read("shared") == (MINE.replace("line 20\n", "theirs\n") if "other" in drop else MINE)
    assert (project.read("draft"), project.read("same")) == ("mine", "same\n")


@pytest.mark.parametrize("drop", ["reset --hard other", "rebase --onto other HEAD", "checkout -B main other"])
@pytest.mark.parametrize("name", ["shared", "old/gone"])
def test_uncommitted_work_in_a_dropped_commit_is_not_lost_where_it_no_longer_fits(project, name, drop):
    project.write(name, "all mine\n")
    session = Session(project)
    session.turn("git commit -am wip", f"git {drop}")

    assert paths(session.undo(preview=True).uncertain) == ([] if "reset" in drop else [name])
    assert session.undo(uncertain=True).complete and project.read(name) == "all mine\n"


def test_a_dropped_commit_of_the_agents_leaves_what_was_checked_out(project):
    session = Session(project)
    session.turn("sed -i.old 's/^line 20$/ours/' shared; rm shared.old; git commit -am ours", "git reset --hard other")

    assert session.undo().complete and project.git("status", "--porcelain") == ""


def test_no_way_back_is_offered_when_head_is_where_it_was(project):
    session = Session(project)
    session.turn("git rm -q same", "git commit -qm gone", "git reset --soft HEAD~1")

    assert not [text for text in session.undo().remains if text.startswith("HEAD")]


def test_a_soft_reset_checks_nothing_out(project):
    project.git("switch", "other")
    before, session = tree(project.root), Session(project)
    session.turn("git reset --soft main; echo more >> shared")

    assert session.undo().complete and tree(project.root) == before


@pytest.mark.parametrize("commands", ["", "git switch -c topic; "])
def test_the_agents_commit_stays_and_the_way_back_removes_it(project, commands):
    project.write("draft", "mine")
    before, session = state(project), Session(project)
    session.turn(f"{commands}{FIX}; git commit -am fix")

    result = session.undo()

    assert tree(project.root) == before[2]
    go_back(project, result)
    assert state(project) == before


SWEEPS = ["git switch -c topic; {}", "git switch --detach; {}", "{}; git switch -c topic", "{}; git rebase other"]
SWEEPS += ["{}; git merge -m m other", "git switch -m other; {}", "{}; git commit --allow-empty -m 2; git reset @~"]


@pytest.mark.parametrize("moves", SWEEPS)
@pytest.mark.parametrize(("name", "text"), [("draft", "mine"), ("shared", MINE)], ids=["untracked", "edited"])
def test_the_way_back_keeps_uncommitted_work_that_the_agent_committed(project, moves, name, text):
    project.write(name, text)
    start, session = project.git("rev-parse", "HEAD"), Session(project)
    session.turn(FIX, moves.format("git add -A; git commit -m wip"))
    result, files = session.undo(), tree(project.root)

    go_back(project, result)

    assert tree(project.root) == files and "mine" in project.read(name)
    assert project.git("rev-parse", "HEAD") + project.git("branch", "--show-current") == f"{start}main\n"


@pytest.mark.parametrize("command", ["git add -A", "git commit -am wip", "git stash; git stash pop"])
def test_what_was_only_staged_is_saved_whichever_command_replaces_it(project, command):
    sh(project, "echo staged > same; git add same; echo working > same")
    session = Session(project, on_approval=lambda _: True)
    session.turn(shell(command))

    saved = [text.partition("What was staged is in ")[2] for text in session.undo().remains]

    assert [Path(file).read_text() for file in saved if file] == ["staged\n"]


def test_an_edit_that_was_committed_before_a_pull_is_reverted_alone(project):
    before, session = state(project), Session(project)
    session.turn(FIX, "git commit -am fix; git pull --rebase . other")

    result = session.undo()

    assert result.complete
    assert (project.read("shared"), project.git("status", "--porcelain")) == (THEIRS, " M shared\n")
    go_back(project, result)
    assert state(project) == before


def test_the_way_back_keeps_a_later_edit_and_a_kept_file_that_the_agent_committed(project):
    session = Session(project)
    session.turn(f"{FIX}; echo kept > extra")
    project.write("shared", project.read("shared").replace("line 0\n", "mine\n"))
    session.turn("git add -A; git commit -m wip; git rebase other")

    go_back(project, session.undo(1, keep=["extra"]))

    assert (project.read("shared")[:5], project.read("extra")) == ("mine\n", "kept\n")


@pytest.mark.parametrize("work", ["git switch -c topic; git commit -am fix", "git switch -m other"])
def test_the_way_back_does_not_rewind_a_branch_that_the_user_has_moved(project, work):
    session = Session(project)
    session.turn(FIX, work)
    sh(project, "git worktree add ../main main; cd ../main; touch hot; git add hot; git commit -m hot")
    sh(project, "git worktree remove ../main")

    go_back(project, session.undo())

    assert (project.git("log", "-1", "--format=%s %D"), project.git("status", "-s")) == ("hot HEAD -> main\n", "")


@pytest.mark.parametrize("merge", ["--ff-only", "--no-ff -m m"])
def test_an_edit_that_the_agent_merged_back_from_its_own_branch_is_reverted(project, merge):
    before, session = state(project), Session(project)
    session.turn("git switch -c topic", FIX, "git commit -am fix", f"git switch main; git merge {merge} topic")

    result = session.undo()

    assert tree(project.root) == before[2]
    go_back(project, result)
    assert state(project) == before


def test_undone_work_that_stays_staged_is_named_with_the_command_that_unstages_it_alone(project):
    sh(project, "echo mine > same; git add same")
    before, session = state(project), Session(project)
    session.turn(f"{FIX}; echo more >> same; touch 'a b'; git add shared 'a b'; git rm -r old")

    line = session.undo().remains[-1]

    sh(project, line.partition("To unstage it: ")[2] or "false")
    assert state(project) == before


def test_a_stash_that_was_made_and_popped_is_not_named(project):
    project.write("shared", MINE)
    session = Session(project)
    session.turn("git stash", "git stash pop")

    assert not [line for line in session.undo().remains if "stash" in line]


@pytest.mark.parametrize("who", ["agent", "user"])
def test_another_branch_keeps_the_same_fix(project, who):
    sh(project, f"git switch other; {FIX}; git commit -am backport; git switch main")
    session, leave = Session(project), "git commit -am fix; git switch other"
    if who == "agent":
        session.turn(FIX, leave)
        assert session.undo().complete
    else:
        session.turn(FIX)
        sh(project, f"{leave}; git reflog delete 'HEAD@{{5}}'")
        with pytest.raises(TreadleError, match="shared was done on main, and other is checked out"):
            session.undo()
    assert project.git("status", "--porcelain") == ""

    if who == "user":
        project.git("switch", "main")
        assert session.undo().complete and project.read("shared") == LINES


@pytest.mark.parametrize(
    "afterwards",
    [
        "git switch other",
        "git switch -c topic; git commit -am kept",
        "git commit -am kept; git pull --rebase . other",
        "git stash; git merge other; git stash apply",
    ],
)
def test_work_that_the_user_took_along_is_undone_where_it_is(project, afterwards):
    session = Session(project)
    session.turn("echo more >> same")
    sh(project, afterwards)
    others = project.files() | {"same": "same\n"}

    result = session.undo()

    assert result.complete and project.files() == others
    assert result.remains[-1].endswith("which is not part of this")


@pytest.mark.parametrize("work", [FIX, "echo new > untracked"])
def test_stashed_work_does_not_use_the_turn_up(project, work):
    before, session = tree(project.root), Session(project)
    session.turn(work)
    project.git("stash", "--include-untracked")

    with pytest.raises(TreadleError, match=r"is stashed. Run `git stash pop stash@\{0\}`"):
        session.undo()
    project.git("stash", "pop")

    assert session.undo().complete and tree(project.root) == before


def test_a_stash_that_the_agent_popped_can_be_put_back(project):
    project.write("shared", MINE)
    project.git("stash")
    session = Session(project)
    session.turn("git stash pop")

    (command,) = (text.split("`")[1] for text in session.undo().remains if "stash" in text)

    assert project.read("shared") == LINES
    sh(project, f"{command}; git stash pop")
    assert project.read("shared") == MINE


@pytest.mark.parametrize("operation", ["merge", "rebase", "cherry-pick"])
def test_undo_waits_for_an_operation_that_the_agent_left_unfinished(project, operation):
    sh(project, "echo ours > shared; git commit -am ours")
    before, session = state(project), Session(project)
    session.turn("touch extra", f"! git {operation} other")
    conflicted = tree(project.root)
    session.turn("echo resolved > shared")

    assert session.undo().complete and tree(project.root) == conflicted
    with pytest.raises(TreadleError, match=f"git {operation} --abort"):
        session.undo()
    project.git(operation, "--abort")

    assert session.undo().complete and state(project) == before


CONVERSIONS = {
    "autocrlf": ("git config core.autocrlf true", ""),
    "ident": ("", "ident"),
    "encoding": ("", "working-tree-encoding=UTF-16"),
    "filter": ("for way in clean smudge; do git config filter.rot.$way 'tr a-zA-Z n-za-mN-ZA-M'; done", "filter=rot"),
    "lfs": ("git lfs install --local --skip-repo", "filter=lfs"),
}


@pytest.fixture(params=CONVERSIONS)
def converted(request, project):
    """The working file `doc.x` differs from its blob, on both branches."""
    if request.param == "lfs" and not shutil.which("git-lfs"):
        pytest.skip("needs git-lfs")
    setup, attribute = CONVERSIONS[request.param]
    sh(project, setup)
    project.write(".git/info/attributes", f"*.x {attribute}\n")
    for branch in ("other", "main"):
        project.git("switch", branch)
        project.write("doc.x", f"$Id$ on {branch}\n".encode("utf-16" if request.param == "encoding" else "utf-8"))
        commit(project)
    sh(project, "rm doc.x; git checkout doc.x")
    return request.param


@pytest.mark.parametrize("edit", ["true", "printf ab >> doc.x"])
def test_a_converted_file_is_never_replaced_by_its_blob(project, converted, edit):
    session = Session(project)
    session.turn(f"git switch other; cp doc.x ../expected; {edit}")
    edited = (project.root / "doc.x").read_bytes()

    result = session.undo()

    if converted == "filter" or (converted == "lfs" and edit != "true"):
        assert paths(result.uncertain) == ["doc.x"] and (project.root / "doc.x").read_bytes() == edited
    else:
        assert result.complete and (project.root / "doc.x").read_bytes() == (project.root / "../expected").read_bytes()


def test_a_converted_file_comes_back_after_its_attribute_has_gone(project, converted, monkeypatch):
    monkeypatch.setattr("treadle.checkpoints.git.FEW_FILES", 0)
    commit_many(project, count=1)
    project.write(".git/info/attributes", "")
    before, session = tree(project.root), Session(project)
    session.turn("rm doc.x")

    assert session.undo().complete and tree(project.root) == before


@pytest.mark.parametrize(
    ("command", "made"),
    [("git clone -q . lib/copy", "lib/copy/.git"), ("git init -q old", "old/.git"), ("git init -q", ".git")],
)
@pytest.mark.parametrize("way", [str, shell], ids=["unconfined", "in the sandbox"])
def test_a_repository_that_the_agent_made_is_named(project, command, made, way):
    if made == ".git":
        shutil.rmtree(project.root / ".git")
    session = Session(project, on_approval=lambda _: True)
    session.turn(way(command))

    assert f"the repository that the agent made: {made}" in session.undo().remains
    assert (project.root / made).is_dir()


@pytest.mark.parametrize("move", ["git switch other", "git pull . other", "git reset --hard other"])
def test_a_checkout_in_the_sandbox_stays(project, move):
    session = Session(project, on_approval=lambda _: True)
    session.turn(shell(f"{move} && echo more | tee -a new/added same"))

    assert session.undo().complete and project.git("status", "--porcelain") == ""


def test_a_checkout_in_a_nested_repository_stays_and_undo_says_how_to_go_back(project, monkeypatch):
    git = "git -C lib -c user.name=T -c user.email=t@example.com"
    project.write("lib/version", "1")
    with monkeypatch.context() as earlier:
        earlier.setenv("GIT_COMMITTER_DATE", "2020-01-01T00:00:00")
        setup = f"{git} init; {git} add .; {git} commit -m1; {git} tag one; printf 2 > lib/version; {git} commit -am2"
        subprocess.run(setup, shell=True, cwd=project.root, check=True, capture_output=True)
    session = Session(project)
    session.turn(f"{git} checkout -q one; echo new > lib/own")

    result = session.undo()

    assert (project.read("lib/version"), paths(result.changes)) == ("1", ["lib/own"])
    subprocess.run(result.uncertain[0].reason.partition(": ")[2], shell=True, cwd=project.root, check=True)
    assert project.read("lib/version") == "2"
