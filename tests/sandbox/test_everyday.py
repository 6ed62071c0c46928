"""What builds and scripts take for granted works under the defaults, with no prompt."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from treadle.base.access import Access

from support.sandbox import python

GIT = Access(git=True)
POOL = "from multiprocessing import *; set_start_method('fork'); Pool(1).map(abs, [1]); Manager().dict(); print('ok')"
SQLITE = "import sqlite3; sqlite3.connect('d').executescript('pragma journal_mode=wal; create table t(a)'); print('ok')"
TERMINAL = """import os
pid, fd = os.forkpty()
if not pid:
    open(os.ttyname(0), 'w').write('o'); open('/dev/tty', 'w').write('k'); os._exit(0)
os.waitpid(pid, 0); print((os.read(fd, 1) + os.read(fd, 1)).decode())"""
PROJECT = """printf '[project]\\nname="p"\\nversion="1"\\n' > pyproject.toml"""
WORK = {
    "multiprocessing": ("sh", python(POOL)),
    "sqlite": ("sh", python(SQLITE)),
    "terminals": ("sh", python(TERMINAL)),
    "own streams": ("bash", "ln -s /dev/stdout log; (cat <(echo ok); wait) | cat /dev/stdin | tee /dev/null >log"),
    "named pipes": ("mkfifo", "mkfifo f; echo ok >f & cat f; wait"),
    "proc": ("ps", "cat /proc/mounts /proc/net/tcp /proc/self/environ >/dev/null && ps ax >/dev/null && echo ok"),
    "dangling link": ("ln", "mkdir d; ln -s made d/link; echo ok >d/link; cat d/made"),
    "archives": (
        "tar",
        "mkdir a; echo ok >a/f; cp -a a b && tar cf t b && rm -r b && tar xf t && sed -i p b/f && uniq b/f",
    ),
    "temporary files": ("mktemp", "d=$(mktemp -d /tmp/x.XXXXXX) && echo ok >$d/f && mv $d here && cat here/f"),
    "uv": ("uv", f"{PROJECT}; uv run -q --offline -p {sys.executable} python -c 'print(\"ok\")'"),
    "node": ("node", """node -e 'process.stdout.write(require("child_process").execSync("echo ok"))'"""),
    "cargo": ("cargo", "cargo new -q p && cd p && cargo run -q --offline | sed s/H.*/ok/"),
    "git init": (
        "git",
        "git init -q new && cd new && git -c user.name=a -c user.email=a@b "
        "commit -qm ok --allow-empty && git log --format=%s",
    ),
}
RUSTUP_HOME = os.environ.get("RUSTUP_HOME") or os.path.expanduser("~/.rustup")


@pytest.mark.parametrize("name", WORK)
def test_it_works_beside_a_dotenv(box, name, monkeypatch):
    program, command = WORK[name]
    if not shutil.which(program) or (name == "proc" and sys.platform != "linux"):
        pytest.skip(f"needs {program}")
    monkeypatch.setenv("RUSTUP_HOME", RUSTUP_HOME)
    box.project.write(".env", "KEY=canary-value\n")

    assert box.shell(command).output.strip() == "ok"
    assert not box.prompts


def test_a_backup_or_a_worktree_in_tmp_needs_no_leave(box, repository):
    repository.write(name := f"backup-{os.urandom(8).hex()}", "kept\n")
    box.settings["allow"] = ["git(local)"]

    assert box.shell(f"cp {name} /tmp/ && cat /tmp/{name} && rm /tmp/{name}").output == "kept\n"
    assert box.shell(f"git worktree add -q /tmp/{name}.d && git worktree remove /tmp/{name}.d").status == "success"
    assert not box.prompts


def test_an_interpreter_behind_a_shim_in_the_home_folder_runs(box, home, monkeypatch):
    (shims := home / ".pyenv/shims").mkdir(parents=True)
    (shims / "python9").write_text(f'#!/bin/sh\nexec {sys.executable} "$@"\n')
    (shims / "python9").chmod(0o755)
    monkeypatch.setenv("PATH", f"{shims}:{os.environ['PATH']}")

    assert box.out("python9 -m venv --without-pip v && v/bin/python -c 'print(1)'") == "1\n"


def test_git_looks_and_commits_in_a_submodule(box, repository):
    repository.git("clone", "-q", ".", "../library")
    repository.git("-c", "protocol.file.allow=always", "submodule", "add", "-q", "../library", "lib")
    repository.git("commit", "-qm", "second")

    assert box.out("echo b >> lib/a.txt; git status --short; git -C lib diff --name-only") == " m lib\na.txt\n"
    box.out("git -C lib commit -qam inner && git commit -qam outer", access=GIT)

    assert repository.git("status", "--short") == ""


def test_git_branches_stashes_and_adds_a_worktree(box, repository):
    repository.write(".env", "KEY=canary-value\n")
    box.answer = "thread"
    steps = ("git switch -qc b", "echo b >> a.txt; git stash -q; git stash pop -q", "git commit -qam b", "git gc -q")

    for step in (*steps, "git worktree add -q w", "cd w && git commit -q --allow-empty -m w"):
        assert (result := box.shell(step)).status == "success", result.output


def test_a_repository_that_the_agent_made_can_be_set_up_and_committed_to(box):
    box.answer = "thread"

    for step in ("git init -q", "echo a > a; git add a", "git -c user.name=a -c user.email=a@b commit -qm a"):
        assert (result := box.shell(step)).status == "success", result.output


def test_the_home_folder_can_be_the_workspace(box, home):
    box.project.root = Path(home)
    (home / ".ssh").mkdir()
    (home / ".ssh/id").write_text("canary")

    assert box.shell("mkdir -p p .config/tool .cache/x && cp /bin/echo p && p/echo ok").output.strip() == "ok"
    assert "canary" not in box.shell("cat .ssh/id; echo x > .bashrc").output
    assert not (home / ".bashrc").exists()
