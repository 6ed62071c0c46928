"""What checkpoints cost: the baseline of small and large trees, a step, and an undo of 5,000 files."""

import argparse
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

from treadle import Agent, Checkpoints, Thread, tool
from treadle.testing import ScriptedModel, call

STEPS = 20
COMMIT = (("init", "-q"), ("add", "."), ("commit", "-qm", "start"))
GIT = {"packed": (*COMMIT, ("repack", "-adq")), "loose objects": COMMIT, "no git": ()}


class Stage:
    """A project, and a tool that writes to it in this process, so that no shell is measured.

    Such a tool is outside the sandbox, so the baseline includes a link to each of git's object files.
    """

    def __init__(self, root: Path, files: int, git: str) -> None:
        self.root, self.project = root, root / "project"
        self.files = [self.project / f"src/p{number // 50}/m{number}.py" for number in range(files)]
        for number, file in enumerate(self.files):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(f"value_{number} = {number}\n" * 40)
        settings = ("-c", "user.name=Bench", "-c", "user.email=bench@example.com", "-c", "gc.auto=0")
        for words in GIT[git]:
            subprocess.run(["git", *settings, *words], cwd=self.project, check=True)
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

        with Agent(self.project, home=self.root / "home", tools=[append], **self.model.options) as agent:
            yield agent.thread()

    def turn(self, thread: Thread, *counts: int) -> tuple[float, float]:
        """When it began and ended."""
        self.calls.clear()
        self.model.replies(*(call("append", count=count) for count in counts), "done")
        began = time.perf_counter()
        result = thread.run("go")
        assert len(result.changes) == max(counts), result
        return began, time.perf_counter()


def baseline(stage: Stage) -> list[float]:
    with stage.thread() as thread:
        began, ended = stage.turn(thread, *[1] * STEPS)
    calls = stage.calls
    steps = [later - earlier for earlier, later in pairwise(calls)]
    figures = [calls[0] - began, statistics.median(steps), ended - calls[-1]]
    with stage.thread() as thread:
        began, _ = stage.turn(thread, 1)
    return [seconds * 1000 for seconds in (*figures, calls[0] - began)]


def undo(stage: Stage) -> list[float]:
    before = [file.read_bytes() for file in stage.files]
    with stage.thread() as thread:
        _, ended = stage.turn(thread, len(stage.files))
        began = time.perf_counter()
        thread.feature(Checkpoints).undo()
        undone = time.perf_counter()
    assert [file.read_bytes() for file in stage.files] == before
    return [(ended - stage.calls[0]) * 1000, (undone - began) * 1000]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="small trees, for a smoke run")
    small, large, changed = (20, 600, 100) if parser.parse_args().quick else (20, 50_000, 5_000)

    def row(files: int, git: str, figures: list[float]) -> None:
        cells = " | ".join(f"{figure:,.1f}" for figure in figures)
        print(f"| {files:,} files, {git} | {cells} |", flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        baseline(Stage(Path(scratch, "imports"), 1, "no git"))
        print("| Workspace | Baseline, ms | Step, ms | End of turn, ms | Baseline in a later run, ms |")
        print("|---|---|---|---|---|")
        for files, git in ((small, "packed"), *((large, git) for git in GIT)):
            row(files, git, baseline(Stage(Path(scratch, f"{files}-{git}"), files, git)))
        print("\n| Every file changes | Changing and recording, ms | Undo, ms |\n|---|---|---|")
        row(changed, "packed", undo(Stage(Path(scratch, "undo"), changed, "packed")))


if __name__ == "__main__":
    main()
