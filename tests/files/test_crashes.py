"""A limit on file size makes a real write fail midway: with an error as on a full disk, or by killing the process."""

import errno
import os
import random
import signal
import subprocess
import sys

import pytest

from treadle.sandbox.runner_client import SandboxFiles
from treadle.testing import call

BEFORE = {"a": "a\n", "gone": "gone\n", "big": "start\n" + "0123456789\n" * 1000}
CHILD = """
import resource, signal, sys
from treadle import Agent
from treadle.testing import ScriptedModel, call
from treadle.tools.files import transaction

def limited(step, disk, take=transaction.Write.take):
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, -1))
    try:
        take(step, disk)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))

transaction.Write.take = limited
sys.dont_write_bytecode = True  # the limit would cut a `.pyc` short, and Python would install it
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[1]))
model = ScriptedModel(call("apply_patch", patch=sys.argv[2]), "done")
with Agent(**model.options) as agent:
    agent.thread().run("go")
print(model.results[-1].output)
"""
PATCH = """*** Begin Patch
*** Update File: a
*** Move to: new/a
-a
+b
*** Delete File: gone
*** Update File: big
-start
+a longer start
*** End Patch"""


def interrupted(project, how):
    for name, text in BEFORE.items():
        project.write(name, text)
    return subprocess.run([sys.executable, "-c", CHILD, how, PATCH], cwd=project.root, capture_output=True, text=True)


def warnings_of_a_turn(project):
    project.model.replies("hello")
    return " ".join(event.message for event in project.thread.stream("hi") if event.type == "warning")


def test_a_write_that_runs_out_of_room_midway_loses_nothing(project):
    assert "File too large. No file was changed." in interrupted(project, "SIG_IGN").stdout
    assert project.files() == BEFORE


def test_a_patch_that_a_crash_cut_short_is_taken_back_by_the_next_turn(project):
    assert interrupted(project, "SIG_DFL").returncode == -signal.SIGXFSZ
    assert project.read("big") != BEFORE["big"]

    assert "taken back" in warnings_of_a_turn(project)
    assert project.files() == BEFORE


def test_what_the_user_did_after_a_crash_is_kept_beside_a_copy_of_the_old_contents(project):
    interrupted(project, "SIG_DFL")
    project.write("big", "mine")

    warning = warnings_of_a_turn(project)

    (copy,) = project.home.rglob("*-big")
    assert str(copy) in warning
    assert (project.read("big"), copy.read_text()) == ("mine", BEFORE["big"])


@pytest.mark.parametrize("seed", range(4))
def test_a_patch_is_all_or_nothing_whichever_file_operation_fails(project, monkeypatch, seed):
    actions = [
        "Add File: d{0}/n\n+n",
        "Delete File: {0}",
        "Update File: {0}\n+x",
        "Update File: {0}\n*** Move to: m/{0}",
    ]
    sections = [action.format(name) for name, action in enumerate(random.Random(seed).choices(actions, k=5))]
    patch = "\n*** ".join(["*** Begin Patch", *sections, "End Patch"])
    for name in "01234":
        project.write(name, f"{name}\n")
    before, left = project.files(), [0]

    def failing(real):
        def operation(*arguments):
            left[0] -= 1
            if left[0] == 0:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return real(*arguments)

        return operation

    for name in ("open", "mkdir", "rename"):
        monkeypatch.setattr(SandboxFiles, name, failing(getattr(SandboxFiles, name)))
    for point in range(1, 100):
        left[0] = point
        if project.call(call("apply_patch", patch=patch), thread=project.agent().thread()).status == "success":
            break
        assert (project.files(), sorted(os.listdir(project.root))) == (before, list("01234"))

    assert point > 5
    assert project.files() != before
