"""A call that waits for the broker can be interrupted by a signal, even one that never blocks elsewhere."""

import os
import signal
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from treadle.sandbox.backends import landlock
from treadle.sandbox.runner import family, seccomp

from support.lifeline import Lifeline
from support.sandbox import PATIENCE, Box, first_line

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="a Linux backend")


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        os.sched_yield()


@contextmanager
def interrupting(process, pid, call):
    """Hold the broker until the block has made `pid` wait for it in `call`, and a SIGCHLD has woken `pid`."""
    warden, facts = process._runner._child.pid, Path(f"/proc/{pid}")
    os.kill(warden, signal.SIGSTOP)
    try:
        os.waitid(os.P_PID, warden, os.WSTOPPED)
        yield
        until(lambda: (facts / "syscall").read_text().startswith(f"{seccomp.numbers()[call]} "))
        os.kill(pid, signal.SIGCHLD)
        until(lambda: f"ShdPnd:\t{0:016}" in (facts / "status").read_text())
    finally:
        os.kill(warden, signal.SIGCONT)


def test_a_keeper_that_is_interrupted_as_it_looks_for_processes_still_stops_them(project):
    box = Box(project, "landlock")
    with Lifeline(project.root) as lifeline, box.sandbox.spawn(["sh", "-c", lifeline.hold]) as process:
        lifeline.wait_until_held()
        with interrupting(process, process.keeper, "openat"):
            process._line.wire.send("stop")

        assert process.wait(timeout=PATIENCE) == -signal.SIGTERM


def test_a_runner_that_is_interrupted_as_it_wakes_a_stopped_keeper_still_does(project, monkeypatch):
    monkeypatch.setattr(landlock, "NEWEST_ABI", 2)  # under which the broker checks each signal
    box = Box(project, "landlock")
    with box.sandbox.spawn("echo ready; read; exit 3", stdin=True) as process:
        first_line(process)
        with interrupting(process, family.lineage(process.keeper)[1], "kill"):
            os.kill(process.keeper, signal.SIGSTOP)

        assert process.finish(timeout=PATIENCE, input=b"\n").code == 3
