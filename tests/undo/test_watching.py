"""Where inotify falls short, the workspace is walked."""

import os
import sys

import pytest

from treadle.checkpoints.scan import inotify as watcher
from treadle.testing import call

from support.undo import Session, fill, paths, watched

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has inotify")


def test_watches_are_given_back_when_there_are_too_few_for_the_whole_workspace(project, monkeypatch):
    fill(project, 150)
    add = watcher.Watcher.add
    monkeypatch.setattr(
        watcher.Watcher, "add", lambda self, folder: -1 if os.listdir(folder)[0] == "x" else add(self, folder)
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

    finished = session.turn(f"cd ..; mv {name} old; cp -a old {name}", "rm bulk/0/0.txt")

    assert paths(finished.changes) == ["bulk/0/0.txt"]
