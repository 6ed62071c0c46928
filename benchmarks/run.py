"""Runs the benchmarks in turn, and prints one Markdown document. Nothing else should be using the machine.

It exits with 1 if any of them failed. Progress and errors go to standard error.
"""

import os
import platform
import subprocess
import sys
from pathlib import Path

from harness import report
from harness.measure import timed

BENCHMARKS = {
    "faces": ("Faces", "tree"),
    "protocols": ("Protocols",),
    "files": ("File tools", "tree"),
    "limits": ("The largest files",),
    "shell": ("Command output",),
    "sandbox": ("Sandbox",),
    "workloads": ("Real work",),
    "undo": ("Undo", "tree"),
    "threads": ("Saved threads",),
    "background": ("Threads in the background", "baseline"),
    "services": ("A service's idle threads",),
    "acp": ("Editors",),
    "terminal": ("Terminal", "codex", "pi"),
    "web": ("The page",),
    "batch": ("Batch", "codex", "pi", "peer-tasks"),
}
"""Each one's heading, and the options that it takes besides `--quick`."""


def main():
    parser = report.parser(__doc__, tree=True, peers=True)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(BENCHMARKS)}; by default, all")
    parser.add_argument("--peer-tasks", dest="peer-tasks", type=int, metavar="N", help="a shorter batch for each peer")
    parser.add_argument("--baseline", type=report.program, metavar="TREADLE", help="the program of an earlier release")
    options = vars(parser.parse_args())
    if unknown := [name for name in options["names"] if name not in BENCHMARKS]:
        parser.error(f"there is no benchmark named {unknown[0]}")
    machine = f"{platform.system()} on {platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}"
    print(f"# Benchmarks\n\n{machine}.{' This is a smoke run, whose figures mean little.' * options['quick']}")
    failed = False
    for name in options["names"] or BENCHMARKS:
        heading, *takes = BENCHMARKS[name]
        flags = ["--quick"] * options["quick"] + [f"--{key}={options[key]}" for key in takes if options[key]]
        print(f"\n## {heading}", flush=True)
        seconds, code = timed(subprocess.call, [sys.executable, Path(__file__).with_name(f"{name}.py"), *flags])
        if code:
            failed = True
            print(f"\n**`{name}.py` failed, with exit code {code}.**", flush=True)
        print(f"{name}.py took {seconds:.0f} s", file=sys.stderr)
    sys.exit(failed)


if __name__ == "__main__":
    main()
