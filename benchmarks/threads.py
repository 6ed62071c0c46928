"""Resuming a long thread against a short one, and listing many threads against `treadle --version`."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from treadle import Agent, CancelToken, ReplyEnd, TextDelta, Usage, tool
from treadle.testing import ScriptedModel, call

TREADLE = str(Path(sys.executable).with_name("treadle"))
STEPS_A_TURN = 20
# A child's peak memory starts at its parent's, so a bare interpreter stands between.
PEAK = """
import os, subprocess, sys
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL)
print(os.wait4(child.pid, 0)[2].ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))
"""
RESUME = """
import sys, time, treadle, treadle.testing
with treadle.Agent(**treadle.testing.ScriptedModel().options) as agent:
    began = time.perf_counter()
    assert agent.resume(sys.argv[1]).state.steps == int(sys.argv[2])
    print(time.perf_counter() - began)
"""


@tool(read_only=True)
def look(step: int) -> str:
    """Return about a kilobyte."""
    return f"line {step} of some file\n" * 45


class Worker:
    """A model that makes a call in each step but the last of a turn."""

    def __init__(self):
        self.steps = self.summaries = 0

    def stream(self, request, cancel):
        self.steps += request.purpose == "step"
        self.summaries += request.purpose == "summary"
        yield TextDelta("Here is what I found, and what I will do next. " * 4)
        if request.purpose == "step" and self.steps % STEPS_A_TURN:
            yield call("look", step=self.steps)
        yield ReplyEnd(usage=Usage())


def build(steps):
    """Run a real thread, with the default window and compaction."""
    model = Worker()
    with Agent(model="scripted/model", custom_providers={"scripted": model}, tools=[look]) as agent:
        thread = agent.thread()
        for turn in range(steps // STEPS_A_TURN):
            result = thread.send(f"Task {turn}").result.wait(CancelToken())
            assert result.stop == "end_turn", result.error
        return thread.scope.journal_path, model.summaries


def timed(commands, rounds):
    """For each command, its median milliseconds and its outputs. The commands take turns, so that they share noise."""
    times, outputs = [[] for _ in commands], [[] for _ in commands]
    for _ in range(rounds):
        for index, command in enumerate(commands):
            began = time.perf_counter()
            outputs[index].append(subprocess.run(command, check=True, capture_output=True, text=True).stdout)
            times[index].append((time.perf_counter() - began) * 1000)
    return [statistics.median(each) for each in times], outputs


def resuming(sizes, rounds):
    threads = [build(steps) for steps in sizes]
    commands = [[sys.executable, "-c", RESUME, path.stem, str(n)] for (path, _), n in zip(threads, sizes, strict=True)]
    totals, outputs = timed(commands, rounds)
    print("| Steps | Summaries | Journal, MB | Launch and resume, ms | Resume alone, ms | Peak memory, MB |")
    print("|---|---|---|---|---|---|")
    for index, (journal, summaries) in enumerate(threads):
        peak = float(subprocess.check_output([sys.executable, "-c", PEAK, *commands[index]]))
        alone = statistics.median(map(float, outputs[index])) * 1000
        size = journal.stat().st_size / 1e6
        print(f"| {sizes[index]:,} | {summaries} | {size:.1f} | {totals[index]:.0f} | {alone:.1f} | {peak:.0f} |")


def listing(count, rounds):
    model = ScriptedModel(*["Done."] * count)
    with Agent(checkpoints=False, **model.options) as agent:
        for number in range(count - len(agent.threads.list())):
            with agent.thread() as thread:
                thread.run(f"Task {number}")
    commands = [["--version"], ["threads"], ["threads", "--limit", "0"]]
    times, outputs = timed([[TREADLE, *command] for command in commands], rounds)
    print(f"\n| With {count:,} threads in one folder | Lines printed | ms | Against `--version` |\n|---|---|---|---|")
    for command, taken, output in zip(commands, times, outputs, strict=True):
        lines = len(output[0].splitlines())
        print(f"| `treadle {' '.join(command)}` | {lines:,} | {taken:.1f} | {taken / times[0]:.2f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a smoke run, with small sizes")
    quick = parser.parse_args().quick
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TREADLE_HOME"] = f"{scratch}/home"
        os.mkdir(f"{scratch}/project")
        os.chdir(f"{scratch}/project")
        resuming((40, 800) if quick else (200, 20_000), 1 if quick else 15)
        listing(120 if quick else 5_000, 1 if quick else 15)


if __name__ == "__main__":
    main()
