"""Resuming a long thread against a short one, and listing many threads against `treadle --version`."""

import sys

from harness import report
from harness.agents import TREADLE
from harness.measure import median_ms, peak_megabytes, timed
from harness.stage import staged

from treadle import Agent, CancelToken, ReplyEnd, TextDelta, tool
from treadle.events import Usage
from treadle.testing import ScriptedModel, call

STEPS_A_TURN = 20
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

    def __init__(self, steps_a_turn):
        self.steps_a_turn = steps_a_turn
        self.steps = self.summaries = 0

    def stream(self, request, cancel):
        self.steps += request.purpose == "step"
        self.summaries += request.purpose == "summary"
        yield TextDelta("Here is what I found, and what I will do next. " * 4)
        if request.purpose == "step" and self.steps % self.steps_a_turn:
            yield call("look", step=self.steps)
        yield ReplyEnd(usage=Usage())


def build(stage, steps, steps_a_turn=STEPS_A_TURN):
    """Run a real thread, with the default window and compaction."""
    model = Worker(steps_a_turn)
    with Agent(stage.project, model="scripted/model", custom_providers={"scripted": model}, tools=[look]) as agent:
        thread = agent.thread()
        for turn in range(steps // steps_a_turn):
            result = thread.send(f"Task {turn}").result.wait(CancelToken())
            assert result.stop == "end_turn", result.error
        return thread.journal_path, model.summaries


def in_turns(stage, commands, rounds):
    """For each command, its median milliseconds and its outputs. The commands take turns, so that they share noise."""
    runs = [[timed(stage.run, *command) for command in commands] for _ in range(rounds)]
    columns = (zip(*column, strict=True) for column in zip(*runs, strict=True))
    return [(median_ms(times), outputs) for times, outputs in columns]


def resuming(stage, sizes, rounds):
    threads = [(steps, *build(stage, steps)) for steps in sizes]
    commands = [[sys.executable, "-c", RESUME, journal.stem, str(steps)] for steps, journal, _ in threads]
    results = zip(threads, commands, in_turns(stage, commands, rounds), strict=True)
    report.table("Steps", "Summaries", "Journal, MB", "Launch and resume, ms", "Resume alone, ms", "Peak memory, MB")
    for (steps, journal, summaries), command, (total, outputs) in results:
        peak, _ = peak_megabytes(stage, *command)
        report.row(steps, summaries, journal.stat().st_size / 1e6, total, median_ms(map(float, outputs)), peak)


def listing(stage, count, rounds):
    model = ScriptedModel(*["Done."] * count)
    with Agent(stage.project, checkpoints=False, **model.options) as agent:
        for number in range(count - len(agent.threads.list())):
            with agent.thread() as thread:
                thread.run(f"Task {number}")
    commands = ["--version", "threads", "threads --limit 0"]
    results = in_turns(stage, [[TREADLE, *command.split()] for command in commands], rounds)
    report.table(f"With {count:,} threads in one folder", "Lines printed", "ms", "Against `--version`")
    for command, (taken, outputs) in zip(commands, results, strict=True):
        report.row(f"`treadle {command}`", len(outputs[0].splitlines()), taken, taken / results[0][0])


def main():
    quick = report.parser(__doc__).parse_args().quick
    sizes, count, rounds = ((40, 800), 120, 1) if quick else ((200, 20_000), 5_000, 7)
    with staged() as stage:
        resuming(stage, sizes, rounds)
        listing(stage, count, rounds)


if __name__ == "__main__":
    main()
