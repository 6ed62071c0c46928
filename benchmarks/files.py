"""Times the file tools on large inputs, through a real thread with its sandbox. Only the model is scripted.

Each job runs at a tenth of its size and in full. A ratio of 10 or less between the two means that it is linear.
"""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

from treadle import Agent
from treadle.testing import ScriptedModel, call

ROUNDS = 3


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


def many_files(root: Path, scale: float) -> Iterator[tuple]:
    names = [f"patched/{n}.py" for n in range(int(500 * scale))]
    (root / "patched").mkdir()
    for name in names:
        (root / name).write_text("".join(f"line {n}\n" for n in range(200)))
    bodies = ("".join(f"*** Update File: {name}\n-line {n}\n+changed\n" for name in names) for n in range(ROUNDS))
    patches = [call("apply_patch", patch=f"*** Begin Patch\n{body}*** End Patch") for body in bodies]
    yield "Patch of 500 files", "success", patches


def large_tree(root: Path, scale: float) -> Iterator[tuple]:
    for n in range(int(50_000 * scale)):
        (folder := root / "tree" / str(n // 100)).mkdir(parents=True, exist_ok=True)
        (folder / f"{n}.py").write_text(f"def function_{n}():\n    return {n}\n" * 10)
    for walker in ("ripgrep", "built in") if shutil.which("rg") else ("built in",):
        with nullcontext() if walker == "ripgrep" else patch("treadle.tools.files.search.which", lambda _: None):
            yield f"50,000 files: grep, {walker}", "success", [call("grep", pattern=r"function_7\(")] * ROUNDS
            yield f"50,000 files: glob, {walker}", "success", [call("glob", pattern="7.py")] * ROUNDS


def measure(scale: float) -> dict[str, float]:
    times = {}
    for job in (large_file, many_files, large_tree):
        with tempfile.TemporaryDirectory() as scratch:
            (root := Path(scratch, "project")).mkdir()
            model = ScriptedModel()
            with Agent(root, home=Path(scratch, "home"), compact_at=0.95, **model.options) as agent:
                for name, status, calls in job(root, scale):
                    times[name] = statistics.median(timed(agent, model, one, status) for one in calls)
    return times


def timed(agent: Agent, model: ScriptedModel, one, status: str) -> float:
    """Milliseconds for one call. An untimed write comes first, and waits for the sandbox and the undo baseline."""
    model.replies(call("write", path="warm", content=os.urandom(4).hex()), one, "done")
    with agent.thread() as thread:
        seen = {event.type: (time.perf_counter(), event) for event in thread.stream("go")}
    if (end := seen["turn_finished"][1]).stop != "end_turn":
        raise SystemExit(end.error)
    (started, _), (finished, result) = seen["tool_started"], seen["tool_finished"]
    if result.status != status:
        raise SystemExit(f"{one.name} gave {result.status}: {result.output[:500]}")
    return (finished - started) * 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a smoke run at a fiftieth of the size")
    scale = 0.02 if parser.parse_args().quick else 1
    small, full = measure(scale / 10), measure(scale)
    print(f"Median of {ROUNDS} calls on {os.cpu_count()} cores, at {scale:.0%} of the named size.\n")
    print("| Job | A tenth, ms | In full, ms | Ratio |\n|---|---:|---:|---:|")
    for name in full:
        print(f"| {name} | {small[name]:.0f} | {full[name]:.0f} | {full[name] / small[name]:.1f} |")


if __name__ == "__main__":
    main()
