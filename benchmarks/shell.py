"""Times the shell tool on output of every size, through a real thread with its sandbox. Only the model is scripted.

"Bare" is the same command with its output read from a pipe and thrown away.
"""

import os
import resource
import subprocess
from functools import partial
from pathlib import Path

from harness import report
from harness.measure import RSS_UNITS_A_MEGABYTE, median_ms, milliseconds, timed
from harness.stage import staged

from treadle import Agent
from treadle.testing import ScriptedModel, shell

SOURCES = {
    "short lines": "yes 'a line of output' | head -c {size}",
    "one line of NULs": "head -c {size} /dev/zero",
    "colours": r"yes $'\e[32mpassed\e[0m test' | head -c {size}",
    "random bytes": "while cat noise; do :; done 2>/dev/null | head -c {size}",
}
SECRETS = 10


def bare(command: str, folder: Path) -> None:
    with subprocess.Popen(["bash", "-c", command], cwd=folder, stdout=subprocess.PIPE, bufsize=0) as process:
        while process.stdout.read(1 << 16):
            pass


def measure(agent: Agent, model: ScriptedModel, command: str, rounds: int) -> float:
    """The median milliseconds of a turn with one call, after one that starts the sandbox."""
    times = []
    with agent.thread() as thread:
        for line in ["true", *(f"{command} # {n}" for n in range(rounds))]:
            model.replies(shell(line), "done")
            times.append(timed(thread.run, "go")[0])
            assert model.results[-1].status == "success", model.results[-1].output
            assert len(model.results[-1].output) <= thread._context.output_limit
    return median_ms(times[1:])


def main() -> None:
    sizes = [10, 10**6] if report.parser(__doc__).parse_args().quick else [10, 10**4, 10**6, 10**8, 10**9]
    report.table("Output", "Bytes", "Bare, ms", "A turn of Treadle, ms", "Peak memory so far, MB")
    with staged() as stage:
        os.environ.update({f"BENCHMARK_{n}_TOKEN": os.urandom(20).hex() for n in range(SECRETS)})
        (stage.project / "noise").write_bytes(os.urandom(4 << 20))
        model = ScriptedModel()
        with Agent(stage.project, **model.options) as agent:
            for size in sizes:
                for name, source in SOURCES.items():
                    command, rounds = source.format(size=size), 5 if size <= 10**6 else 1
                    floor = milliseconds(partial(bare, command, stage.project), rounds)
                    ours = measure(agent, model, command, rounds)
                    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / RSS_UNITS_A_MEGABYTE
                    report.row(name, size, floor, ours, peak)


if __name__ == "__main__":
    main()
