import os
import resource
import signal
import threading

import pytest

from treadle.testing import shell

from support.lifeline import Lifeline

HOLD = "exec 3>lifeline; setsid sh -c 'trap \"\" TERM; echo >&3; sleep 600' & sleep 600"


@pytest.mark.parametrize("sandbox", ["workspace-write", "off"])
def test_after_kill_9_no_process_survives_and_the_call_is_not_run_again(project, server, sandbox):
    lifeline = Lifeline(project.root)
    server.replies(shell(f"echo x >> log; {HOLD}"), "resumed")
    process = project.start("exec", "--sandbox", sandbox, "go")
    lifeline.wait_until_held()

    process.kill()

    assert lifeline.ended()
    process.wait()
    assert project.treadle("exec", "--continue", "go on").stdout == "resumed\n"
    assert "Outcome unknown" in server.results[0]
    assert (project.read("log"), server.refused) == ("x\n", [])


def test_after_ctrl_c_in_a_batch_of_calls_each_has_one_result(project, server):
    lifeline = Lifeline(project.root)
    server.replies([shell("echo first"), shell(HOLD), shell("touch third")], "hello")
    process = project.start("exec", "--json", "go")
    next(line for line in process.stdout if "running_tools" in line)
    lifeline.wait_until_held()

    process.send_signal(signal.SIGINT)

    assert process.wait() == 130
    assert lifeline.ended()
    assert project.treadle("exec", "--continue", "hi").stdout == "hello\n"
    assert ["cancelled" in result.lower() for result in server.results] == [False, True, True]
    assert not (project.root / "third").exists()


def test_a_second_process_is_told_who_has_the_thread_and_no_lock_goes_stale(project, server):
    server.replies(threading.Event(), "mine now")
    first = project.start("exec", "go")
    server.wait_for(1)

    second = project.treadle("exec", "--continue", "me too")
    first.kill()
    first.wait()

    assert second.returncode == 1
    assert f"process {first.pid}" in second.stderr
    assert "treadle threads fork" in second.stderr
    assert project.treadle("exec", "--continue", "me too").stdout == "mine now\n"


def test_a_journal_that_cannot_grow_stops_the_turn_before_the_call_runs(project, server):
    server.replies(["x" * 100_000, shell("touch ran")], "resumed")

    def small_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    full = project.treadle("exec", "go", preexec_fn=small_files, env={**os.environ, "PYTHONDONTWRITEBYTECODE": "1"})

    assert full.returncode == 1
    assert "Cannot write the journal" in full.stderr
    assert not (project.root / "ran").exists()
    resumed = project.treadle("exec", "--continue")
    assert (resumed.stdout, "damaged" in resumed.stderr) == ("resumed\n", False)
