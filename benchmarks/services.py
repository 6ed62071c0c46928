"""A thousand open threads that have each run a command, under a hard limit of 1,024 files."""

import os
import resource
import threading
import time

from harness import report
from harness.stage import staged

from treadle import Agent
from treadle.testing import ScriptedModel, shell

THREADS, FILES = 1000, 1024


def turn(model, thread, command):
    """Run a command in a turn. Returns its output, and the turn's seconds."""
    model.replies(shell(command), "done")
    began = time.perf_counter()
    finished = thread.run("go")
    assert finished.stop == "end_turn" and model.results[-1].status == "success", (finished, model.results)
    return model.results[-1].output.strip(), time.perf_counter() - began


def measure(stage):
    resource.setrlimit(resource.RLIMIT_NOFILE, (FILES, FILES))
    model, threads, most = ScriptedModel(), [], 0
    with Agent(stage.project, **model.options) as agent:
        for number in range(THREADS):
            threads.append(agent.thread())
            turn(model, threads[-1], f"echo {number} | tee $TMPDIR/number > latest")
            most = max(most, len(os.listdir("/dev/fd")))
        print(f"{THREADS} threads open: at most {most} descriptors, and now {threading.active_count()} workers")
        for name in ("dormant", "awake"):
            output, seconds = turn(model, threads[0], "cat $TMPDIR/number")
            assert output == "0"
            print(f"A turn of a thread that was {name}: {seconds * 1000:.0f} ms")
        began = time.perf_counter()
    print(f"Closing them all: {time.perf_counter() - began:.1f} s")


if __name__ == "__main__":
    report.parser(__doc__).parse_args()
    with staged() as stage:
        measure(stage)
