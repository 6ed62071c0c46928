"""What the sandbox adds to a command, for each backend, in a small project and in one of 50,000 files."""

import subprocess
from pathlib import Path

from harness import projects, report
from harness.measure import milliseconds
from harness.stage import staged

from treadle import Agent
from treadle.runtime.sandbox import ThreadSandbox
from treadle.sandbox.backends import candidates


def fill(root: Path, files: int) -> None:
    projects.generate(root, files, lambda n: f"d{n // 500}/d{n // 10}/f{n}", lambda _: "")
    (root / ".git").mkdir()
    (root / ".env").write_text("KEY=value\n")


def measure(project: Path, backend: str, rounds: int) -> list[float]:
    settings = {"sandbox": "off"} if backend == "off" else {"sandbox_backend": backend}
    agent = Agent(project, **settings)
    sandbox = agent.thread().feature(ThreadSandbox).open()
    return [
        milliseconds(sandbox.warm_up),
        milliseconds(lambda: sandbox.run("echo hi"), rounds),
        milliseconds(lambda: sandbox.files().stat("."), rounds),
        milliseconds(lambda: sandbox.run("mkdir out; cd out; seq 1000 | xargs touch; cat *; rm -r ../out"), 3),
        milliseconds(agent.close),
    ]


def main() -> None:
    quick = report.parser(__doc__).parse_args().quick
    rounds = 20 if quick else 200
    with staged():
        bare = milliseconds(lambda: subprocess.run(["bash", "-c", "echo hi"], capture_output=True), rounds)
    print(f"\nMedians in ms. Bare `bash -c 'echo hi'` takes {bare:.1f}.")
    report.table("Backend", "Files", "Start", "`echo hi`", "File operation", "Make, read, remove 1,000 files", "Close")
    for files in (10,) if quick else (10, 50_000):
        with staged() as stage:
            fill(stage.project, files)
            for backend in ("off", *candidates("auto")):
                report.row(backend, files, *measure(stage.project, backend, rounds))


if __name__ == "__main__":
    main()
