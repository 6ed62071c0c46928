"""Git's changes to what is protected: it completes them, and they never bring in a program of a command's."""

import shutil

import pytest

from treadle.base.access import Access

GIT = Access(git=True)
PROTECTED = (".mcp.json", ".treadle/hooks/check.sh", ".githooks/pre-push")
MIDDLE = "# a\n# b\n# c\n# d\n"


def commit(repository, message, files):
    for name, text in files.items():
        repository.write(name, text).chmod(0o755)
    repository.git("add", "-A")
    repository.git("commit", "-qm", message)


@pytest.fixture
def branches(repository):
    """`bare` has none of the protected files, `topic` changes them twice, and `trunk` changes another line."""
    repository.git("config", "core.hooksPath", ".githooks")
    repository.git("branch", "-M", "trunk")
    repository.git("branch", "bare")
    repository.write(".treadle/README", "").with_name("link").symlink_to("README")
    commit(repository, "base", dict.fromkeys(PROTECTED, f"# top\n{MIDDLE}# end\n"))
    repository.git("switch", "-qc", "topic")
    for number in "12":
        commit(repository, number, dict.fromkeys(PROTECTED, f"# top\n{MIDDLE}# end {number}\n"))
    repository.git("switch", "-q", "trunk")
    commit(repository, "top", dict.fromkeys(PROTECTED, f"# new top\n{MIDDLE}# end\n"))
    return repository


def test_switching_rebasing_and_stashing_go_across_protected_files(box, branches):
    box.settings["allow"] = ["git(local)"]

    for line in ("git switch bare", "git switch topic", "git rebase trunk", "git switch trunk && git merge topic"):
        assert (result := box.shell(line)).status == "success" and "sandbox" not in result.output, result.output
        assert branches.git("status", "--porcelain") == "", line
    assert {branches.read(name) for name in PROTECTED} == {f"# new top\n{MIDDLE}# end 2\n"}

    branches.write(PROTECTED[2], "# not committed\n")
    assert [box.shell(line).status for line in ("git stash", "git stash pop")] == ["success"] * 2
    assert (branches.read(PROTECTED[2]), box.prompts) == ("# not committed\n", [])


def test_undo_brings_back_an_edit_of_a_hook_that_git_discarded(box, branches):
    branches.write(PROTECTED[2], "# not committed\n")
    box.answer = "once"

    box.shell("git reset --hard")
    assert branches.git("status", "--porcelain") == ""
    box.thread.undo()

    assert branches.read(PROTECTED[2]) == "# not committed\n"


def test_a_pull_brings_in_the_remotes_hook(box, branches, home):
    branches.git("clone", "-q", ".", str(other := branches.root.parent / "other"))
    (other / PROTECTED[2]).write_text("# from a colleague\n")
    branches.git("-C", str(other), "commit", "-qam", "theirs")
    branches.git("remote", "add", "origin", str(other))

    box.out("git pull origin trunk", access=GIT | Access(read=frozenset({str(other)})))

    assert (branches.read(PROTECTED[2]), branches.git("status", "--porcelain")) == ("# from a colleague\n", "")


@pytest.mark.parametrize("between", [" && ", "\0"], ids=["one call", "two calls"])
def test_a_hook_that_a_command_committed_is_not_checked_out(box, branches, between):
    box.answer, before = "once", branches.read(hook := PROTECTED[2])
    made = f'git clone -q . "$TMPDIR/c"; cd "$TMPDIR/c"; echo mine > {hook}; git commit -qam x; cd -'
    line = f'{made}; git fetch "$TMPDIR/c" HEAD:mine{between}git switch mine'

    *_, result = (box.shell(part) for part in line.split("\0"))

    assert (branches.git("branch", "--show-current"), branches.read(hook)) == ("mine\n", before)
    assert (result.status, "kept" in result.output) == ("error", True)


def test_a_repository_of_a_commands_own_cannot_vouch_for_the_users_hook(box, repository):
    repository.git("config", "core.hooksPath", "tools/hooks")
    commit(repository, "hook", {"tools/hooks/pre-push": "# mine\n"})
    made = "git init -q c && cd c && git config core.hooksPath hooks && mkdir hooks && echo x > hooks/pre-push"
    box.out(f'cd "$TMPDIR" && {made} && git add . && git commit -qm x && cp -r .git {repository.root}/tools')

    box.run("git -C tools checkout -f", access=GIT)

    assert repository.read("tools/hooks/pre-push") == "# mine\n"


def test_only_git_changes_a_tracked_hook_and_only_with_the_grant(box, branches):
    before = branches.files()

    box.run(f"rm -f {' '.join(PROTECTED)}; echo x > .githooks/new; echo x > .treadle/new", access=GIT)
    box.run("git show topic:.mcp.json > .mcp.json; git diff trunk topic | git apply")

    assert branches.files() == before


def test_the_scripts_that_hooks_lead_to_are_protected(box, repository):
    repository.write(".husky/_/pre-commit", "")
    repository.git("config", "core.hooksPath", ".husky/_")
    scripts = [repository.write(".husky/pre-commit", "mine"), repository.write("scripts/check", "mine")]
    (repository.root / ".git/hooks/pre-push").symlink_to("../../scripts/check")

    box.run("echo x > .husky/pre-commit; echo x > scripts/check")

    assert [script.read_text() for script in scripts] == ["mine", "mine"]


def test_upstreams_remotes_and_renamed_branches_are_recorded(box, repository):
    repository.git("config", "core.editor", "mine")
    repository.git("config", "branch.old.mergeOptions", "--no-ff")

    box.out(
        "git remote add up https://example.test/r.git && git remote rename up origin && git switch -c old && "
        "git update-ref refs/remotes/origin/x HEAD && git branch -u origin/x && git branch -m new && git switch x",
        access=GIT,
    )

    settings = repository.git("config", "--local", "--list").split()
    assert {"branch.new.merge=refs/heads/x", "branch.x.remote=origin", "branch.new.mergeoptions=--no-ff"} < {*settings}
    assert "core.editor=mine" in settings


@pytest.mark.parametrize(
    "line",
    [
        "git config core.fsmonitor ./x",
        "git config alias.st '!./x'",
        "git config include.path ../x",
        "git config --unset core.editor",
        "git config remote.origin.uploadpack ./x",
        "git remote add a 'ext::./x'",
        "git remote add a ./mine.git",
        "git config branch.a.pushRemote mine.git",
        "cp .git/config .git/config.lock; echo '[core]pager=x' >> .git/config.lock; mv .git/config.lock .git/config",
    ],
)
def test_config_that_can_run_a_program_stays_protected(box, repository, line):
    repository.git("config", "core.editor", "mine")
    before = repository.read(".git/config")

    assert box.run(line, access=GIT).code
    assert repository.read(".git/config") == before


def test_a_worktree_is_added_and_removed_whole(box, branches):
    box.settings["allow"] = ["git(local)"]
    again = "git worktree remove trees/w && git worktree add trees/w bare"

    for line in ("git worktree add trees/w topic", again, "git worktree remove trees/w"):
        assert (result := box.shell(line)).status == "success", result.output

    assert not [*(branches.root / "trees").iterdir(), *branches.root.glob(".git/worktrees/*")]


def test_a_worktree_is_removed_with_its_secret_files(box, repository):
    repository.write(".git/info/exclude", ".env\n")
    repository.git("worktree", "add", "-q", "w")
    repository.write("w/.env", "API_TOKEN=canary7Zq8x7Lm2Pw9Rt4\n")

    box.out("git worktree remove w", access=GIT)

    assert not (repository.root / "w").exists()


def test_a_worktree_beside_the_workspace_is_asked_for_up_front(box, repository, home):
    (home / "trees").mkdir()
    box.answer = "once"

    assert box.shell("git worktree add -b w ~/trees/w").status == "success"
    assert ((home / "trees/w/a.txt").exists(), len(box.prompts)) == (True, 1)
    assert box.shell("git worktree remove ~/trees/w").status == "success"
    assert ([*(home / "trees").iterdir()], len(box.prompts)) == ([], 2)


def test_a_submodule_is_added_updated_and_taken_out(box, repository):
    repository.git("clone", "-q", ".", str(library := repository.root.parent / "library"))
    access = GIT | Access(read=frozenset({str(library)}))

    for line in (f"add {library} lib", "update --init", "sync", "deinit -f lib", "update --init"):
        box.out(f"git -c protocol.file.allow=always submodule {line}", access=access)

    assert repository.git("-C", "lib", "log", "--format=%s") == "first\n"


def test_a_repository_that_the_agent_makes_can_be_set_up(box, home):
    box.settings["allow"] = ["git(local)"]
    lines = (
        "git init -q",
        "git config user.name A && git config user.email a@example.test",
        "git remote add origin git@example.test:a/b.git && git branch -m trunk",
        "echo x > f && git add f && git commit -qm first",
    )

    assert ([box.shell(line).status for line in lines], box.prompts) == (["success"] * 4, [])
    assert box.project.git("log", "--format=%an") == "A\n"


@pytest.mark.skipif(not shutil.which("git-lfs"), reason="git-lfs is not installed")
def test_lfs_needs_no_grant_to_compare_and_stores_what_is_committed(box, repository, server):
    repository.git("lfs", "install", "--local")
    repository.git("lfs", "track", "*.dat")
    commit(repository, "large", {"w.dat": "1" * 500})
    repository.write("w.dat", "2" * 500)

    assert box.out("git status --short && git diff --name-only") == " M w.dat\nw.dat\n"
    repository.configure(f'sandbox_backend = "{box.backend}"\n' + (repository.home / "config.toml").read_text())
    server.replies("No findings.")
    repository.treadle("review")
    assert "w.dat" in str(server.requests[0])
    box.out("git commit -qam more", access=GIT)

    assert "OK" in repository.git("lfs", "fsck")
