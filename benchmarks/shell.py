"""Times the shell tool on output of every size, through a real thread with its sandbox. Only the model is scripted.

"Bare" is the same command with its output read from a pipe and thrown away.
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from treadle import Agent
from treadle.testing import ScriptedModel, shell

SOURCES = {
    "short lines": "yes 'a line of output' | head -c {size}",
    "one line of NULs": "head -c {size} /dev/zero",
    "colours": r"yes $'\e[32mpassed\e[0m test' | head -c {size}",
    "random bytes": "while cat noise; do :; done 2>/dev/null | head -c {size}",
}
SECRETS = 10


def bare(command: str, folder: Path) -> float:
    began = time.perf_counter()
    with subprocess.Popen(["bash", "-c", command], cwd=folder, stdout=subprocess.PIPE, bufsize=0) as process:
        while process.stdout.read(1 << 16):
            pass
    return time.perf_counter() - began


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def measure(agent: Agent, model: ScriptedModel, command: str, rounds: int) -> float:
    """The median time of a turn with one call, after one that starts the sandbox."""
    times = []
    with agent.thread() as thread:
        for line in ["true", *(f"{command} # {n}" for n in range(rounds))]:
            model.replies(shell(line), "done")
            began = time.perf_counter()
            thread.run("go")
            times.append(time.perf_counter() - began)
            assert model.results[-1].status == "success", model.results[-1].output
            assert len(model.results[-1].output) <= thread.scope.output_limit
    return statistics.median(times[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="stop at 1 MB")
    sizes = [10, 10**6] if parser.parse_args().quick else [10, 10**4, 10**6, 10**8, 10**9]
    os.environ.update({f"BENCHMARK_{n}_TOKEN": os.urandom(20).hex() for n in range(SECRETS)})
    print("| Output | Bytes | Bare, ms | A turn of Treadle, ms | Peak memory so far, MB |\n|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "project")).mkdir()
        (folder / "noise").write_bytes(os.urandom(4 << 20))
        model = ScriptedModel()
        with Agent(folder, home=Path(scratch, "home"), **model.options) as agent:
            for size in sizes:
                for name, source in SOURCES.items():
                    command, rounds = source.format(size=size), 5 if size <= 10**6 else 1
                    floor = statistics.median(bare(command, folder) for _ in range(rounds))
                    ours = measure(agent, model, command, rounds)
                    print(f"| {name} | {size:,} | {floor * 1e3:.1f} | {ours * 1e3:.1f} | {peak_megabytes():.0f} |")


if __name__ == "__main__":
    main()
