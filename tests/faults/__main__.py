"""The fault campaign: PYTHONPATH=tests .venv/bin/python -m faults --runs 2000 --workers 6

A seed fixes what the model says and which faults are tried. The moment at which one lands also depends on the
machine, so a failing seed may need `--repeat`.
"""

import argparse
import compileall
import os
import shutil
import subprocess
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import treadle

from faults.machine import UNSHARE, can_mount
from faults.run import FACES, SCENARIOS, attempt


def main():
    parser = argparse.ArgumentParser("python -m faults", description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0, help="the first run's; the others count up from it")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--repeat", type=int, default=1, help="how often to run each seed")
    parser.add_argument("--disk", choices=("tmpfs", "limit"), help="by default a tmpfs, if one can be mounted")
    parser.add_argument("--face", choices=[face.name for face in FACES], help="deal the faults through this one alone")
    parser.add_argument("--with", dest="forced", action="append", default=[], choices=SCENARIOS, help="in every run")
    parser.add_argument("--in-namespace", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.in_namespace and (options.disk == "tmpfs" or (not options.disk and can_mount())):
        os.execvp("unshare", [*UNSHARE, sys.executable, "-m", "faults", *sys.argv[1:], "--in-namespace"])

    compileall.compile_dir(treadle.__path__[0], quiet=1)  # so that no run has bytecode of its own to write
    seeds = [*range(options.seed, options.seed + options.runs)] * options.repeat
    backends = usable_backends()
    run = partial(attempt, backends=backends, tmpfs=options.in_namespace, face=options.face, forced=options.forced)
    tally, failed = Counter(), []
    with ProcessPoolExecutor(options.workers) as pool:
        for seed, (happened, failure) in zip(seeds, pool.map(run, seeds), strict=True):
            tally += happened
            if failure:
                failed.append(seed)
                print(f"Seed {seed} failed: {failure}\n", flush=True)
    print("| What happened | Times |\n|---|---|")
    for name, count in sorted(tally.items()):
        print(f"| {name} | {count:,} |")
    print(f"\n{len(seeds):,} runs, {len(failed)} failed.", *(["Seeds:", *failed] if failed else []))
    return bool(failed)


def usable_backends():
    works = (
        shutil.which("bwrap") and not subprocess.run(["bwrap", "--unshare-all", "--bind", "/", "/", "true"]).returncode
    )
    return ["bubblewrap", "landlock"] if works else ["landlock"]


if __name__ == "__main__":
    sys.exit(main())
