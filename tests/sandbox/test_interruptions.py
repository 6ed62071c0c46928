"""A call that waits for the broker can be interrupted by a signal, even one that never blocks elsewhere."""

import os
import signal
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from treadle.sandbox.backends import landlock
from treadle.sandbox.runner import process_tree, seccomp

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
    supervisor, facts = process.runner._child.pid, Path(f"/proc/{pid}")
    os.kill(supervisor, signal.SIGSTOP)
    try:
        os.waitid(os.P_PID, supervisor, os.WSTOPPED)
        yield
        until(lambda: (facts / "syscall").read_text().startswith(f"{seccomp.numbers()[call]} "))
        os.kill(pid, signal.SIGCHLD)
        until(lambda: f"ShdPnd:\t{0:016}" in (facts / "status").read_text())
    finally:
        os.kill(supervisor, signal.SIGCONT)


def test_a_command_worker_that_is_interrupted_as_it_looks_for_processes_still_stops_them(project):
    box = Box(project, "landlock")
    with Lifeline(project.root) as lifeline, box.sandbox.spawn(["sh", "-c", lifeline.hold]) as process:
        lifeline.wait_until_held()
        with interrupting(process, process.worker_pid, "openat"):
            process._worker.wire.send("stop")

        assert process.wait(timeout=PATIENCE) == -signal.SIGTERM


def test_a_runner_that_is_interrupted_as_it_wakes_a_stopped_command_worker_still_does(project, monkeypatch):
    monkeypatch.setattr(landlock, "NEWEST_ABI", 2)  # under which the broker checks each signal
    box = Box(project, "landlock")
    with box.sandbox.spawn("echo ready; read; exit 3", stdin=True) as process:
        first_line(process)
        with interrupting(process, process_tree.lineage(process.worker_pid)[1], "kill"):
            os.kill(process.worker_pid, signal.SIGSTOP)

        assert process.finish(timeout=PATIENCE, input=b"\n").code == 3
