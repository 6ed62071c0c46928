import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from treadle.base.access import Access
from treadle.kernel.cancel import CancelToken
from treadle.kernel.errors import Cancelled
from treadle.runtime.sandbox import ThreadSandbox
from treadle.sandbox.process import Unconfined
from treadle.sandbox.runner_client import ready, runner_command
from treadle.sandbox.scratch import SandboxScratch

from support.lifeline import Lifeline
from support.project import sub_agent
from support.sandbox import PATIENCE, first_line, python

STUBBORN = "trap '' TERM HUP; "


def test_a_command_has_input_output_errors_and_an_exit_code(box):
    finished = box.run("cat; echo oops >&2; exit 3", input=b"\xff\0" * 100_000, stderr=True)

    assert (finished.code, finished.output, finished.errors) == (3, b"\xff\0" * 100_000, b"oops\n")
    assert box.run("kill -9 $$").code == -9


def test_long_output_keeps_its_start_and_end(box):
    finished = box.sandbox.spawn("seq 100000").finish(limit=14)

    assert finished.output == b"1\n2\n3\n4100000\n"


def test_a_command_that_cannot_start_raises_and_the_next_one_runs(box):
    with pytest.raises(FileNotFoundError, match="no-such-program"):
        box.run(["no-such-program"])
    with pytest.raises(FileNotFoundError, match="nowhere"):
        box.run("true", cwd="nowhere")
    with pytest.raises(OSError, match="NUL"):
        box.run("echo \0")
    assert box.out("echo ok") == "ok\n"


def test_a_command_gets_only_its_three_streams_and_default_signals(box):
    assert box.out("ls /dev/fd/").split() == ["0", "1", "2", "3"]
    assert box.out("yes | head -1") == "y\n"


def test_a_terminal_command_has_a_controlling_terminal(box):
    process = box.sandbox.spawn("read -r x </dev/tty; echo got $x; stty size", tty=True)

    assert process.finish(timeout=PATIENCE, input=b"this\n").text.endswith("got this\r\n40 120\r\n")


@pytest.mark.parametrize("access", [Access(), Access(unsandboxed=True)], ids=["confined", "unconfined"])
def test_stopping_ends_its_detached_descendants_and_no_other_commands(box, access):
    with Lifeline(box.project.root, "a") as doomed, Lifeline(box.project.root, "b") as spared:
        other = box.sandbox.spawn(f"(setsid sh -c '{spared.hold}' &)", access=access)
        process = box.sandbox.spawn(f"{STUBBORN}(setsid env -i sh -c '{doomed.hold}' &); sleep 600", access=access)
        doomed.wait_until_held()
        spared.wait_until_held()

        process.close()

        assert doomed.released()
        assert not spared.released()
        assert (other.wait(), other.alive) == (0, True)
        other.close()
        assert spared.released()


def test_a_stopped_command_may_clean_up_first(box, monkeypatch):
    *interpreter, code = runner_command()
    patient = code.replace("main()", f"from runner import worker; worker.GRACE_SECONDS = {PATIENCE}; main()")
    monkeypatch.setattr("treadle.sandbox.runner_client.runner_command", lambda: [*interpreter, patient])
    monkeypatch.setattr("treadle.sandbox.process.MAX_STOP_SECONDS", PATIENCE)
    line = "trap 'echo tidy > done; exit' TERM; sh -c 'echo ready; exec sleep 600' & wait"

    with box.sandbox.spawn(line) as process:
        first_line(process)

    assert box.project.read("done") == "tidy\n"


def test_a_cancel_stops_a_run(box):
    cancel, sandbox = CancelToken(), box.sandbox
    with Lifeline(box.project.root) as lifeline:
        threading.Thread(target=lambda: (lifeline.wait_until_held(), cancel.cancel())).start()
        with pytest.raises(Cancelled):
            sandbox.run(lifeline.hold, cancel)
        assert lifeline.released()


def test_a_command_that_kills_its_command_worker_leaves_nothing_and_the_next_one_runs(box):
    with Lifeline(box.project.root) as lifeline:
        box.run(f"exec 9>lifeline; echo >&9; {STUBBORN}setsid sleep 600 & read; kill -9 $PPID; wait", input=b"\n")
        lifeline.wait_until_held()
        assert lifeline.ended()
    assert box.out("echo ok") == "ok\n"


def test_closing_a_sub_agent_ends_its_commands_only(box):
    child = sub_agent(box.thread)
    with (
        Lifeline(box.project.root, "a") as childs,
        Lifeline(box.project.root, "b") as parents,
        box.sandbox.spawn(parents.hold),
        child.feature(ThreadSandbox).open().spawn(childs.hold),
    ):
        childs.wait_until_held()
        parents.wait_until_held()
        child.close()

        assert childs.ended()
        assert not parents.released()


def test_everything_ends_when_treadle_is_killed(box):
    box.sandbox.require()
    program = """
import sys
from treadle import Agent
from treadle.runtime.sandbox import ThreadSandbox
from treadle.sandbox.process import Unconfined
agent = Agent(sandbox_backend=sys.argv[1])
sandbox = agent.thread().feature(ThreadSandbox).open()
sandbox.spawn(sys.argv[2]), agent.service(Unconfined, agent.cwd).spawn(sys.argv[3])
print(sandbox.spool, flush=True)
input()
"""
    with Lifeline(box.project.root, "a") as command, Lifeline(box.project.root, "b") as helper:
        lines = [f"{STUBBORN}kill -STOP $PPID; (setsid sh -c '{each.hold}' &); sleep 600" for each in (command, helper)]
        argv = [sys.executable, "-c", program, box.backend, *lines]
        with subprocess.Popen(argv, cwd=box.project.root, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as treadle:
            assert Path(treadle.stdout.readline().decode().strip()).is_dir()
            command.wait_until_held()
            helper.wait_until_held()
            treadle.send_signal(signal.SIGKILL)

        assert command.ended()
        assert helper.ended()


def test_commands_and_file_operations_from_many_workers_do_not_mix(box):
    sandbox = box.sandbox

    def work(number):
        text = sandbox.run(f"echo {number} > f{number}; cat f{number}", access=Access(git=number % 3 == 0)).text
        return int(text), sandbox.files().stat(f"f{number}").st_size

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(40))) == [(number, len(f"{number}\n")) for number in range(40)]


def test_commands_leave_no_descriptors_open(box):
    box.out("true")
    before = len(os.listdir("/dev/fd"))
    for _ in range(20):
        box.run("cat", input=b"x", stderr=True)

    assert len(os.listdir("/dev/fd")) <= before


def test_a_helper_gets_the_environment_that_it_is_given(project):
    process = project.agent().service(Unconfined, project.root).spawn("echo $MY_TOKEN $PWD", env={"MY_TOKEN": "t"})

    assert process.finish().text == f"t {project.root}\n"


def test_the_users_processes_are_out_of_reach(any_kernel):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env={"CANARY": "in-the-environment"}) as canary:
        text = any_kernel.run(f"kill -9 {canary.pid}; cat /proc/{canary.pid}/environ").text

        assert "in-the-environment" not in text
        assert canary.poll() is None
    assert any_kernel.out("sleep 600 & kill $!; wait $!; echo $?").endswith("143\n")


@pytest.mark.skipif(not hasattr(os, "waitid"), reason="needs waitid")
def test_the_scratch_folder_is_removed_by_a_process_that_is_no_child_of_treadles():
    scratch = SandboxScratch(None)
    os.waitid(os.P_PID, scratch._janitor.pid, os.WEXITED | os.WNOWAIT)
    done = os.dup(scratch._janitor.stdout.fileno())
    assert os.path.isdir(scratch.tmp)

    scratch.close(wait=False)

    with open(done, "rb") as janitor:
        janitor.read()
    assert not os.path.exists(scratch.root)


def test_a_terminal_that_the_user_opens_later_is_out_of_reach(any_kernel):
    any_kernel.out(python("import os; os.openpty()"))
    outside, inside = os.openpty()
    with open(outside, "rb", buffering=0), open(inside, "wb", buffering=0):
        assert any_kernel.run(f"echo canary > {os.ttyname(inside)}").code
        assert not ready([outside], 0)


TAKE_OVER = """import ctypes, os, sys
libc, child = ctypes.CDLL(None), os.posix_spawnp('sleep', ['sleep', '600'], os.environ)
def opens(pid):
    try: return bool(open(f'/proc/{pid}/mem', 'r+b', 0))
    except OSError: return False
traces = lambda pid: libc.ptrace(0x4206, pid, 0, 0) == 0
print(traces(child), *(way(int(pid)) for pid in sys.argv[1:] for way in (traces, opens)))"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_a_command_can_debug_its_own_processes_and_take_over_no_others(box):
    with box.sandbox.spawn("echo $$; read", stdin=True) as other:
        said = box.out(f"{python(TAKE_OVER)} {first_line(other)} $PPID")

    assert said.split() == ["True", *["False"] * 4]
