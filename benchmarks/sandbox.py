"""What the sandbox adds to a command, for each backend, in a small project and in one of 50,000 files."""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from treadle import Agent
from treadle.sandbox.backends import candidates
from treadle.sandbox.feature import Sandbox


def milliseconds(work: Callable[[], object], rounds: int = 1) -> str:
    def once() -> float:
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    return f"{statistics.median(once() for _ in range(rounds)) * 1000:.1f}"


def make_project(root: Path, files: int) -> Path:
    for number in range(files):
        (folder := root / f"d{number // 500}/d{number // 10}").mkdir(parents=True, exist_ok=True)
        (folder / f"f{number}").touch()
    (root / ".git").mkdir()
    (root / ".env").write_text("KEY=value\n")
    return root


def measure(project: Path, backend: str, rounds: int) -> list[str]:
    settings = {"sandbox": "off"} if backend == "off" else {"sandbox_backend": backend}
    agent = Agent(project, home=project.parent / "treadle", **settings)
    sandbox = agent.thread().scope.feature(Sandbox)
    return [
        milliseconds(sandbox.warm_up),
        milliseconds(lambda: sandbox.run("echo hi"), rounds),
        milliseconds(lambda: sandbox.files().stat("."), rounds),
        milliseconds(lambda: sandbox.run("mkdir out; cd out; seq 1000 | xargs touch; cat *; rm -r ../out"), 3),
        milliseconds(agent.close),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    quick = parser.parse_args().quick
    rounds = 20 if quick else 300
    bare = milliseconds(lambda: subprocess.run(["bash", "-c", "echo hi"], capture_output=True), rounds)
    print(f"Medians in ms. Bare `bash -c 'echo hi'` takes {bare}.\n")
    print("| Backend | Files | Start | `echo hi` | File operation | Make, read, remove 1,000 files | Close |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["HOME"] = scratch
        for files in (10,) if quick else (10, 50_000):
            project = make_project(Path(scratch, f"project-{files}"), files)
            for backend in ("off", *candidates("auto")):
                print("|", " | ".join([backend, f"{files:,}", *measure(project, backend, rounds)]), "|")


if __name__ == "__main__":
    main()
