"""Where inotify falls short, the workspace is walked."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from treadle.base.inotify import Inotify
from treadle.checkpoints import scan as watcher
from treadle.testing import call, shell

from support.terminal import treadle_after
from support.undo import Session, commit, commit_many, fill, paths, tree, watched

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has inotify")


def test_watches_are_given_back_when_there_are_too_few_for_the_whole_workspace(project, monkeypatch):
    fill(project, 150)
    add = Inotify.add_watch
    monkeypatch.setattr(
        Inotify, "add_watch", lambda self, path, mask: -1 if Path(path, "x").exists() else add(self, path, mask)
    )
    project.write("last/x", "old")

    assert paths(Session(project).turn("echo new > last/x").changes) == ["last/x"]
    assert watched(project) == set()


def test_an_edit_from_another_machine_between_two_steps_is_kept(project, monkeypatch):
    """A write through a link outside the workspace raises no event in it either."""
    monkeypatch.setattr(watcher, "_is_remote", lambda _: True)
    fill(project, 150)
    (elsewhere := project.root.parent / "elsewhere").hardlink_to(project.write("a", "old"))

    def meanwhile(_):
        elsewhere.write_text("the user's")
        return call("script", text="rm a")

    session = Session(project)
    session.turn("touch b", meanwhile)
    session.undo()

    assert project.read("a") == "the user's"


def test_a_workspace_that_is_swapped_for_a_copy_is_still_followed(project):
    fill(project, 150)
    session, name = Session(project), project.root.name

    finished = session.turn(f"cd ..; mkdir old; mv {name} old; cp -a old/{name} .", "rm bulk/0/0.txt")

    assert paths(finished.changes) == ["bulk/0/0.txt"]


def test_a_watched_workspace_comes_back_with_its_odd_names_and_untracked_files(project):
    fill(project, 520)
    project.write("bulk/0/empty", "")
    project.write(os.fsdecode(b"caf\xc3\xa9 \xff/odd"), "name").chmod(0o600)
    commit(project)
    project.write("bulk/1/untracked", "mine")
    before, session = tree(project.root), Session(project)

    changes = session.turn("echo new > bulk/0/0.txt", "echo new > bulk/1/untracked").changes
    session.turn("rm -r bulk caf*")
    session.undo(1)

    assert paths(changes) == ["bulk/0/0.txt", "bulk/1/untracked"]
    assert tree(project.root) == before


def test_there_is_no_watch_in_a_folder_that_is_left_out(project, monkeypatch):
    fill(project, 150)
    commit(project)
    monkeypatch.setenv("TREADLE_HOME", str(project.root / "own"))
    for name in ("own/deep/file", "env/deep/file", "env/CACHEDIR.TAG"):
        project.write(name, "")

    Session(project).turn("true")

    assert "bulk/0" in watched(project)
    assert not [folder for folder in watched(project) if folder.startswith(("own/", "env/", ".git"))]


KILLED_WHILE_WALKING = """
import os, signal
from treadle.checkpoints.scan import ChangeWatcher

watch = ChangeWatcher.watch
ChangeWatcher.watch = lambda self, path, fd: (
    os.kill(os.getpid(), signal.SIGKILL) if path == "bulk/1" else watch(self, path, fd)
)
"""


def test_the_run_after_a_kill_during_the_first_walk_can_be_undone(project, server):
    commit_many(project, count=600)
    project.write("bulk/1/untracked", "mine")
    change = shell("echo agent > bulk/0/0.txt; rm -r bulk/1 bulk/5")
    server.script = lambda request: "done" if request.messages[-1]["role"] == "tool" else change
    command = [*treadle_after(KILLED_WHILE_WALKING), "exec", "go"]

    killed = subprocess.run(command, cwd=project.root, stdin=subprocess.DEVNULL, capture_output=True, text=True)

    assert killed.returncode == -signal.SIGKILL, killed.stderr
    project.write("bulk/0/0.txt", "the user's, written after the kill")
    before = tree(project.root)
    assert project.treadle("exec", "--continue", "again").stdout == "done\n"
    assert project.read("bulk/0/0.txt") == "agent\n"
    assert project.treadle("undo").returncode == 0
    assert tree(project.root) == before
