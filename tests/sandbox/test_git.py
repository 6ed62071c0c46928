import os
import shutil
import threading

import pytest

from treadle.base.access import Access
from treadle.runtime.sandbox import ThreadSandbox
from treadle.testing import shell

from support.project import sub_agent
from support.sandbox import PATIENCE, first_line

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


@pytest.mark.parametrize(
    ("file", "text"),
    [
        (".git/config", "[core]\n\thooksPath = tools/hooks\n"),
        (".git/config", "[core] hookspath = tools/hooks ; for the team\r\n"),
        ("included", '[core]\nhooksPath = "tools/hooks"\n'),
        ("~/.gitconfig", "[core]\nhooksPath = tools/hooks\n"),
    ],
)
def test_a_configured_hooks_folder_is_protected(box, repository, file, text):
    repository.write("tools/hooks/pre-commit", "mine")
    repository.git("config", "include.path", "../included")
    with open(repository.root / os.path.expanduser(file), "a") as config:
        config.write(text)

    box.run("echo x > tools/hooks/pre-commit")

    assert repository.read("tools/hooks/pre-commit") == "mine"


@pytest.mark.parametrize("access", [Access(), GIT], ids=["no grant", "git grant"])
def test_config_that_is_included_from_the_workspace_is_protected(box, repository, access):
    repository.write("team/first", "[include]\npath = second\n")
    repository.write("team/second", "")
    repository.git("config", "include.path", "../team/first")
    repository.git("config", "other.path", "../a.txt")

    box.out("echo b > a.txt", access=access)
    box.run("echo '[x]' >> team/first; echo '[x]' >> team/second", access=access)

    assert "[x]" not in repository.read("team/first") + repository.read("team/second")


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
    child = sub_agent(box.thread, cwd=repository.root.parent / "linked")
    sandbox = child.feature(ThreadSandbox).open()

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


def while_a_job_runs(box, line, meanwhile=lambda: None, **options):
    """`line` runs after `meanwhile`, in a job that started before it and is left running."""
    job = box.sandbox.spawn(f"read; {{ {line}; }} 2>/dev/null; echo done; read", stdin=True, background=True, **options)
    meanwhile()
    job.write(b"\n")
    assert first_line(job) == "done"
    return job


@pytest.mark.parametrize(
    "line",
    [
        "mkdir -p tools/hooks; echo x > tools/hooks/pre-commit",
        "mkdir -p new/hooks; echo x > new/hooks/pre-commit; mv new tools",
        "mkdir -p new/hooks; echo x > new/hooks/pre-commit; ln -s new tools",
    ],
)
def test_a_job_cannot_create_a_hook_even_for_a_moment(box, repository, line):
    repository.git("config", "core.hooksPath", "tools/hooks")

    with while_a_job_runs(box, f"{line}; echo x > ordinary"):
        assert not (repository.root / "tools/hooks/pre-commit").exists()
        assert repository.read("ordinary") == "x\n"


def test_a_job_cannot_make_project_settings_or_swap_a_repository(box, repository):
    repository.git("init", "-q", "vendor/lib")
    line = "echo {} > .mcp.json; echo {} > f; mv f .mcp.json; ln -s f .mcp.json; mkdir .treadle"
    line += "; mkdir -p new/lib/.git/planted; mv vendor old && mv new vendor"

    with while_a_job_runs(box, line):
        assert not {".mcp.json", ".treadle"} & {*os.listdir(repository.root)}
        assert not (repository.root / "vendor/lib/.git/planted").exists()


def test_a_job_cannot_write_config_that_the_user_has_replaced_meanwhile(box, repository):
    line = "echo '[x]' >> .git/config; echo . > .git/commondir"

    with while_a_job_runs(box, line, lambda: repository.git("config", "a.b", "c"), access=GIT):
        assert "[x]" not in repository.read(".git/config")
        assert not (repository.root / ".git/commondir").exists()


def test_a_job_that_may_write_the_home_folder_cannot_create_start_up_files_or_credentials(box, home):
    line = "cd; echo x > .zshrc; mkdir .ssh; echo x > notes"

    with while_a_job_runs(box, line, access=Access(write=frozenset({str(home)}))):
        assert {".zshrc", ".ssh", "notes"} & {*os.listdir(home)} == {"notes"}


def test_a_hooks_folder_is_not_uncovered_by_renaming_the_one_above_it(box, repository):
    repository.write(".husky/_/pre-commit", "mine")
    repository.git("config", "core.hooksPath", ".husky/_")

    box.shell("mv .husky old; mkdir -p .husky/_; echo x > .husky/_/pre-commit; true")

    assert repository.read(".husky/_/pre-commit") == "mine"


def test_hooks_and_settings_that_the_user_adds_beside_a_job_stay(box, repository):
    repository.git("config", "core.hooksPath", "hooks")
    box.shell("sleep 600", background=True)
    added = [repository.write("hooks/pre-commit", "mine"), repository.write(".mcp.json", "{}")]

    box.thread.close()

    assert [file.exists() for file in added] == [True, True]


def test_terminals_temporary_files_and_caches_work_under_the_git_grant(box, repository):
    line = 'echo a > /dev/null && echo b > /dev/tty && echo c > /dev/stderr && touch "$(mktemp)" '
    line += '"${XDG_CACHE_HOME:-$HOME/.cache}/file"'

    finished = box.sandbox.spawn(line, access=GIT, tty=True).finish(timeout=PATIENCE)

    assert (finished.code, finished.text.split()) == (0, ["b", "c"])


def test_a_cancelled_call_cannot_leave_a_hook_behind(box, repository):
    repository.git("config", "core.hooksPath", "hooks")
    os.mkfifo(done := repository.root / "done")
    thread = box.thread
    threading.Thread(target=lambda: (done.read_text(), thread.cancel()), daemon=True).start()
    repository.model.replies(shell("mkdir hooks; echo x > hooks/pre-commit; echo > done; sleep 600"))

    assert thread.run("go").stop == "cancelled"
    assert not (repository.root / "hooks").exists()


def test_a_refused_change_of_config_says_what_it_would_take(box, repository):
    assert "outside the sandbox can change it" in box.blocked("git config core.pager x", access=GIT).cause
