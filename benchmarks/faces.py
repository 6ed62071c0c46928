"""The same work through each face and each protocol, with default settings, in a new process each time.

Times are taken at the scripted model. A step lasts from one reply to the start of the next request, and the first
step, which waits for the sandbox and the undo baseline, is shown apart. A `write` is streamed 40 characters at a time,
except by Gemini and Ollama, which send a call whole. The terminal is given its prompt on the command line.
"""

import sys
import time

from harness import agents, projects, report
from harness.editor import editor_on
from harness.measure import median_ms, peak_megabytes
from harness.screen import Pty
from harness.stage import staged
from harness.wire import PROTOCOLS, call

ANSWER = "FINISHED"
ONE_THREAD = """
from treadle import Agent
with Agent(personal=True) as agent:
    result = agent.thread().run("go")
    assert result.stop == "end_turn", result
"""
MANY_THREADS = """
import sys, time
from concurrent.futures import ThreadPoolExecutor
from treadle import Agent

def run(_):
    events = list(agent.thread().stream("go"))
    assert events[-1].stop == "end_turn", events[-1]
    return sum(event.type == "tool_finished" and event.status == "success" for event in events)

count = int(sys.argv[1])
with Agent() as agent, ThreadPoolExecutor(count) as pool:
    began = time.perf_counter()
    print(sum(pool.map(run, range(count))))
    print((ended := time.perf_counter()) - began)
print(time.perf_counter() - ended)
"""


def through_library(stage):
    stage.run(sys.executable, "-c", ONE_THREAD)


def through_exec(stage):
    stage.run(agents.TREADLE, "exec", "go")


def through_terminal(stage):
    with Pty([agents.TREADLE, "go"], stage.project) as app:
        app.wait_for(ANSWER)


def through_acp(stage):
    with editor_on(stage) as editor:
        editor.prompt(editor.open(1))


FACES = {
    "Library": (through_library, "chat"),
    "Terminal": (through_terminal, "chat"),
    "ACP": (through_acp, "chat"),
    **{f"`exec`, {api}": (through_exec, api) for api in PROTOCOLS},
}


def turn(stage, face, calls):
    """Seconds from the launch to the first request, and of each step."""
    through, api = FACES[face]
    agents.treadle(stage, api=api)
    stage.model.play(calls, answer=ANSWER)
    launched = time.perf_counter()
    through(stage)
    assert len(stage.model.steps) == len(calls), f"{face} took {len(stage.model.steps)} steps of {len(calls)}"
    return stage.model.exchanges[0].arrived - launched, stage.model.steps


def shell_and_edit(stage, face, steps):
    """Seconds to the first request, of the first step, of a shell step and of an edit step."""
    (counter := stage.project / "counter.py").write_text(f"{projects.code(4_000)}count = 0\n")
    # The quotes make a command's output differ from its text, so that finding the output proves that it ran.
    shells = [call(f"s{n}", "shell", command=f"echo ran '{n}'.") for n in range(steps + 1)]
    edits = [
        call(f"e{n}", "edit", path=counter.name, old_text=f"count = {n}", new_text=f"count = {n + 1}")
        for n in range(steps)
    ]
    launch, (first, *rest) = turn(stage, face, shells + edits)
    assert all(b"ran %d." % n in stage.model.latest.body for n in range(steps + 1)), f"{face} lost a command"
    assert counter.read_text().endswith(f"count = {steps}\n"), f"{face} lost an edit"
    return [launch], [first], rest[:steps], rest[steps:]


def stepping(stage, title, faces, rounds, steps):
    """The faces take turns, so that they share noise."""
    shell_and_edit(stage, "Terminal", 1)  # fills caches
    runs = [{face: shell_and_edit(stage, face, steps) for face in faces} for _ in range(rounds)]
    report.table(title, "Launch to first request, ms", "First step, ms", "Shell step, ms", "Edit step, ms")
    for face in faces:
        columns = zip(*(run[face] for run in runs), strict=True)
        report.row(face, *(median_ms(seconds for each in column for seconds in each) for column in columns))


def write(stage, face, size):
    """Seconds from the first byte of a `write` call to the next request."""
    file, content = stage.project / "written.py", projects.code(size)
    _, steps = turn(stage, face, [call(0, "shell", command="true"), call(1, "write", path=file.name, content=content)])
    assert file.read_text() == content
    file.unlink()
    return steps[1]


def writing(stage, sizes):
    """Each figure is of one call."""
    report.table("A streamed `write`", *(f"{size // 1000:,} kB, ms" for size in sizes), "Ratio")
    for face in FACES:
        small, large = (write(stage, face, size) * 1000 for size in sizes)
        report.row(face, small, large, large / small)


def crowding(stage, counts):
    agents.treadle(stage)
    calls = [call(n, "shell", command=f"echo {n}") for n in range(3)]
    memory = "Peak memory without the sandboxes, MB"
    report.table("Library threads at once", "Three shell steps in each, s", "A thread, ms", "Closing, s", memory)
    for count in counts:
        stage.model.play(calls, threads=count)
        peak, (succeeded, running, closing) = peak_megabytes(stage, sys.executable, "-c", MANY_THREADS, str(count))
        assert int(succeeded) == count * len(calls), succeeded
        report.row(count, float(running), float(running) / count * 1000, float(closing), peak)


def main():
    options = report.parser(__doc__, tree=True).parse_args()
    rounds, steps = (1, 2) if options.quick else (3, 15)
    with staged() as stage:
        projects.modules(stage.project, 20)
        projects.commit(stage.project, packed=True)
        stepping(stage, "In 20 files", FACES, rounds, steps)
        writing(stage, (1_000, 10_000) if options.quick else (100_000, 1_000_000))
        crowding(stage, (2, 4) if options.quick else (20, 200))
    if options.tree:
        with staged() as stage:
            files = projects.copy(options.tree, stage.project, 0.02 if options.quick else 1)
            projects.commit(stage.project, packed=True)
            faces = [face for face, (_, api) in FACES.items() if api == "chat"]
            stepping(stage, f"In {options.tree.name}, {len(files):,} files", faces, rounds, steps)


if __name__ == "__main__":
    main()
