"""The process that shares the first walk of a large workspace changes nothing about what undo knows."""

import os
import signal
import subprocess
import sys
import threading
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from treadle.checkpoints.scan import change_watcher as lookout, scout
from treadle.testing import shell

from support.terminal import treadle_after
from support.undo import Session, commit, commit_many, fill, paths, tree, watched

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="there is a scout only where there is inotify")


@pytest.fixture
def scouted(project, monkeypatch):
    """A workspace whose scout gets far ahead. Returns what to do just then, and the folders that it spared the walk."""
    fill(project, 520)
    project.write("bulk/0/empty", "")
    project.write(os.fsdecode(b"caf\xc3\xa9 \xff/odd"), "name").chmod(0o600)
    project.write("env/CACHEDIR.TAG", "")
    commit(project)
    project.write("bulk/1/untracked", "mine")
    meanwhile, spared = [], []

    class Ahead(scout.Scout):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            for action in meanwhile or [lambda process: process.wait()]:
                action(self.process)

        def sight(self, folder):
            spared.extend([folder] if (sight := super().sight(folder)) else [])
            return sight

    monkeypatch.setattr(lookout, "WORTH_SCOUTING", 0)
    monkeypatch.setattr(scout, "Scout", Ahead)
    return meanwhile, spared


def test_what_the_scout_saw_is_watched_and_comes_back(project, scouted):
    before, session = tree(project.root), Session(project)

    changes = session.turn("echo new > bulk/0/0.txt", "echo new > bulk/1/untracked").changes
    session.turn("rm -r bulk caf*")
    session.undo(1)

    assert paths(changes) == ["bulk/0/0.txt", "bulk/1/untracked"]
    assert tree(project.root) == before
    assert {"", "bulk/0", os.fsdecode(b"caf\xc3\xa9 \xff")} <= set(scouted[1])
    assert "env" not in scouted[1]


def test_an_edit_between_the_scout_and_the_walk_is_the_users(project, scouted):
    scouted[0].extend([lambda process: process.wait(), lambda _: project.write("bulk/0/0.txt", "the user's")])
    session = Session(project)

    session.turn("echo agent > bulk/0/0.txt")
    session.undo()

    assert project.read("bulk/0/0.txt") == "the user's"


def test_the_walk_does_without_a_scout_that_dies(project, scouted):
    scouted[0].append(lambda process: process.kill())
    before, session = tree(project.root), Session(project)

    session.turn("rm -r bulk")
    session.undo()

    assert tree(project.root) == before


def test_no_watch_stays_on_a_folder_that_is_left_out(project, scouted, monkeypatch):
    monkeypatch.setenv("TREADLE_HOME", str(project.root / "own"))
    for name in ("own/deep/file", "env/deep/file"):
        project.write(name, "")

    Session(project).turn("true")

    assert "bulk/0" in watched(project)
    assert not [folder for folder in watched(project) if folder.startswith(("own/", "env/", ".git"))]


@pytest.mark.parametrize(
    ("name", "value"),
    [("frozen", True), ("executable", None), ("executable", "/bin/true"), ("getfilesystemencoding", lambda: "ascii")],
)
def test_there_is_no_scout_where_it_would_not_be_a_python_like_this_one(project, scouted, monkeypatch, name, value):
    scouted[0].append(started := Mock())
    monkeypatch.setattr(scout, "sys", SimpleNamespace(**vars(sys) | {name: value}))

    assert paths(Session(project).turn("rm bulk/0/0.txt").changes) == ["bulk/0/0.txt"]
    started.assert_not_called()


def test_a_thread_that_closes_during_the_first_walk_leaves_no_scout(project, scouted):
    started, closed, ended = threading.Event(), threading.Event(), threading.Event()

    def hold(process):
        process.send_signal(signal.SIGSTOP)
        wait = process.wait
        process.wait = lambda: (wait(), ended.set())
        started.set()
        closed.wait()

    scouted[0].append(hold)
    session = Session(project)
    session.turn()
    started.wait()

    session.close()
    closed.set()

    assert ended.wait(30)


# The command, killed when it first asks the scout. Its parent then inherits every process that it leaves.
KILLED_WHILE_SCOUTING = """
import os, select, signal, sys
from faults.machine import adopt_orphans, survivors
from treadle.checkpoints.scan import scout

adopt_orphans()
if child := os.fork():
    sys.exit(print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), survivors(30)))

def die(self, folder):
    select.select([self.process.stdout], [], [], {patience})
    print("scouting" if self.process.poll() is None else "ended", flush=True)
    os.kill(os.getpid(), signal.SIGKILL)

scout.Scout.sight, scout._PIPE = die, 4096  # too small for all its reports, so it cannot have finished
"""


@pytest.mark.parametrize("patience", [0, 30], ids=["as it starts", "once it has reported"])
def test_a_kill_during_the_first_walk_leaves_no_process_and_the_next_run_can_be_undone(
    project, server, monkeypatch, patience
):
    commit_many(project, count=lookout.WORTH_SCOUTING + 1)
    project.write("bulk/1/untracked", "mine")
    change = shell("echo agent > bulk/0/0.txt; rm -r bulk/1 bulk/59")
    server.script = lambda request: "done" if request.messages[-1]["role"] == "tool" else change
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    command = [*treadle_after(KILLED_WHILE_SCOUTING.format(patience=patience)), "exec", "go"]

    killed = subprocess.run(command, cwd=project.root, stdin=subprocess.DEVNULL, capture_output=True, text=True)

    assert killed.stdout == f"scouting\n{-signal.SIGKILL} []\n", killed.stderr
    project.write("bulk/0/0.txt", "the user's, written after the kill")
    before = tree(project.root)
    assert project.treadle("exec", "--continue", "again").stdout == "done\n"
    assert project.read("bulk/0/0.txt") == "agent\n"
    assert project.treadle("undo").returncode == 0
    assert tree(project.root) == before
