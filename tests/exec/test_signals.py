"""A signal ends `exec` cleanly whenever it comes."""

import os
import signal
import subprocess
import sys
import threading

import pytest

ENDINGS = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]

# The command, which signals itself as it enters a function. It goes on only once the signal has been acted on.
SIGNALLED = """
import os, sys, threading
from treadle.frontends.cli.main import main

moment, number = sys.argv.pop(1), int(sys.argv.pop(1))
heard = threading.Event()

def watch(frame, event, argument):
    if event == "return" and frame.f_code.co_qualname == "Engine.cancel":
        heard.set()
    elif event == "call" and frame.f_code.co_qualname == moment and not heard.is_set():
        sys.setprofile(None)
        os.kill(os.getpid(), number)
        heard.wait(30)

threading.setprofile(watch)
sys.setprofile(watch)
main()
"""


def signalled(project, moment, number, *words):
    argv = [sys.executable, "-c", SIGNALLED, moment, str(int(number)), "exec", *words]
    return subprocess.run(argv, cwd=project.root, stdin=subprocess.DEVNULL, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("moment", "number"),
    [
        *(("import_module", number) for number in ENDINGS),
        ("handle_endings", signal.SIGINT),
        ("_piped_input", signal.SIGTERM),
        ("wire", signal.SIGHUP),
        ("Pipeline.step_config", signal.SIGTERM),
        ("Thread._turn", signal.SIGINT),
        ("Engine.submit", signal.SIGTERM),
    ],
)
def test_a_signal_before_the_turn_is_not_lost_and_leaves_the_latest_thread_as_it_was(project, server, moment, number):
    server.replies("one", "two")
    project.treadle("exec", "first")

    done = signalled(project, moment, number, "never sent")

    assert (done.returncode, len(server.requests)) == (130, 1)
    assert "Traceback" not in done.stderr
    project.treadle("exec", "--continue", "second")
    assert [message["content"] for message in server.requests[-1].messages[1:]] == ["first", "one", "second"]


def test_a_signal_ends_the_wait_for_an_image_from_a_pipe(project, server, tmp_path):
    os.mkfifo(pipe := tmp_path / "shot.png")
    process = project.start("exec", "--image", pipe, "look")

    with pipe.open("wb"):  # opens once Treadle reads
        process.terminate()

        assert process.wait(15) == 130


def test_a_signal_cannot_deadlock_on_a_lock_that_the_main_worker_holds():
    program = """
import signal, threading
from treadle.frontends.cli.exec import cancel_on_signals

lock, cancelled = threading.Lock(), threading.Event()

def cancel():
    with lock:
        cancelled.set()

cancel_on_signals(cancel)
with lock:
    signal.raise_signal(signal.SIGTERM)
cancelled.wait()
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=30)


def test_a_storm_of_signals_is_one_cancel(project, server):
    server.replies(["thinking", threading.Event()])
    process = project.start("exec", "--json", "go")
    server.wait_for(1)

    for number in ENDINGS * 100:
        process.send_signal(number)

    stdout, stderr = process.communicate()
    assert (process.returncode, stderr) == (130, "")
    assert '"stop":"cancelled"' in stdout.splitlines()[-1]


def test_a_signal_ends_it_though_nobody_reads_its_output(project, server):
    server.replies(["word " * 60_000, threading.Event()])
    process = project.start("exec", "--json", "go")
    next(line for line in process.stdout if '"thinking"' in line)
    process.stdout.read(20_000)

    process.terminate()

    assert process.wait(30) == 130
