"""A shell step through `treadle acp` against one through `treadle exec`, and 100 threads at once in one process.

A step is the time at the scripted model from one reply to the start of the next request.
"""

import time

from harness import agents, report
from harness.editor import editor_on
from harness.measure import median_ms, timed
from harness.stage import staged
from harness.wire import call


def echoes(steps):
    return [call(step, "shell", command=f"echo {step}") for step in range(steps)]


def through_acp(stage, steps, threads=1):
    """Seconds to open the threads and to run them, the process's megabytes then, and seconds to exit."""
    stage.model.play(echoes(steps), threads=threads)
    with editor_on(stage) as editor:
        opening, sessions = timed(editor.open, threads)
        running, _ = timed(editor.prompt, sessions)
        assert editor.completed == steps * threads, editor.completed
        kilobytes = int(stage.run("ps", "-o", "rss=", "-p", str(editor.process.pid)))
        ended = time.perf_counter()
    return opening, running, kilobytes / 1024, time.perf_counter() - ended


def through_exec(stage, steps):
    stage.model.play(echoes(steps))
    stage.run(agents.TREADLE, "exec", "go")


def main():
    parser = report.parser(__doc__)
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    rounds, steps = (1, 5) if options.quick else (3, 100)
    threads = options.threads or (5 if options.quick else 100)
    with staged() as stage:
        agents.treadle(stage)
        gaps = {through_exec: [], through_acp: []}
        for _ in range(rounds):
            for face, seen in gaps.items():
                face(stage, steps)
                seen += stage.model.steps[1:]  # the first waits for the sandbox and the baseline
        plain, served = map(median_ms, gaps.values())
        opening, running, megabytes, leaving = through_acp(stage, 3, threads)
    report.table("Measure", "Result")
    report.row("A step through `exec`, ms", plain)
    report.row("A step through ACP, ms", served)
    report.row("ACP against `exec`", served / plain)
    report.row(f"Opening {threads} threads, s", opening)
    report.row("Three shell steps in each, all at once, s", running)
    report.row("Memory of the process then, without its sandboxes, MB", megabytes)
    report.row("Exit, once the editor has gone, s", leaving)


if __name__ == "__main__":
    main()
