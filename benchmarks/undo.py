"""What checkpoints cost: the baseline of small and large trees, a step, and an undo of 5,000 files."""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, pairwise
from pathlib import Path

from harness import projects, report
from harness.measure import milliseconds
from harness.stage import staged

from treadle import Agent, Checkpoints, Thread, tool
from treadle.testing import ScriptedModel, call

STEPS = 20
GIT = ("no git", "loose objects", "packed")
"""Each state is reached from the one before, so a large tree is written once."""


class Writer:
    """A tool that writes to a project in this process, so that no shell is measured.

    Such a tool is outside the sandbox, so the baseline includes a copy of every file.
    """

    def __init__(self, project: Path, home: str, files: list[Path]) -> None:
        self.project, self.home, self.files = project, home, files
        self.model = ScriptedModel()
        self.calls: list[float] = []

    @contextmanager
    def thread(self) -> Iterator[Thread]:
        @tool
        def append(count: int) -> None:
            """Add a line to the first `count` files."""
            self.calls.append(time.perf_counter())
            for file in self.files[:count]:
                with file.open("a") as stream:
                    stream.write("more = True\n")

        with Agent(self.project, home=self.home, tools=[append], **self.model.options) as agent:
            yield agent.thread()

    def turn(self, thread: Thread, *counts: int) -> tuple[float, float]:
        """When it began and ended."""
        self.calls.clear()
        self.model.replies(*(call("append", count=count) for count in counts), "done")
        began = time.perf_counter()
        result = thread.run("go")
        assert len(result.changes) == max(counts), result
        return began, time.perf_counter()


def baseline(writer: Writer) -> list[float]:
    with writer.thread() as thread:
        began, ended = writer.turn(thread, *[1] * STEPS)
    calls = writer.calls
    steps = [later - earlier for earlier, later in pairwise(calls)]
    figures = [calls[0] - began, statistics.median(steps), ended - calls[-1]]
    with writer.thread() as thread:
        began, _ = writer.turn(thread, 1)
    return [seconds * 1000 for seconds in (*figures, calls[0] - began)]


def undo(writer: Writer) -> list[float]:
    before = [file.read_bytes() for file in writer.files]
    with writer.thread() as thread:
        _, ended = writer.turn(thread, len(writer.files))
        undoing = milliseconds(thread.feature(Checkpoints).undo)
    assert [file.read_bytes() for file in writer.files] == before
    return [(ended - writer.calls[0]) * 1000, undoing]


def measure(job: Callable, fill: Callable, *states: str, name: str = "") -> Iterator[tuple]:
    """A row for each state of git, each with a store that starts empty."""
    with staged() as stage:
        files = fill(stage.project)
        for git in states:
            if git != "no git":
                projects.commit(stage.project, packed=git == "packed")
            with tempfile.TemporaryDirectory(dir=stage.home) as home:
                yield f"{name}{len(files):,} files, {git}", *job(Writer(stage.project, home, files))


def main() -> None:
    options = report.parser(__doc__, tree=True).parse_args()
    large, changed, share = (600, 100, 0.02) if options.quick else (50_000, 5_000, 1)

    def modules(count: int) -> Callable:
        return partial(projects.modules, count=count)

    def real(job: Callable, *states: str) -> Iterator[tuple]:
        if options.tree:
            fill = partial(projects.copy, options.tree, share=share)
            yield from measure(job, fill, *states, name=f"{options.tree.name}: ")

    list(measure(baseline, modules(1), "no git"))  # pays for the imports
    report.table("Workspace", "Baseline, ms", "Step, ms", "End of turn, ms", "Baseline in a later run, ms")
    small = measure(baseline, modules(20), "packed")
    for cells in chain(small, measure(baseline, modules(large), *GIT), real(baseline, "no git", "packed")):
        report.row(*cells)
    report.table("Every file changes", "Changing and recording, ms", "Undo, ms")
    for cells in chain(measure(undo, modules(changed), "packed"), real(undo, "packed")):
        report.row(*cells)


if __name__ == "__main__":
    main()
