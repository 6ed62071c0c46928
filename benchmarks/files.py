"""Times the file tools on large inputs, through a real thread with its sandbox. Only the model is scripted.

Each job runs at a tenth of its size and in full. A ratio of 10 or less between the two means that it is linear.
"""

import os
import shutil
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest.mock import patch

from harness import projects, report
from harness.measure import median_ms
from harness.stage import staged

from treadle import Agent
from treadle.testing import ScriptedModel, call

ROUNDS = 3
SOURCE = {".c", ".go", ".h", ".java", ".js", ".py", ".rs", ".ts"}


def large_file(root: Path, scale: float) -> Iterator[tuple]:
    count = int(250_000 * scale)
    lines = [f"\tvalue_{n:06} = compute({n:06}, 'text')\r\n" for n in range(count)]
    (root / "big.py").write_text("".join(lines), newline="")

    def edits(old: str, new: str) -> list:
        places = (f"{count - 1 - n:06}" for n in range(ROUNDS))
        return [call("edit", path="big.py", old_text=old.format(n), new_text=new.format(n)) for n in places]

    yield "10 MB file: read a page", "success", [call("read", path="big.py", offset=count // 2)] * ROUNDS
    yield "10 MB file: outline", "success", [call("read", path="big.py")] * ROUNDS
    yield "10 MB file: exact edit", "success", edits("value_{0} =", "other_{0} =")
    yield "10 MB file: loose edit", "success", edits("    other_{0} = compute({0}, 'text')", "    other_{0} = 1")
    yield "10 MB file: miss, with nearest text", "error", edits("value_{0} = compute(1, 'txt')", "{0}")
    every = [
        call("edit", path="big.py", old_text=f"'{'_' * n}t", new_text=f"'_{'_' * n}t", replace_all=True)
        for n in range(ROUNDS)
    ]
    yield "10 MB file: replace on every line", "success", every


def patch_of(root: Path, changes: dict[Path, str]):
    body = "".join(f"*** Update File: {file.relative_to(root)}\n{hunk}" for file, hunk in changes.items())
    return call("apply_patch", patch=f"*** Begin Patch\n{body}*** End Patch")


def searches(label: str, pattern: str, name: str) -> Iterator[tuple]:
    for walker in ("ripgrep", "built in") if shutil.which("rg") else ("built in",):
        with nullcontext() if walker == "ripgrep" else patch("shutil.which", lambda _: None):
            yield f"{label}: grep, {walker}", "success", [call("grep", pattern=pattern)] * ROUNDS
            yield f"{label}: glob, {walker}", "success", [call("glob", pattern=name)] * ROUNDS


def many_files(root: Path, scale: float) -> Iterator[tuple]:
    text = "".join(f"line {n}\n" for n in range(200))
    files = projects.generate(root, int(500 * scale), lambda n: f"patched/{n}.py", lambda _: text)
    patches = [patch_of(root, dict.fromkeys(files, f"-line {n}\n+changed\n")) for n in range(ROUNDS)]
    yield "Patch of 500 files", "success", patches


def large_tree(root: Path, scale: float) -> Iterator[tuple]:
    source = "def function_{0}():\n    return {0}\n" * 10
    projects.generate(root, int(50_000 * scale), lambda n: f"tree/{n // 100}/{n}.py", source.format)
    yield from searches("50,000 files", r"function_7\(", "7.py")


def real_tree(tree: Path, root: Path, scale: float) -> Iterator[tuple]:
    files = projects.copy(tree, root, scale)
    projects.commit(root, packed=True)
    yield from searches(tree.name, r"TODO|FIXME", "*.txt")
    lines = {}
    for file in (file for file in files if file.suffix in SOURCE and len(lines) < 500 * scale):
        found = file.read_text(errors="replace").splitlines()
        counts = Counter(line.strip() for line in found)
        if len(unique := [line for line in found if len(line.strip()) > 20 and counts[line.strip()] == 1]) >= ROUNDS:
            lines[file] = unique
    if lines:
        hunks = ({file: f"-{each[n]}\n+changed\n" for file, each in lines.items()} for n in range(ROUNDS))
        yield f"{tree.name}: patch of up to 500 files", "success", [patch_of(root, each) for each in hunks]


def measure(jobs: list, scale: float) -> dict[str, float]:
    times = {}
    for job in jobs:
        model = ScriptedModel()
        with staged() as stage, Agent(stage.project, compact_at=0.95, **model.options) as agent:
            for name, status, calls in job(stage.project, scale):
                times[name] = median_ms(seconds(agent, model, one, status) for one in calls)
    return times


def seconds(agent: Agent, model: ScriptedModel, one, status: str) -> float:
    """The time of one call. An untimed write comes first, and waits for the sandbox and the undo baseline."""
    model.replies(call("write", path="warm", content=os.urandom(4).hex()), one, "done")
    with agent.thread() as thread:
        seen = {event.type: (time.perf_counter(), event) for event in thread.stream("go")}
    if (end := seen["turn_finished"][1]).stop != "end_turn":
        raise SystemExit(end.error)
    (started, _), (finished, result) = seen["tool_started"], seen["tool_finished"]
    if result.status != status:
        raise SystemExit(f"{one.name} gave {result.status}: {result.output[:500]}")
    return finished - started


def main() -> None:
    options = report.parser(__doc__, tree=True).parse_args()
    scale = 0.02 if options.quick else 1
    jobs = [large_file, many_files, large_tree, *([partial(real_tree, options.tree)] if options.tree else [])]
    small, full = measure(jobs, scale / 10), measure(jobs, scale)
    print(f"\nMedian of {ROUNDS} calls, at {scale:.0%} of the named size.")
    report.table("Job", "A tenth, ms", "In full, ms", "Ratio")
    for name, taken in full.items():
        report.row(name, *((small[name], taken, taken / small[name]) if name in small else ("not run", taken, "")))


if __name__ == "__main__":
    main()
