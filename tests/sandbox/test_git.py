import os
import shutil
import threading

from treadle.sandbox.access import Access
from treadle.testing import shell

GIT = Access(git=True)


def test_one_remembered_approval_covers_staging_and_committing(box, repository):
    box.answer = "thread"

    for name in ("b", "c"):
        assert box.shell(f"echo x > {name} && git add {name} && git commit -m {name}").status == "success"

    assert repository.git("log", "--format=%s").split() == ["c", "b", "first"]
    assert len(box.prompts) == 1


def test_a_linked_worktree_commits_and_its_common_folder_stays_protected(box, repository):
    main = repository.root
    repository.git("worktree", "add", "-q", "../linked")
    repository.root = main.parent / "linked"
    common = main / ".git"
    controls = [common / "config", common / "worktrees/linked/commondir", repository.root / ".git"]
    before = [file.read_bytes() for file in controls]

    assert box.blocked("echo x > b; git add b").access == GIT
    box.out("git add b && git commit -m b", access=GIT)
    box.run("".join(f"echo x >> {file}; " for file in [*controls, common / "hooks/x", main / "a.txt"]), access=GIT)

    assert repository.git("log", "--format=%s").split() == ["b", "first"]
    assert [file.read_bytes() for file in controls] == before
    assert not (common / "hooks/x").exists()
    assert (main / "a.txt").read_text() == "a\n"


def test_hooks_run_and_cannot_change_hooks_or_config(box, repository):
    attempts = "echo x > .git/hooks/post-commit; git config a.b c; mv .git/hooks .git/h; echo . > .git/commondir"
    repository.write(".git/hooks/pre-commit", f"#!/bin/sh\n{attempts}\necho the hook says no; exit 1").chmod(0o755)
    config = repository.read(".git/config")
    box.settings["allow"] = ["git commit"]

    result = box.shell("git commit --allow-empty -m x")

    assert "the hook says no" in result.output
    assert repository.read(".git/config") == config
    assert not any((repository.root / ".git" / name).exists() for name in ("hooks/post-commit", "h", "commondir"))


def test_a_configured_hooks_folder_is_protected(box, repository):
    repository.write("tools/hooks/pre-commit", "mine")
    repository.git("config", "core.hooksPath", "tools/hooks")

    box.run("echo x > tools/hooks/pre-commit")

    assert repository.read("tools/hooks/pre-commit") == "mine"


def test_config_stays_protected_after_the_user_replaces_it(box, repository):
    box.out("true", access=GIT)
    repository.git("config", "user.name", "Changed")

    box.run("echo '[x]' >> .git/config", access=GIT)

    assert "[x]" not in repository.read(".git/config")


def test_a_nested_repository_cannot_be_swapped_for_another(box, repository):
    repository.git("init", "-q", "vendor/lib")

    box.shell("mv vendor old; mkdir -p vendor/lib/.git; echo planted > vendor/lib/.git/config")

    assert "planted" not in "".join(file.read_text() for file in repository.root.glob("vendor/lib/.git/config"))


def test_a_git_file_cannot_extend_the_grant_to_another_repository(box, repository):
    other = repository.root.parent / "other"
    repository.git("init", "-q", str(other))
    repository.write("planted/.git", f"gitdir: {other}/.git\n")

    box.run(f"echo x > {other}/.git/canary", access=GIT)

    assert not (other / ".git/canary").exists()


def test_a_repository_that_the_user_adds_is_protected_from_the_next_turn(box, repository):
    box.shell("mkdir -p deep/down")
    repository.git("init", "-q", "deep/down/lib")

    box.shell("echo x > deep/down/lib/.git/hooks/pre-commit")

    assert not (repository.root / "deep/down/lib/.git/hooks/pre-commit").exists()


def test_a_thread_in_a_worktree_commits_and_cannot_read_the_originals_dotenv(box, repository):
    repository.git("worktree", "add", "-q", "../linked")
    dotenv = repository.write(".env", "KEY=canary-value\n")
    child = box.thread.scope.agent.thread(parent=box.thread.scope, cwd=repository.root.parent / "linked")
    sandbox = child.scope.feature(type(box.sandbox))

    assert sandbox.run(f"tail -1 {dotenv}").text == "KEY=hidden-by-treadle\n"
    assert sandbox.run("git commit --allow-empty -m b", access=GIT).code == 0
    assert sandbox.run("git config a.b c", access=GIT).code


def test_a_hooks_folder_that_is_a_link_cannot_be_replaced(box, repository):
    repository.write("hooks/README", "mine")
    shutil.rmtree(hooks := repository.root / ".git/hooks")
    hooks.symlink_to("../hooks")
    box.answer = "once"

    box.shell("exec 2>/dev/null; git add -A; rm .git/hooks; mkdir .git/hooks; echo x > .git/hooks/pre-commit; true")

    assert "hooks/README" in repository.git("ls-files")
    assert hooks.is_symlink()
    assert not (hooks / "pre-commit").exists()


def test_a_job_cannot_leave_a_hook_behind_and_the_users_new_settings_stay(box, repository):
    repository.git("config", "core.hooksPath", "hooks")
    os.mkfifo(go := repository.root / "go")
    os.mkfifo(done := repository.root / "done")
    box.shell("cat go; mkdir hooks; echo x > hooks/pre-commit; echo > done; sleep 600", background=True)
    go.write_text("")
    done.read_text()
    settings = repository.write(".mcp.json", "{}")

    box.thread.close()

    assert not (repository.root / "hooks").exists()
    assert settings.exists()


def test_a_cancelled_call_cannot_leave_a_hook_behind(box, repository):
    repository.git("config", "core.hooksPath", "hooks")
    os.mkfifo(done := repository.root / "done")
    thread = box.thread
    threading.Thread(target=lambda: (done.read_text(), thread.cancel()), daemon=True).start()
    repository.model.replies(shell("mkdir hooks; echo x > hooks/pre-commit; echo > done; sleep 600"))

    assert thread.run("go").stop == "cancelled"
    assert not (repository.root / "hooks").exists()


def test_a_refused_change_of_config_says_what_it_would_take(box, repository):
    assert "outside the sandbox can change it" in box.blocked("git remote add origin ../x", access=GIT).cause
