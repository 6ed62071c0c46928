"""Threads in the background, each figure beside its target. It needs Linux, for /proc.

What is compared takes turns, so that it shares noise. The app is launched when it shows the model's name, and
attached when it also shows the thread's last answer. `--baseline` names a Treadle whose app runs its thread in process.
"""

import ctypes
import json
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from pathlib import Path

from harness import agents, projects, report
from harness.agents import TREADLE
from harness.measure import median_ms, timed
from harness.screen import Pty
from harness.stage import staged
from harness.wire import Reply, call
from threads import build

from treadle import Background

ANSWER = "FINISHED"
PR_SET_CHILD_SUBREAPER = 36


def compare(name, ours, theirs, against, target=None):
    """A row of two lists of seconds."""
    ratio = median_ms(ours) / median_ms(theirs)
    met = "" if not target else "yes" if ratio <= target else "**no**"
    report.row(name, median_ms(ours), against, median_ms(theirs), ratio, target or "", met)


def in_turns(rounds, *measures):
    """Each measure's results. A first round fills caches."""
    runs = [[(measure(), left_running())[0] for measure in measures] for _ in range(rounds + 1)]
    return zip(*runs[1:], strict=True)


def left_running(patience=30):
    """The processes that this one started, however they detached themselves, and that do not end in time."""
    deadline = time.monotonic() + patience
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0] or (time.monotonic() < deadline and not time.sleep(0.005)):
            pass
    return descendants(os.getpid())


def read(file):
    try:
        return file.read_text()
    except OSError:  # the process has just ended
        return ""


def descendants(pid):
    children = [int(word) for file in Path(f"/proc/{pid}/task").glob("*/children") for word in read(file).split()]
    return [each for child in children for each in (child, *descendants(child))]


def megabytes(pids):
    """Their memory, with what they share counted once."""
    lines = (line for pid in pids for line in read(Path(f"/proc/{pid}/smaps_rollup")).splitlines())
    return sum(int(line.split()[1]) for line in lines if line.startswith("Pss:")) / 1024


def to_first_request(stage, command):
    """Seconds from the launch to the first request, and to the command's exit."""
    stage.model.play([], answer=ANSWER)
    launched = time.perf_counter()
    taken, printed = timed(stage.run, TREADLE, command, "go")
    assert (printed if command == "exec" else stage.run(TREADLE, "wait", printed.strip())).strip() == ANSWER
    return stage.model.exchanges[0].arrived - launched, taken


def starting(stage, rounds):
    execs, starts = in_turns(rounds, lambda: to_first_request(stage, "exec"), lambda: to_first_request(stage, "start"))
    launches, (requests, exits) = [request for request, _ in execs], zip(*starts, strict=True)
    compare("`start` returns", exits, launches, "`exec`'s first request", 1.5)
    compare("`start`'s first request", requests, launches, "`exec`'s first request")


def attaching(stage, rounds, steps):
    thread = build(stage, steps)[0].stem
    stage.model.follow(lambda _: Reply(ANSWER))
    stage.run(TREADLE, "exec", "--resume", thread, "--model", "bench/benchmodel", "go")

    def launch(*words):
        with Pty([TREADLE, *words], stage.project) as app:
            if words:
                app.wait_for(ANSWER)
            app.seconds_to_name_model()
            return time.perf_counter() - app.began

    def attach(*, hosted):
        with Background(stage.project).attach(thread) if hosted else nullcontext():
            return launch("attach", thread)

    new, cold, warm = in_turns(rounds, launch, lambda: attach(hosted=False), lambda: attach(hosted=True))
    compare(f"`attach` to {steps:,} steps, in a running host", warm, new, "the app's launch", 2)
    compare(f"`attach` to {steps:,} steps, with no host", cold, new, "the app's launch", 2)


def working(stage, rounds, steps, baseline):
    calls = [call(n, "shell", command=f"echo ran '{n}'.") for n in range(steps + 1)]

    def in_app(*command):
        """The seconds of each step but the first, which waits for the sandbox, and of a key's echo."""
        stage.model.play(calls, answer=ANSWER)
        with Pty([*command, "go"], stage.project) as app:
            app.wait_for(ANSWER)
            assert b"ran %d." % steps in stage.model.latest.body
            app.rest(0.3)
            return stage.model.steps[1:], [app.echo_seconds(min(steps, 12))]

    def in_exec():
        stage.model.play(calls)
        stage.run(TREADLE, "exec", "go")
        return stage.model.steps[1:], []

    measures = [lambda: in_app(TREADLE), in_exec, *([lambda: in_app(baseline)] if baseline else [])]
    app, bare, *before = (
        [[seconds for each in column for seconds in each] for column in zip(*runs, strict=True)]
        for runs in in_turns(rounds, *measures)
    )
    compare("A shell step in the app", app[0], bare[0], "one in `exec`", 1.3)
    for old in before:
        compare("A shell step in the app", app[0], old[0], "the baseline's", 1.3)
        compare("Key echo", app[1], old[1], "the baseline's", 1.3)


def listing(stage, rounds, count):
    """The saved threads are copies of a real one."""
    to_first_request(stage, "exec")
    journal = max(stage.home.rglob("*.jsonl"), key=os.path.getmtime)
    saved = journal.read_text()
    for name in (f"{number:0{len(journal.stem)}x}" for number in range(count)):
        journal.with_stem(name).write_text(saved.replace(journal.stem, name))
    assert len(stage.run(TREADLE, "threads", "--limit", "0").splitlines()) > count
    launches, here, everywhere = in_turns(
        rounds,
        lambda: to_first_request(stage, "exec")[0],
        lambda: timed(stage.run, TREADLE, "ps")[0],
        lambda: timed(stage.run, TREADLE, "ps", "--all")[0],
    )
    compare(f"`ps` among {count:,} saved threads", here, launches, "`exec`'s first request", 2)
    compare("`ps --all` there", everywhere, launches, "`exec`'s first request", 2)


def start_many(stage, count, *options):
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return [*pool.map(lambda _: stage.run(TREADLE, "start", *options, "go").strip(), range(count))]


def crowding(stage, count):
    """The model answers none until all have asked."""
    calls = [call(n, "shell", command=f"echo {n} >> log") for n in range(3)]
    stage.model.play(calls, threads=count, answer=ANSWER)
    began, threads = time.perf_counter(), start_many(stage, count - 1)
    held = megabytes(running := left_running(0))
    threads += start_many(stage, 1)
    done = sum(Background(stage.project).wait(thread).text.strip() == ANSWER for thread in threads)
    taken, lines = time.perf_counter() - began, len((stage.project / "log").read_text().splitlines())
    met = done == count and lines == count * len(calls) and not left_running()
    report.row(
        f"{count} at once, with three shell steps", taken, len(running), held, "all finish", "yes" if met else "**no**"
    )


def waiting(stage, count):
    stage.model.play([call(0, "shell", command="echo answered > answered")], answer=ANSWER)
    taken, threads = timed(start_many, stage, count, "--approval", "always")
    running = left_running()
    states = [json.loads(line)["state"] for line in stage.run(TREADLE, "ps", "--json").splitlines()]
    assert states == ["waiting"] * count, states
    report.row(f"{count} waiting", taken, len(running), megabytes(running), "no memory", "**no**" if running else "yes")
    listed, _ = timed(stage.run, TREADLE, "ps")
    stage.run(TREADLE, "answer", threads[0], "once")
    assert stage.run(TREADLE, "wait", threads[0]).strip() == ANSWER and (stage.project / "answered").exists()
    print(f"\n`ps` lists those that wait in {listed * 1000:.0f} ms.")


def on_a_stage(measure, *arguments):
    with staged() as stage:
        agents.treadle(stage, more="")  # only settings that the baseline knows
        projects.modules(stage.project, 20)
        projects.commit(stage.project, packed=True)
        try:
            measure(stage, *arguments)
        finally:
            for pid in left_running(5):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)


def main():
    parser = report.parser(__doc__)
    parser.add_argument("--baseline", type=report.program, metavar="TREADLE", help="the program of an earlier release")
    options = parser.parse_args()
    rounds, long, steps, saved, busy, idle = (1, 40, 3, 50, 3, 4) if options.quick else (5, 2_000, 30, 5_000, 50, 500)
    if ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        sys.exit("This process cannot adopt the hosts, so it cannot count them.")
    report.table("Measure", "ms", "Against", "ms", "Ratio", "Target", "Met")
    on_a_stage(starting, rounds)
    on_a_stage(attaching, rounds, long)
    on_a_stage(working, min(rounds, 3), steps, options.baseline)
    on_a_stage(listing, rounds, saved)
    report.table("Threads", "Seconds", "Processes", "Their memory, MB", "Target", "Met")
    on_a_stage(crowding, busy)
    on_a_stage(waiting, idle)


if __name__ == "__main__":
    main()
