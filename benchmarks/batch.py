"""Runs 500 scripted five-step tasks, 50 at a time, through `treadle batch`, and through each peer that is named.

A task is four shell commands and an answer, in its own copy of a 40-file repository, then a check and a patch. The
peers have no batch command, so this script makes their copies, runs their checks and takes their patches. So it does
for `treadle exec`, the row that is launched exactly as they are. A task is lost unless its patch has all four changes.
"""

import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

from harness import agents, projects, report
from harness.measure import timed
from harness.stage import staged
from harness.wire import Reply, call

COMMANDS = [f"echo step {number} >> file{number}.txt" for number in range(4)]
CHECK = "grep -q 'step 3' file3.txt"
SHELLS = {"shell": "command", "bash": "command", "shell_command": "command", "exec_command": "cmd"}


def script(request):
    """The next command, for whichever shell tool the request offers."""
    if request.step >= len(COMMANDS):
        return Reply("done")
    offered = request.tools
    name = next(name for name in SHELLS if name in offered)
    return call(request.step, name, **{SHELLS[name]: COMMANDS[request.step]})


def run(argv, cwd):
    return subprocess.run(argv, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True)


def as_a_batch(argv, repository, count, jobs):
    rows = ({"id": n, "prompt": f"Task {n}", "repository": str(repository), "check": CHECK} for n in range(count))
    (tasks := repository.with_name("tasks.jsonl")).write_text("\n".join(map(json.dumps, rows)))
    done = run([argv[0], "batch", tasks, "--jobs", str(jobs), "--out", "out"], repository.parent)
    passed = [row["task"]["id"] for row in map(json.loads, done.stdout.splitlines()) if row["status"] == "passed"]
    return [(repository.with_name("out") / id / "changes.patch").read_text() for id in passed], done.stderr


def one_by_one(argv, repository, count, jobs):
    def task(number):
        with tempfile.TemporaryDirectory(dir=repository.parent) as copy:
            run(["git", "clone", "-q", "--shared", "--template=", repository, copy], repository)
            done = run([*argv, f"Task {number}"], copy)
            passed = done.returncode == 0 and run(["bash", "-c", CHECK], copy).returncode == 0
            return (run(["git", "diff", "HEAD"], copy).stdout, "") if passed else ("", done.stderr)

    with ThreadPoolExecutor(jobs) as pool:
        patches, errors = zip(*pool.map(task, range(count)), strict=True)
    return patches, max(errors, key=len)


def measure(launch, configure, program, count, jobs):
    """Seconds, and how many tasks were lost. One task runs first, so that no agent's first start is counted."""
    with staged() as stage:
        stage.model.follow(script)
        argv = configure(stage, program).one_turn
        for folder, tasks in (("first", 1), ("all", count)):
            repository = stage.project.with_name(folder) / "project"
            projects.generate(repository, 40, "file{}.txt".format, lambda number: f"line {number}\n" * 100)
            projects.commit(repository)
            seconds, (patches, errors) = timed(launch, argv, repository, tasks, jobs)
    lost = count - sum(all(f"+step {n}\n" in patch for n in range(len(COMMANDS))) for patch in patches)
    if lost:
        print(errors[-2000:], file=sys.stderr)
    return seconds, lost


def main():
    parser = report.parser(__doc__, peers=True)
    parser.add_argument("--tasks", type=int, default=500)
    parser.add_argument("--peer-tasks", type=int, metavar="N", help="run only this many through each peer")
    parser.add_argument("--jobs", type=int, default=50)
    parser.add_argument("--exec", action="store_true", help="also run one `treadle exec` for each task")
    options = parser.parse_args()
    count, jobs = (4, 2) if options.quick else (options.tasks, options.jobs)
    fewer = min(options.peer_tasks or count, count)
    rows = [
        ("treadle batch", as_a_batch, agents.treadle, agents.TREADLE, count),
        ("treadle exec", one_by_one, agents.treadle, options.exec and agents.TREADLE, count),
        ("Codex", one_by_one, agents.codex, options.codex, fewer),
        ("pi", one_by_one, agents.pi, options.pi, fewer),
    ]
    report.table(f"{jobs} at a time", "Tasks", "Seconds", "Finished tasks a second", "Lost")
    for name, launch, configure, program, tasks in rows:
        if program:
            seconds, lost = measure(launch, configure, program, tasks, jobs)
            report.row(name, tasks, seconds, (tasks - lost) / seconds, lost)


if __name__ == "__main__":
    main()
