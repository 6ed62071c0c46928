"""What comes back from a copy: the agent's ignored files and commits, and not what the check made."""

import os
import shlex
import subprocess
import venv

import pytest

from treadle.testing import call, shell

from support.batch import CHECK, FIX, obey, outcomes, write_tasks

COMMITS = f"{FIX}; git commit -qam 'Fix it' -m 'It was wrong.'; echo more > more.txt"


@pytest.fixture(autouse=True)
def ignoring(repository, server):
    repository.write(".gitignore", "gen/\nnode_modules/\n*.local\n")
    repository.git("config", "user.name", "Local")
    repository.git("config", "user.email", "local@example.com")
    repository.git("add", "-A")
    repository.git("commit", "-qm", "Ignore")
    server.script = obey


def run(repository, way, prompt, check, *options):
    """Run the prompt in a copy and take its changes, as a user would. Returns the finished process."""
    if way == "batch":
        done = repository.treadle("batch", write_tasks(repository, {"prompt": prompt, "check": check}), *options)
        repository.git("apply", repository.root.parent / "tasks-results/t1/changes.patch")
        return done
    done = repository.treadle("exec", *way.split(), "--until", check, *options, prompt)
    if command := done.stderr.partition("To take these changes: ")[2]:
        subprocess.run(shlex.split(command.splitlines()[0]), check=True)
    return done


WAYS = ["--attempts 1", "--worktree", "batch"]


@pytest.mark.parametrize("way", WAYS)
def test_the_agents_ignored_files_come_back_and_the_checks_do_not(repository, way):
    for name in ("gen/stale", "gen/other", "edited.local", "gone.local", "coverage.local"):
        repository.write(name, "old\n")
    before = repository.files()
    work = "mkdir gen __pycache__; echo new | tee gen/out gen/stale edited.local made __pycache__/a.pyc; rm gone.local"
    check = "test -f gen/out && touch a.pyc gen/log && echo checked | tee -a made coverage.local"

    done = run(repository, way, work, check)

    assert done.returncode == 0 and "cannot be brought back" not in done.stderr, done.stderr
    del before["gone.local"]
    new = dict.fromkeys(("gen/out", "gen/stale", "edited.local"), "new\n") | {"made": "new\nchecked\n"}
    assert repository.files() == before | new


def test_a_check_imports_the_copy_though_the_project_is_installed_in_an_environment_outside(repository, monkeypatch):
    venv.create(outside := repository.root.parent / "environment", symlinks=True)
    packages = next(outside.glob("lib/python*/site-packages"))
    (packages / "one.pth").write_text(f"{repository.root}/src\n")
    (packages / "__editable___two_finder.py").write_text(f"MAPPING = {{'two': '{repository.root}/lib/two'}}\n")
    monkeypatch.setenv("PATH", f"{outside}/bin:{os.environ['PATH']}")
    for name in ("src/one.py", "lib/two.py"):
        repository.write(name, "fixed = False\n")
    check = "python -c 'import one, two; assert one.fixed and two.fixed'"

    done = run(repository, "--worktree", "echo fixed = True | tee src/one.py lib/two.py", check, "--until-rounds", "1")

    assert done.returncode == 0, done.stderr


def test_undo_takes_an_attempts_ignored_files_back(repository):
    repository.write("gen/out", "old")
    before = repository.files()
    run(repository, "--attempts 1", "mkdir gen; echo new | tee gen/out gen/more", "test -f gen/more")

    assert repository.treadle("undo").returncode == 0 and repository.files() == before


@pytest.mark.parametrize("way", WAYS)
def test_a_check_that_passes_only_in_the_copy_is_no_success(repository, way):
    repository.write("node_modules/old", "old")

    done = run(repository, way, f"{FIX}; touch node_modules/new", "test -f node_modules/new")

    assert done.returncode == 3
    assert "changes to node_modules cannot be brought back" in done.stderr
    assert repository.read("value.txt") == "right\n"


def test_what_stays_behind_is_named_and_is_no_failure_if_the_check_passes_without_it(repository):
    repository.write("node_modules/old", "old")
    work = f"{FIX}; rm node_modules/old; mkdir gen; pwd > gen/path"

    done = run(repository, "--attempts 1", work, CHECK)

    assert done.returncode == 0 and "changes to gen, node_modules cannot be brought back" in done.stderr
    assert repository.read("node_modules/old") == "old" and not (repository.root / "gen").exists()


def test_an_ignored_file_that_the_user_changed_meanwhile_is_not_overwritten(repository, server):
    repository.write("data.local", "old")
    server.script = lambda request: (
        (repository.write("data.local", "mine") and "done") if request.results else obey(request)
    )

    done = run(repository, "--attempts 1", f"{FIX}; echo new > data.local", CHECK)

    assert repository.read("data.local") == "mine" and "changes to data.local cannot" in done.stderr


@pytest.mark.parametrize("way", WAYS)
def test_commits_are_kept_with_their_messages(repository, way):
    head = repository.git("rev-parse", "HEAD")

    done = run(repository, way, COMMITS, CHECK, "--allow", "git commit")

    assert done.returncode == 0, done.stderr
    if way == "batch":
        assert outcomes(done)["t1"]["commits"] == ["Fix it\n\nIt was wrong."]
        repository.git("fetch", repository.root.parent / "tasks-results/t1/commits.bundle", "HEAD:treadle-t1")
    (branch,) = repository.git("branch", "--list", "treadle-*").split()
    assert way == "batch" or branch in done.stderr
    assert repository.git("log", "--format=%an: %B", f"HEAD..{branch}").strip() == "Local: Fix it\n\nIt was wrong."
    assert (repository.git("rev-parse", "HEAD"), repository.read("more.txt")) == (head, "more\n")


def test_a_sub_agents_commits_are_kept_on_every_branch(repository, model):
    work = f"git switch -c side; git commit --allow-empty -m Side; git switch -; {COMMITS}"
    model.replies(call("agent", task="fix", worktree=True), shell(work), "fixed", "done")

    repository.agent(on_approval=lambda _: True).thread().run("go")

    branches = repository.git("branch", "--list", "treadle-*", "--format=%(subject)").splitlines()
    assert branches == ["Fix it", "Side"] and "kept on the branch treadle-" in model.results[-1].output
